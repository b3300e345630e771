import contextlib
import dataclasses
import errno
import fractions
import hashlib
import json
import threading
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint import default_planner

from tests.support import faults
from tests.support.in_process import QuietLink
from tests.support.small import assert_same_curve, metrics, saved_steps, stored_tensors
from trainer.backends import base
from trainer.checkpoint import index, writer
from trainer.checkpoint.store import CheckpointStore
from trainer.errors import OutageError, Status, TrainerError
from trainer.storage.folder import LocalFolder
from trainer.storage.s3 import UnavailableError


def test_the_manifest_lists_every_file_with_size_and_checksum(unbroken):
    folder = unbroken / "checkpoints/step-00000008"
    manifest = json.loads((folder / "manifest.json").read_text())
    assert manifest["files"] == {
        path.name: {"size": path.stat().st_size, "sha256": hashlib.sha256(path.read_bytes()).hexdigest()}
        for path in folder.iterdir()
        if path.name != "manifest.json"
    }
    assert [manifest[key] for key in ("format_version", "step", "position", "tokens")] == [3, 8, 64, 1024]
    assert manifest["config"]["optim.lr"] == 0.01 and len(metrics(folder)) == 8


def test_training_goes_on_during_a_save_and_does_not_change_it(train, unbroken, monkeypatch):
    later_step = threading.Event()
    faults.before_step(lambda step, *_: step == 7 and later_step.set(), monkeypatch.setattr)
    waited = []
    faults.before(CheckpointStore, "begin", lambda *_: waited.append(later_step.wait(60)), monkeypatch.setattr)
    monkeypatch.setattr(base, "_STORED_TILE_VALUES", 100)
    train()
    assert waited == [True, True, True]
    fourth = "checkpoints/step-00000004"
    torch.testing.assert_close(stored_tensors(f"run/{fourth}"), stored_tensors(unbroken / fourth), rtol=0, atol=0)


def test_the_clock_triggers_saves(train):
    train("checkpoint.every_steps=0", "checkpoint.every_minutes=1e-9", "checkpoint.keep=null", "train.max_steps=3")
    assert saved_steps() == [1, 2, 3]


def test_pruning_keeps_milestones_for_good_and_touches_only_our_files(train):
    train("checkpoint.every_steps=1", "checkpoint.keep=2", "checkpoint.keep_every_steps=3", "train.stop_after_steps=5")
    assert saved_steps() == [3, 4, 5]
    strangers = [Path("run/checkpoints", name) for name in ("step-00000004/notes.txt", "step-00000001/x.pt", "mine")]
    for path in strangers:
        path.parent.mkdir(exist_ok=True)
        path.touch()
    train("checkpoint.keep=2")
    assert saved_steps() == [3, 8, 12]
    assert all(path.exists() for path in strangers) and list(strangers[0].parent.iterdir()) == strangers[:1]


def test_a_damaged_checkpoint_does_not_count_as_one_that_is_kept(train):
    train("train.stop_after_steps=8")
    Path("run/checkpoints/step-00000008/.metadata").unlink()
    train("checkpoint.every_steps=0", "checkpoint.keep=2")
    assert {4, 12} <= set(saved_steps())


@pytest.fixture
def full_disk(monkeypatch):
    """Shards of the steps in the returned set are written to /dev/full."""
    steps, create = set(), LocalFolder.create

    @contextlib.contextmanager
    def failing(folder, name, *arguments):
        with create(folder, name, *arguments) as stream, Path("/dev/full").open("wb", buffering=0) as full:
            yield full if name.endswith(".distcp") and int(folder.url[-8:]) in steps else stream

    monkeypatch.setattr(LocalFolder, "create", failing)
    return steps


def test_one_failed_save_is_reported_and_outlasted(train, full_disk, capsys):
    full_disk.add(8)
    train()
    assert f"Step 8 was not saved: {Path('run/checkpoints/step-00000008').resolve()}: [Errno {errno.ENOSPC}]" in (
        capsys.readouterr().err
    )
    assert sorted(path.name for path in Path("run/checkpoints").iterdir()) == ["step-00000004", "step-00000012"]


@pytest.mark.parametrize(("every", "last_step"), [(4, 12), (1, 7)])
def test_a_run_that_cannot_save_fails_and_keeps_its_earlier_checkpoint(train, unbroken, full_disk, every, last_step):
    full_disk.update(range(5, 13))
    with pytest.raises(TrainerError, match="cannot be saved.*No space left.*Step 4 is saved and whole"):
        train("checkpoint.keep=1", f"checkpoint.every_steps={every}")
    assert (saved_steps(), len(metrics())) == ([4], last_step)
    full_disk.clear()
    train()
    assert_same_curve("run", unbroken, tolerance=0)


def test_a_save_longer_than_the_grace_period_is_pointed_out(train, capsys):
    train("train.max_steps=3", "checkpoint.every_steps=1", "checkpoint.grace_s=1e-6")
    assert capsys.readouterr().err.count("longer than the 1e-06 s between a stop signal and the kill") == 1


def test_planning_a_save_compares_no_pairs_of_tiles_and_still_notices_a_gap(train, monkeypatch):
    monkeypatch.setattr(default_planner, "_validate_global_plan", None)
    train("train.max_steps=1")
    snapshot = base.Backend.snapshot
    monkeypatch.setattr(base, "_STORED_TILE_VALUES", 100)
    monkeypatch.setattr(base.Backend, "snapshot", lambda backend: snapshot(backend)[1:])
    with pytest.raises(ValueError, match="do not add up to model.embed_tokens.weight"):
        train("train.max_steps=2")
    assert saved_steps() == [1]


def test_a_checkpoint_that_could_not_be_resumed_fails_the_first_save_and_replaces_nothing(train, monkeypatch):
    train("train.stop_after_steps=2")

    def with_a_new_class(*fields):  # As a later torch might have.
        return dataclasses.replace(dcp.Metadata(*fields), planner_data=fractions.Fraction(1, 3))

    monkeypatch.setattr(index, "Metadata", with_a_new_class)
    with pytest.raises(TrainerError, match=r"cannot read back the checkpoint that torch .* fractions\.Fraction"):
        train("checkpoint.keep=1")
    assert saved_steps() == [2]


def test_the_index_is_made_once_for_all_saves_of_a_start(train, monkeypatch):
    sizes = []
    faults.before(writer, "dump_index", lambda _, shapes, __: sizes.append(len(shapes)), monkeypatch.setattr)
    train("checkpoint.every_steps=1")
    assert sizes == [1, 3 * 21]  # The first reads one tile back.
    assert len(stored_tensors("run/checkpoints/step-00000012")) == 3 * 21


@pytest.mark.parametrize(("grace_s", "failures", "saved"), [(60, 4, [2]), (0.2, 1000, [])])
def test_a_stop_tries_to_save_for_its_grace_period(train, monkeypatch, capsys, grace_s, failures, saved):
    link, left = QuietLink(), [OSError("planted")] * failures

    def fail(*_):
        if left:
            raise left.pop()

    monkeypatch.setattr("trainer.checkpoint.saver._RETRY_PAUSE_S", 0.01)
    faults.before(CheckpointStore, "commit", fail, monkeypatch.setattr)
    faults.before_step(lambda step, *_: setattr(link, "stop_requested", step == 3), monkeypatch.setattr)
    with contextlib.nullcontext() if saved else pytest.raises(TrainerError, match="cannot be saved.*planted"):
        assert train(f"checkpoint.grace_s={grace_s}", link=link) == Status.STOPPED
    assert saved_steps() == saved and capsys.readouterr().err.count("planted") == 1


@pytest.mark.parametrize("failures", [9, 10])
def test_the_last_save_outlasts_an_outage_of_s3_or_else_asks_for_a_restart(train, monkeypatch, failures):
    left = [UnavailableError("planted")] * failures

    def fail(*_):
        if left:
            raise left.pop()

    monkeypatch.setattr("trainer.checkpoint.saver._RETRY_PAUSE_S", 0)
    faults.before(CheckpointStore, "begin", fail, monkeypatch.setattr)
    with pytest.raises(OutageError) if failures == 10 else contextlib.nullcontext():
        train("train.max_steps=1")
    assert saved_steps() == [1] * (failures < 10)
