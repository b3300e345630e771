"""What a run has read is on record: no change of the config repeats it, or lets it into a held-out figure."""

import collections
import json
import random
import shutil
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

from entrypoint.cli import main
from tests.support import faults
from tests.support.command import ROOT
from tests.support.in_process import train_here
from tests.support.small import VOCAB, assert_same_curve, learnable_tokens, metrics, saved_steps, write_tokens
from tests.support.stages import stages
from trainer.checkpoint.store import CheckpointStore
from trainer.errors import InputError, Status
from trainer.loop.train_step import TrainStep
from trainer.storage.folder import open_folder

pytestmark = pytest.mark.heavy
_WINDOW = 6  # So many random tokens stand at only one place.


class Witness:
    """Finds each sample that reaches the model in the sources' own tokens, with no help from the trainer's records."""

    def __init__(self, monkeypatch, sizes):
        self.places = {}
        self.steps = []  # Each step's number and samples, in the order of time.
        self.evaluated = []
        for name, size in sizes.items():
            tokens = np.random.default_rng(size).integers(1, VOCAB, size)
            write_tokens(name, tokens)
            windows = np.lib.stride_tricks.sliding_window_view(tokens, _WINDOW)
            self.places |= {tuple(window): (name, at) for at, window in enumerate(windows.tolist())}

        def note_step(step, _module, batch):
            self.steps.append((step, self._samples_in(batch)))

        def evaluate(module, parcels, sums, original=TrainStep.evaluate):
            batches = [batch for parcel in parcels for batch in parcel]
            self.evaluated += [sample for batch in batches for sample in self._samples_in(batch)]
            return original(module, [batches], sums)

        faults.before_step(note_step, monkeypatch.setattr)
        monkeypatch.setattr(TrainStep, "evaluate", evaluate)

    def _samples_in(self, batch):
        rows = filter(any, batch.tokens.flatten(0, -2).tolist())  # Zeros fill an evaluation's last batch.
        return [(*self.places[tuple(row[:_WINDOW])], len(row)) for row in rows]

    @property
    def trained(self):
        return [sample for _, samples in self.steps for sample in samples]

    def assert_nothing_repeats_or_leaks(self):
        assert [sample for sample, count in collections.Counter(self.trained).items() if count > 1] == []
        assert not _labels_of(self.trained) & _labels_of(self.evaluated)


def _labels_of(samples):
    return {(name, at) for name, start, length in samples for at in range(start + 1, start + length + 1)}


@pytest.fixture
def train(train):
    plain = ["data.val_path=", "train.global_batch_size=4", "train.micro_batch_size=1", "optim.schedule=constant"]
    return lambda *settings: train(*plain, "model.overrides.num_hidden_layers=1", "eval.every_steps=2", *settings)


def branch_of(step, parent="parent"):
    return f"checkpoint.resume={parent}/checkpoints/step-{step:08d}"


def roll_back(run, step):
    assert main(["rollback", run, f"--to={step}"]) == 0


class Life:
    """A run's line of descent, through which chance drives stops, stages, branches and rollbacks."""

    def __init__(self, seed, train):
        self.chance = random.Random(seed)
        self.train = train
        self.run = "run-0"
        self.step = 0
        self.keys = {"data.path": ["web"], "data.seq_len": 16, "data.val_fraction": 0.02, "run.seed": 0}
        self.entries = []

    def some_changes(self):
        sources = self.chance.sample(["web", "books", "code"], self.chance.randint(1, 3))
        weights = [self.chance.randint(1, 3) for _ in sources] if len(sources) > 1 else []
        choices = [
            {"data.path": sources, "data.weights": weights},
            {"data.seq_len": self.chance.choice([8, 16, 24, 32])},
            {"train.global_batch_size": self.chance.randint(1, 5)},
        ]
        return {key: value for changes in self.chance.sample(choices, 2) for key, value in changes.items()}

    def plan_anew(self):
        """Drops the stages that have not begun, and adds others: one at once, and one a little later."""
        self.entries = [entry for entry in self.entries if entry["after_step"] < self.step]
        for after_step in (self.step, self.step + 2):
            if after_step and self.chance.random() < 0.7:
                self.entries.append({"after_step": after_step} | self.some_changes())
        # The run's first length no longer applies once a stage has set another, so it may change too.
        is_replaced = any("data.seq_len" in entry and entry["after_step"] < self.step for entry in self.entries)
        self.keys["data.seq_len"] = self.chance.choice([8, 16, 24, 32]) if is_replaced else 16

    def go_on(self, *more):
        self.plan_anew()
        settings = [f"{key}={json.dumps(value)}" for key, value in self.keys.items()]
        saving = ["checkpoint.every_steps=2", "checkpoint.keep=null", "train.max_steps=1000", "eval.max_samples=3"]
        steps = self.chance.randint(3, 5)
        stop = f"train.stop_after_steps={steps}"
        self.train(f"run.dir={self.run}", *settings, stages(*self.entries), *saving, stop, *more)
        self.step += steps

    def branch(self):
        origin = branch_of(self.step, self.run)
        self.run += "-b"
        self.keys |= {"run.seed": self.chance.randint(0, 2), "data.val_fraction": self.chance.choice([0.01, 0.02, 0.1])}
        self.go_on(origin)

    def roll_back(self):
        checkpoints = saved_steps(f"{self.run}/checkpoints")
        if len(checkpoints) > 2 and self.chance.random() < 0.5:  # As after a crash, the last steps were never saved.
            shutil.rmtree(f"{self.run}/checkpoints/step-{checkpoints.pop():08d}")
        self.step = self.chance.choice(checkpoints)
        roll_back(self.run, self.step)
        if self.chance.random() < 0.4:
            self.fail_before_a_step()
            self.step = self.chance.choice(saved_steps(f"{self.run}/checkpoints"))
            roll_back(self.run, self.step)
        self.go_on()

    def fail_before_a_step(self):
        with mock.patch.object(TrainStep, "run", side_effect=MemoryError), pytest.raises(MemoryError):
            self.go_on()


@pytest.mark.parametrize("seed", range(8))
def test_no_history_repeats_a_sample_or_trains_on_held_out_text(train, monkeypatch, seed):
    """The sources are so large that no epoch ends. So a discarded sample that returned would be a repeat too."""
    witness = Witness(monkeypatch, {"web": 7001, "books": 7500, "code": 8111})
    life = Life(seed, train)
    life.go_on()
    events = [life.go_on, life.branch, life.roll_back, life.roll_back] * 2
    for event in life.chance.sample(events, len(events)):
        event()
    assert len(witness.steps) >= 27 and witness.evaluated
    witness.assert_nothing_repeats_or_leaks()


@pytest.mark.parametrize("automatic", [False, True])
def test_a_rollback_skips_exactly_what_was_read_whatever_the_next_start_changes(train, monkeypatch, automatic):
    witness = Witness(monkeypatch, {"web": 9000})
    train("data.path=web", "run.dir=single", "train.global_batch_size=1", "train.max_steps=80", "eval.every_steps=0")
    in_order = witness.trained
    witness.steps.clear()

    settings = ["data.path=web", "train.max_steps=22", "checkpoint.every_steps=12"]
    if automatic:
        with monkeypatch.context() as patches:
            faults.nan_loss(range(13, 17), patch=patches.setattr)
            faults.before(CheckpointStore, "remove_retired", lambda store: 1 / (not store.steps()), patches.setattr)
            with pytest.raises(ZeroDivisionError):  # The process dies once it has decided.
                train(*settings, "train.on_spike=rollback")
    else:
        train(*settings, "train.stop_after_steps=16")
        roll_back("run", 12)
    train(*settings, stages({"after_step": 12, "train.global_batch_size": 1}))
    assert witness.trained == in_order[: 16 * 4 + 10]


def test_a_new_seed_shuffles_what_is_left_of_the_epoch(train, monkeypatch):
    witness = Witness(monkeypatch, {"web": 16 * 48 + 1})
    train("data.path=web", "run.dir=parent")
    whole_epoch = witness.trained
    witness.steps.clear()
    train("data.path=web", branch_of(4), "run.seed=1")
    assert witness.trained != whole_epoch[16:] and sorted(witness.trained) == sorted(whole_epoch[16:])


def test_a_branch_that_names_its_parents_length_goes_on_like_the_parent(train, monkeypatch):
    witness = Witness(monkeypatch, {"web": 409 * 16 + 1})
    settings = ["data.path=web", "data.val_fraction=0.1"]
    train(*settings, "run.dir=parent", stages({"after_step": 4, "data.seq_len": 32}))
    train(*settings, branch_of(8), "data.seq_len=32")
    assert witness.steps[12:] == witness.steps[8:12]


class TestHeldOutText:
    @pytest.fixture(autouse=True)
    def _sources(self):
        for seed, name in enumerate(["tokens/best", "tokens/web", "other"]):
            write_tokens(name, learnable_tokens(1500, seed))
        for suffix in (".bin", ".idx"):
            shutil.copy(f"tokens/best{suffix}", f"copy{suffix}")

    @pytest.mark.parametrize(
        ("first", "later"),
        [
            (["data.path=tokens", "data.val_fraction=0.1"], {"data.path": "tokens/best"}),
            (["data.path=tokens/best", "data.val_fraction=0.1"], {"data.path": "tokens"}),
            (["data.path=tokens"], {"data.path": "other", "data.val_path": "copy"}),
            (["data.path=other", "data.val_path=copy"], {"data.path": "tokens"}),
            (["data.path=other", "data.val_path=other"], {"data.seq_len": 32}),
        ],
    )
    def test_stages_that_share_it_with_the_training_data_are_refused(self, train, first, later):
        with pytest.raises(InputError, match="includes text that the run trains on"):
            train(*first, stages({"after_step": 4} | later))
        assert not metrics()

    def test_a_branch_and_eval_refuse_what_an_ancestor_trained_on(self, train, capsys):
        train("data.path=tokens", "run.dir=parent", "train.stop_after_steps=4")
        train("data.path=other", "run.dir=child", branch_of(4), "train.stop_after_steps=4")
        shutil.rmtree("tokens")
        with pytest.raises(InputError, match=r"includes text that the run trains on, in .*copy\.bin"):
            train("data.path=other", "data.val_path=copy", branch_of(8, "child"))
        with pytest.raises(InputError, match="has trained on all parts of"):
            train("data.path=other", "data.val_fraction=0.1", branch_of(8, "child"))
        assert main(["eval", "child", "data.val_path=copy"]) == 2
        assert main(["eval", "child", "data.val_fraction=0.1"]) == 2

    def test_eval_holds_out_what_the_run_did_under_any_fraction(self, train, capsys):
        train("data.path=other", "data.val_fraction=0.1")
        capsys.readouterr()
        assert main(["eval", "run", "--json", "data.val_fraction=0.5"]) == 0
        assert json.loads(capsys.readouterr().out)["val_loss"] == pytest.approx(metrics()[-1]["val_loss"], abs=1e-5)

    def test_a_run_that_is_under_way_goes_on_without_it(self, train, capsys):
        train("data.path=tokens", "train.stop_after_steps=4")
        train("data.path=tokens", "data.val_path=copy")
        assert len(metrics()) == 12 and not any("val_loss" in record for record in metrics())
        assert "So it is left out of the evaluations" in capsys.readouterr().err


class TestTheParentsCheckpoint:
    @pytest.fixture
    def train(self, train):
        path = write_tokens("tokens", learnable_tokens(16 * 2000 + 1, seed=3))
        settings = [f"data.path={path}", "train.max_steps=50", "checkpoint.every_steps=0", "train.micro_batch_size=4"]
        train(*settings, "run.dir=parent", "train.stop_after_steps=20")
        train(*settings, "run.dir=parent", "train.stop_after_steps=1")
        return lambda *more: train(*settings, branch_of(20), *more)

    @staticmethod
    def prune_the_parent(*_):
        CheckpointStore(open_folder(Path("parent/checkpoints").absolute())).prune(21, keep=1, damaged=())
        return saved_steps("parent/checkpoints")

    def test_it_stays_for_a_rollback_and_goes_once_the_branch_has_its_own(self, train, monkeypatch):
        faults.before_step(self.prune_the_parent, monkeypatch.setattr)
        faults.high_loss(range(40, 44), monkeypatch.setattr)
        assert train("train.on_spike=rollback") == Status.DONE
        assert len(metrics()) == 50 and Path("run/checkpoints/rollback-1.json").exists()
        assert self.prune_the_parent() == [21]

    def test_it_stays_for_a_branch_that_has_crashed_before_its_first_save(self, train, monkeypatch):
        with monkeypatch.context() as patches, pytest.raises(ZeroDivisionError):
            faults.before_step(lambda step, *_: 1 / (step - 23), patches.setattr)
            train()
        assert self.prune_the_parent() == [20, 21]
        assert train("train.stop_after_steps=2") == Status.DONE
        assert self.prune_the_parent() == [21]


def test_a_run_written_in_format_3_continues_as_it_did_then():
    """It is a branch with a new seed, its parent's cut, a schedule of its own and a rollback. Never make it anew."""
    shutil.copytree(ROOT / "tests/fixtures/format-3", ".", dirs_exist_ok=True)
    train_here(None, *json.loads(Path("settings.json").read_text()), "run.dir=run")
    assert_same_curve("run", "unbroken", tolerance=1e-5)
