"""One rank trains on data that it reads in place. The same data on a disk gives the right answers."""

import json
import threading
from pathlib import Path

import pytest

from entrypoint.cli import main
from tests.support import faults
from tests.support.in_place import mix_at, upload, write_mix
from tests.support.in_process import QuietLink
from tests.support.small import assert_same_curve, metrics, saved_steps
from trainer.errors import InputError, Status
from trainer.loop import held_out_feed, s3_feed
from trainer.loop.evaluation import Evaluator


@pytest.fixture
def remote(s3, train):
    """The settings for the mix in S3. The run `local` has trained on it from the disk."""
    write_mix()
    upload("mix", s3.put)
    train(*mix_at("mix"), "run.dir=local")
    return mix_at(f"{s3.url}/mix")


@pytest.fixture
def _short_read_ahead(monkeypatch):
    faults.short_read_ahead(monkeypatch.setattr)
    monkeypatch.setattr(s3_feed, "_ROUND_S", 0.01)


def begin_an_outage(s3):
    s3.fails = lambda method, path: True


class LinkThatActs(QuietLink):
    """Acts after the ranks have waited for some rounds in an outage."""

    def __init__(self, s3, action):
        self.s3 = s3
        self.action = action
        self.beats_in_the_outage = 0

    def beat(self):
        self.beats_in_the_outage += self.s3.fails("GET", "")
        if self.beats_in_the_outage == 100:
            self.action(self)


def end_the_outage(link):
    link.s3.fails = lambda method, path: False


def stop(link):
    link.stop_requested = True


def test_a_run_moves_between_s3_and_a_disk_with_the_same_losses(remote, train, monkeypatch):
    monkeypatch.setattr(held_out_feed, "_MOST_SAMPLES_IN_A_PARCEL", 4)
    for settings in (remote, mix_at("mix"), remote):
        train(*settings, "train.stop_after_steps=4")
    assert_same_curve("run", "local", tolerance=0)
    assert not Path("data-cache").exists()


def test_stages_go_on_in_place(s3, train):
    write_mix()
    upload("mix", s3.put)
    stages = "stages=[{after_step: 3, data.seq_len: 24}, {after_step: 7, train.global_batch_size: 4}]"
    train(*mix_at("mix"), stages, "run.dir=local")
    train(*mix_at(f"{s3.url}/mix"), stages)
    assert_same_curve("run", "local", tolerance=0)


def test_show_and_eval_read_in_place(remote, train, capsys):
    train(*remote)

    def printed(*arguments):
        capsys.readouterr()
        assert main([*arguments, "--json"]) == 0
        return [json.loads(line) for line in capsys.readouterr().out.splitlines()]

    assert printed("show", "run", "--step=7") == printed("show", "local", "--step=7")
    assert printed("eval", "run") == printed("eval", "local")
    assert not Path("data-cache").exists()


@pytest.mark.usefixtures("_short_read_ahead")
def test_an_outage_is_waited_out(remote, s3, train, monkeypatch, capsys):
    faults.before_step(lambda step, *_: step == 2 and begin_an_outage(s3), monkeypatch.setattr)
    assert train(*remote, link=LinkThatActs(s3, end_the_outage)) == Status.DONE
    assert_same_curve("run", "local", tolerance=0)
    printed = capsys.readouterr()
    assert "Rank 0 has waited" in printed.err and "The data has come from S3" in printed.out


@pytest.mark.usefixtures("_short_read_ahead")
@pytest.mark.parametrize("during", ["training", "an evaluation"])
def test_a_stop_saves_while_s3_answers_nothing_at_all(remote, s3, train, monkeypatch, during):
    answers_again = threading.Event()

    def hang():
        s3.fails = lambda method, path: not path or answers_again.wait() is None

    with monkeypatch.context() as patches:
        if during == "training":
            faults.before_step(lambda step, *_: step == 1 and hang(), patches.setattr)
        else:
            faults.before(Evaluator, "run", lambda *_: hang(), patches.setattr)
        assert train(*remote, link=LinkThatActs(s3, stop)) == Status.STOPPED
    answers_again.set()
    assert saved_steps()[-1] == metrics()[-1]["step"] and "val_loss" not in metrics()[-1]

    train(*remote)
    assert_same_curve("run", "local", tolerance=0, may_drop_evaluations=True)


@pytest.mark.usefixtures("_short_read_ahead")
def test_a_changed_object_ends_the_run_with_a_save_and_is_refused_until_it_is_restored(remote, s3, train, monkeypatch):
    key = "mix/text/part-1.bin"
    original = Path(key).read_bytes()
    with monkeypatch.context() as patches:
        faults.before_step(lambda step, *_: step == 2 and s3.put(key, bytes(len(original))), patches.setattr)
        with pytest.raises(InputError, match=f"{key} has changed while it was in use"):
            train(*remote)
    assert saved_steps()[-1] == metrics()[-1]["step"]
    with pytest.raises(InputError, match="part-1.bin|data.path"):
        train(*remote)

    s3.put(key, original)
    train(*remote)
    assert_same_curve("run", "local", tolerance=0)


@pytest.mark.parametrize("place", ["S3", "a disk"])
def test_held_out_data_that_changes_costs_no_step(remote, s3, train, monkeypatch, place):
    key = "mix/held-out-text/part-1.bin"
    zeros = bytes(Path(key).stat().st_size)

    def change(step, *_):
        if step == 2:
            s3.put(key, zeros)
            Path(key).write_bytes(zeros)

    faults.before_step(change, monkeypatch.setattr)
    with pytest.raises(InputError, match=f"{key} has changed while it was in use"):
        train(*(remote if place == "S3" else mix_at("mix")))
    assert saved_steps() == [4, 5] and "val_loss" not in metrics()[-1]


@pytest.mark.usefixtures("_short_read_ahead")
def test_a_run_that_is_held_up_by_its_data_says_so(remote, train, monkeypatch, capsys):
    monkeypatch.setattr(s3_feed, "_SLOW_WAITS", 1)
    monkeypatch.setattr(s3_feed, "_SLOW_SHARE", -1)
    train(*remote, "eval.every_steps=0", "train.stop_after_steps=6")
    assert capsys.readouterr().err.count("go on with data.fetch=copy") == 1
