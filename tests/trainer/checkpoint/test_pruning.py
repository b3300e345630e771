"""What pruning spares, and what waits for it."""

import gc
import json
import threading
import time
from pathlib import Path

import pytest

from tests.support import faults
from tests.support.in_process import QuietLink
from tests.support.small import saved_steps
from trainer.checkpoint import readers
from trainer.checkpoint.locate import find_checkpoint
from trainer.checkpoint.store import CheckpointStore
from trainer.errors import Status, TrainerError
from trainer.tools.export import export


@pytest.mark.parametrize("every", [1, 3])
def test_ruined_weights_do_not_push_out_the_last_good_checkpoint(train, every):
    settings = ["checkpoint.keep=1", f"checkpoint.every_steps={every}", "train.max_steps=99", "optim.schedule=constant"]
    train(*settings, "train.stop_after_steps=6")
    with pytest.raises(TrainerError, match=r"To go back, branch: .*step-00000006$"):
        train(*settings, "optim.lr=3e3")
    with pytest.raises(TrainerError, match="none was applied"):
        train(*settings)
    # Each failed start leaves its newest two. The loss rose in step 8, so a checkpoint of step 7 stays too.
    assert saved_steps()[0] == 6 and len(set(saved_steps()) - {7}) == 5
    assert train(*settings, "run.dir=new", "checkpoint.resume=run/checkpoints/step-00000006", "train.max_steps=8") == 0


def test_what_killed_saves_and_a_killed_pruning_left_is_gone_before_the_next_save(train, monkeypatch):
    train("train.stop_after_steps=5", "checkpoint.every_steps=2")
    for step in (1, 6, 99):
        (folder := Path(f"run/checkpoints/step-{step:08d}")).mkdir()
        for name in ("unfinished", "__0_0.distcp"):
            (folder / name).touch()
    found = []
    faults.before(CheckpointStore, "begin", lambda store, _: found.append(store.steps()), monkeypatch.setattr)
    train("checkpoint.keep=1")
    assert found == [[5], [8]]


def test_a_stop_does_not_wait_for_pruning(train, monkeypatch):
    link, pruning, go_on = QuietLink(), threading.Event(), threading.Event()
    faults.before(CheckpointStore, "remove", lambda *_: (pruning.set(), go_on.wait(60)), monkeypatch.setattr)

    def stop_during_pruning(step, module, _batch):
        faults.wait_for_the_save()
        link.stop_requested = step == 11 and pruning.wait(60)

    faults.before_step(stop_during_pruning, monkeypatch.setattr)
    assert (train("checkpoint.keep=1", link=link), saved_steps()) == (Status.STOPPED, [4, 8, 10])
    go_on.set()


@pytest.mark.parametrize("on_s3", [False, True])
def test_a_checkpoint_outlasts_pruning_while_it_is_read(train, request, on_s3):
    place = f"{request.getfixturevalue('s3').url}/run" if on_s3 else "store"
    settings = [f"checkpoint.dir={place}", "checkpoint.keep=1", "train.stop_after_steps=4"]
    train(*settings)
    checkpoint = find_checkpoint(place)
    train(*settings)
    export(checkpoint, Path("out"))
    store = CheckpointStore(type(checkpoint.folder)(place))
    del checkpoint
    gc.collect()
    train(*settings)
    assert store.steps() == [12]


@pytest.mark.parametrize(("age_s", "left"), [(30, [4, 12]), (3600, [12])])
def test_a_reader_that_was_killed_on_another_host_holds_nothing_for_long(train, age_s, left):
    train("train.stop_after_steps=4")
    note = {"pid_space": "elsewhere", "renewed_at": time.time() - age_s}
    Path(f"run/checkpoints/step-00000004/{readers.NOTE}1").write_text(json.dumps(note))
    train("checkpoint.keep=1")
    assert sorted(int(path.name[5:]) for path in Path("run/checkpoints").iterdir()) == left


def test_a_stops_own_checkpoint_pushes_nothing_out_and_a_failed_pruning_is_made_up_for(train, monkeypatch):
    link, failures, found = QuietLink(), [OSError("planted")], []

    def fail_once(*_):
        if failures:
            raise failures.pop()

    def stop_at_14(step, module, _batch):
        faults.wait_for_the_save()
        time.sleep(0.2 * (step == 14))  # For the pruning after step 13.
        link.stop_requested = step == 15

    faults.before(CheckpointStore, "remove", fail_once, monkeypatch.setattr)
    faults.before(CheckpointStore, "begin", lambda store, _: found.append(store.steps()), monkeypatch.setattr)
    faults.before_step(stop_at_14, monkeypatch.setattr)
    train("checkpoint.keep=1", "train.max_steps=20", link=link)
    assert found[:3] == [[], [4], [8]] and saved_steps() == [12, 14]
