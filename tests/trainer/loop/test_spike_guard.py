"""Warnings, rollbacks and stops after a spike, and the commands that go with them."""

import json
import shutil
from dataclasses import asdict
from pathlib import Path
from types import SimpleNamespace

import pytest

from entrypoint.cli import main
from tests.support import faults
from tests.support.in_process import train_here
from tests.support.small import assert_same_curve, learnable_tokens, metrics, saved_steps, write_tokens
from tests.support.stages import stages
from trainer.checkpoint.resume import FoundStart
from trainer.checkpoint.store import CheckpointStore
from trainer.errors import Status, TrainerError
from trainer.loop.spike_guard import watch_from
from trainer.runs.folder import RunFolder
from trainer.runs.spikes import SpikeWatch

SHORT = ["train.global_batch_size=4", "train.micro_batch_size=4", "train.max_steps=70", "optim.schedule=constant"]


@pytest.fixture
def train(train):
    path = write_tokens("tokens", learnable_tokens(16 * 4000 + 1, seed=3))
    return lambda *settings: train(
        f"data.path={path}", *SHORT, "eval.every_steps=0", "checkpoint.every_steps=10", *settings
    )


@pytest.fixture
def command(capsys):
    def run(*arguments, status=0):
        capsys.readouterr()
        assert main(list(map(str, arguments))) == status
        output = capsys.readouterr()
        return output.err if status else output.out

    return run


def events(kind):
    return [event for event in RunFolder("run").events() if event["event"] == kind]


def shown(command, step, *flags, run="run"):
    return [json.loads(line)["ids"] for line in command("show", run, f"--step={step}", "--json", *flags).splitlines()]


def test_a_spike_is_reported_and_its_last_good_checkpoint_outlives_the_pruning(train, command, monkeypatch, capsys):
    faults.high_loss(range(41, 56), monkeypatch.setattr)
    settings = ["checkpoint.keep=1", "checkpoint.every_steps=2", "train.max_steps=90"]
    train(*settings, "train.stop_after_steps=42")
    train(*settings, "train.stop_after_steps=10")
    assert "The loss has spiked at step 41: from about" in capsys.readouterr().err
    assert 40 in saved_steps() and len(saved_steps()) <= 4
    [found] = json.loads(command("status", "run", "--json"))
    assert found["last_good_checkpoint"].endswith("step-00000040") and not found["checkpoints"][0]["good"]
    assert found["checkpoints"][0]["loss"] == metrics()[-1]["loss"]
    train(*settings)
    assert [event["step"] for event in events("spike")] == [41] and len(events("recovered")) == 1
    assert saved_steps() == [90] and "1, the last at step 41: recovered" in command("status", "run")


@pytest.mark.parametrize(("first", "target"), [(43, 40), (41, 40), (35, 0)])
def test_a_rollback_equals_one_by_hand_and_skips_what_was_read(train, command, monkeypatch, first, target):
    settings = ["checkpoint.every_steps=40", "log.every_steps=1"]
    with monkeypatch.context() as patches:
        faults.high_loss(range(first, first + 4), patches.setattr)
        assert train(*settings, "train.on_spike=rollback") == Status.DONE
    [rollback], skip = events("rollback"), first + 3 - target
    assert (rollback["to_step"], rollback["skip_steps"]) == (target, skip) and len(metrics()) == 70
    train("run.dir=by-hand", f"train.stop_after_steps={target}" if target else "train.max_steps=0")
    unbroken = shown(command, target + skip + 1, "train.max_steps=70", run="by-hand")
    assert shown(command, target + 1) == unbroken != shown(command, target + 1, "--discarded")
    command("rollback", "by-hand", f"--to={target}", f"--skip-steps={skip}")
    train("run.dir=by-hand")
    assert_same_curve("run", "by-hand", tolerance=0)
    [found] = json.loads(command("status", "run", "--json"))
    assert found["restarts"] == 0 and found["spikes"][0]["outcome"] == "rolled back"


def test_the_decision_survives_a_kill_and_a_new_node(train, monkeypatch, s3):
    settings = ["train.on_spike=rollback", "checkpoint.every_steps=2", "log.every_steps=5", "train.max_steps=50"]
    with monkeypatch.context() as patches:
        faults.high_loss(range(41, 45), patches.setattr)
        train(*settings, "run.dir=whole")
        faults.before(CheckpointStore, "remove_retired", lambda store: 1 / (42 not in store.steps()), patches.setattr)
        with pytest.raises(ZeroDivisionError):
            train(*settings, f"checkpoint.dir={s3.url}/run")
    shutil.rmtree("run")
    train(*settings, f"checkpoint.dir={s3.url}/run")
    assert_same_curve("run", "whole", tolerance=0)
    assert [event["to_step"] for event in events("rollback")] == [40]


def test_it_gives_up_where_skipping_data_does_not_help(train):
    settings = ["train.on_spike=rollback", stages({"after_step": 30, "optim.lr": 30})]
    for _ in range(2):
        with pytest.raises(TrainerError, match="spiked at step 32.* Giving up: 4 rollbacks .* learning rate"):
            train(*settings)
    assert [event["to_step"] for event in events("rollback")] == [30, 30, 20, 20] and saved_steps()[-1] == 30
    assert train("train.on_spike=rollback", stages({"after_step": 30, "optim.lr": 0.005})) == Status.DONE


def test_stop_ends_the_run_with_a_way_back_that_skips_the_bad_data(train, command, monkeypatch):
    faults.high_loss(range(43, 50), monkeypatch.setattr)
    with pytest.raises(TrainerError, match="trainer rollback .*checkpoints --to 40 --skip-steps 6") as raised:
        train("train.on_spike=stop")
    assert not raised.value.retry and saved_steps()[-1] == 40 and len(metrics()) == 46
    assert "past the data of 6 steps" in command("rollback", "run/checkpoints", "--to=40")
    with pytest.raises(TrainerError, match="To go back, set train.on_spike=rollback"):
        train("train.on_spike=stop", "run.dir=unsaved", "checkpoint.every_steps=0")


def test_a_spike_across_a_change_of_stage_is_noticed(train, monkeypatch):
    faults.high_loss(range(43, 56), monkeypatch.setattr)
    train(
        "train.stop_after_steps=55",
        "checkpoint.keep=1",
        stages(
            {"after_step": 44, "data.seq_len": 8},
            {"after_step": 50, "train.global_batch_size": 2, "train.micro_batch_size": 2},
        ),
    )
    assert [event["step"] for event in events("spike")] == [43] and 40 in saved_steps()


def test_a_branch_from_within_a_recovery_counts_its_own_calm_steps():
    def observe(watch, losses):
        for step, loss in enumerate(losses, start=1):
            watch.observe(step, loss, sane=True)

    parent = SpikeWatch()
    observe(parent, [2.0] * 10 + [5.0] * 4 + [2.0] * 6)
    checkpoint = SimpleNamespace(manifest=SimpleNamespace(watch=asdict(parent)))
    branch = watch_from(FoundStart(checkpoint, is_branch=True))

    observe(branch, [5.0] * 4 + [2.0] * 7)
    assert branch.in_spike
    observe(branch, [2.0])
    assert not branch.in_spike


def test_a_further_skip_stays_in_its_stage_and_is_not_shown_as_read(train, command):
    later = write_tokens("later/tokens", learnable_tokens(16 * 4000 + 1, seed=4))
    setting = stages({"after_step": 25, "data.path": later})
    train(setting, "train.stop_after_steps=22", "checkpoint.keep=null")
    first_of_later, read = shown(command, 26), shown(command, 22)
    command("rollback", "run", "--to=20", "--skip-steps=50")
    train(setting, "train.stop_after_steps=8")
    assert shown(command, 26) == first_of_later and shown(command, 22, "--discarded") == read != shown(command, 22)
    assert "step 23 0 times" in command("show", "run", "--step=23", "--discarded", status=2)


def test_checkpoints_that_were_copied_without_their_rollbacks_can_be_rolled_back(train, command):
    train("train.stop_after_steps=20")
    command("rollback", "run", "--to=10")
    train("train.stop_after_steps=20")
    shutil.copytree("run/checkpoints", "copy/checkpoints", ignore=shutil.ignore_patterns("rollback-*"))
    command("rollback", "copy/checkpoints", "--to=20")
    train("run.dir=copy", "train.stop_after_steps=1")
    assert len(metrics("copy")) == 21


def test_it_does_not_go_back_to_a_stage_whose_data_is_gone(train, monkeypatch):
    old = write_tokens("old/tokens", learnable_tokens(16 * 400 + 1, seed=3))
    settings = [f"data.path={old}", stages({"after_step": 30, "data.path": "tokens"}), "train.on_spike=rollback"]
    train(*settings, "train.stop_after_steps=30")
    shutil.rmtree("old")
    faults.nan_activations(range(33, 37), patch=monkeypatch.setattr)
    with pytest.raises(TrainerError, match="Giving up"):
        train(*settings)
    assert [event["to_step"] for event in events("rollback")] == [30] * 4


def test_a_rollback_by_hand_can_be_corrected_and_adds_up_with_earlier_ones(train, command):
    train("train.stop_after_steps=30", "checkpoint.keep=null")
    original = {step: shown(command, step) for step in (11, 31, 34)}
    assert "checkpoints of step 10, 20, 30" in command("rollback", "run", "--to=15", status=2)
    assert "past the data of 2 steps" in command("rollback", "run", "--to=20", "--skip-steps=2")
    assert "past the data of 20 steps" in command("rollback", "run", "--to=10")
    assert "Exported step 10" in command("export", "run", "--out=model") and saved_steps() == [10, 20, 30]
    train("train.stop_after_steps=5")
    assert saved_steps() == [10, 15] and len(metrics()) == 15 and shown(command, 11) == original[31]
    command("rollback", "run", "--to=10", "--skip-steps=3")
    train("train.stop_after_steps=1")
    assert shown(command, 11) == original[34] and shown(command, 11, "--discarded") == original[31]


def test_a_rollback_to_a_damaged_checkpoint_can_be_taken_back(train, command):
    train("train.stop_after_steps=20")
    shard = Path("run/checkpoints/step-00000010/__0_0.distcp")
    shard.write_bytes(bytes(shard.stat().st_size))
    command("rollback", "run", "--to=10")
    with pytest.raises(TrainerError, match="delete .*rollback-1.json .* goes on from step 20"):
        train()

    Path("run/checkpoints/rollback-1.json").unlink()
    train("train.stop_after_steps=1")
    assert len(metrics()) == 21


def test_a_rollback_to_a_damaged_checkpoint_says_how_much_further_it_goes(train, command, capsys):
    train("train.stop_after_steps=30")
    next_in_order = shown(command, 31)
    shard = Path("run/checkpoints/step-00000020/__0_0.distcp")
    shard.write_bytes(bytes(shard.stat().st_size))
    command("rollback", "run", "--to=20")
    train("train.stop_after_steps=1")
    assert "also passes over the data of steps 11 to 20" in capsys.readouterr().err
    assert shown(command, 11) == next_in_order
    [status] = json.loads(command("status", "run", "--json"))
    assert status["step"] == 11  # Not the damaged checkpoint's, which the run has left behind.


def test_a_run_that_is_going_on_is_not_rolled_back(train, command, monkeypatch):
    monkeypatch.setattr("trainer.runs.lease.RENEW_EVERY_S", 0.05)
    refusals = []

    def try_it(step, module, _batch):
        if step == 12:
            faults.wait_for_the_save()
            refusals.append(command("rollback", "run", "--to=10", status=1))

    faults.before_step(try_it, monkeypatch.setattr)
    train("train.stop_after_steps=13")
    assert "is in use by another job" in refusals[0] and saved_steps() == [10, 13]


def test_show_prints_what_the_model_was_given_as_harmless_text(command, monkeypatch):
    Path("texts.txt").write_text("The \x1b[31mred\x07 fox ran to the river bank. " * 99)
    command("prepare", "texts.txt", "--tokenizer=bytes", "--out=text")
    given = {}
    faults.before_step(
        lambda step, _, batch: given.update({step: batch.tokens.flatten(0, 1).tolist()}), monkeypatch.setattr
    )
    settings = ["data.path=[text, builtin:pydoc]", "data.names=[fox, python]", "data.weights=[1, 1]", "data.seq_len=64"]
    train_here("tiny", "run.dir=run", *settings, "train.max_steps=3", stages({"after_step": 2, "data.weights": [3, 1]}))
    Path("text").rename("moved")
    assert "data.path=PATH" in command("show", "run", "--step=3", status=2)
    for step, rows in given.items():
        assert [ids[:-1] for ids in shown(command, step, "data.path=[moved, builtin:pydoc]")] == rows
    Path("moved").rename("text")
    text = command("show", "run", "--step=3", "--samples=4")
    assert text.count(": fox, from token") == 3 and "The \\x1b[31mred\\x07 fox" in text and ": python, from" in text
    assert "from 1 to 3" in command("show", "run", "--step=4", status=2)
