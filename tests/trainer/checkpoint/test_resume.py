import json
import pickle
import shutil
from pathlib import Path

import pytest
import torch

from tests.support import faults
from tests.support.command import ROOT
from tests.support.in_process import QuietLink, train_here
from tests.support.small import (
    assert_same_curve,
    learnable_tokens,
    metrics,
    saved_steps,
    stored_tensors,
    write_tokens,
)
from trainer.checkpoint.tensors import StoredTensors
from trainer.errors import InputError, Status
from trainer.loop.train_step import TrainStep
from trainer.storage.folder import open_folder

LAST = "checkpoints/step-00000012"
EIGHTH = Path("run/checkpoints/step-00000008")
SHARD = EIGHTH / "__0_0.distcp"


@pytest.mark.parametrize("stop", [2, 5], ids=["in the warm-up", "in the decay"])
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_stopped_run_ends_bit_for_bit_as_an_unbroken_one(train, stop, precision):
    train("run.dir=whole", f"train.precision={precision}", "checkpoint.every_steps=0")
    assert train(f"train.stop_after_steps={stop}", f"train.precision={precision}") == Status.DONE
    assert saved_steps()[-1] == stop
    train(f"train.precision={precision}", "checkpoint.every_steps=1")
    assert_same_curve("run", "whole", tolerance=0)
    torch.testing.assert_close(stored_tensors(f"run/{LAST}"), stored_tensors(f"whole/{LAST}"), rtol=0, atol=0)


def test_a_finished_run_is_left_as_it_is(train, capsys):
    train()
    before = Path("run/metrics.jsonl").read_bytes()
    assert train() == Status.DONE
    assert "already finished" in capsys.readouterr().out
    assert Path("run/metrics.jsonl").read_bytes() == before


def test_a_stop_request_saves_the_last_whole_step(train, unbroken, monkeypatch):
    link = QuietLink()
    faults.before_step(lambda step, *_: setattr(link, "stop_requested", step == 4), monkeypatch.setattr)
    assert (train(link=link), saved_steps()) == (Status.STOPPED, [3])
    assert (train(link=link), saved_steps()) == (Status.STOPPED, [3])  # Asked before its first step.
    assert train() == Status.DONE
    assert_same_curve("run", unbroken, tolerance=0)


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


def change_position():
    manifest = json.loads((EIGHTH / "manifest.json").read_text())
    (EIGHTH / "manifest.json").write_text(json.dumps(manifest | {"position": 8}))


@pytest.mark.parametrize(
    ("damage", "reason"),
    [
        (lambda: SHARD.write_bytes(SHARD.read_bytes()[:1000]), "__0_0.distcp has 1,000 bytes"),
        (lambda: flip_a_bit(SHARD), "__0_0.distcp has the wrong checksum"),
        ((EIGHTH / ".metadata").unlink, ".metadata is missing"),
        ((EIGHTH / "manifest.json").unlink, "it has no manifest.json"),
        (lambda: (EIGHTH / "manifest.json").write_text('{"format'), "its manifest.json cannot be read"),
        (change_position, "its manifest.json has the wrong checksum"),
    ],
)
def test_a_damaged_checkpoint_is_named_skipped_and_written_again(train, unbroken, capsys, damage, reason):
    train("train.stop_after_steps=8")
    damage()
    train()
    output = capsys.readouterr()
    assert f"step-00000008: {reason}" in output.err and "after step 4" in output.out
    assert_same_curve("run", unbroken, tolerance=0)
    assert stored_tensors(EIGHTH) and saved_steps() == [4, 8, 12]


@pytest.mark.parametrize("damage", [lambda: flip_a_bit(SHARD), (EIGHTH / "manifest.json").unlink])
def test_where_no_checkpoint_loads_the_run_does_not_start_over(train, damage):
    train("train.stop_after_steps=8", "checkpoint.keep=1")
    damage()
    with pytest.raises(InputError, match="none of them can be loaded"):
        train()
    assert len(metrics()) == 8


def test_a_run_whose_checkpoints_are_gone_does_not_start_over(train):
    train("train.stop_after_steps=2")
    with pytest.raises(InputError, match="saved step 2 to .*run/checkpoints, but .*elsewhere holds no checkpoint"):
        train("checkpoint.dir=elsewhere")


def test_a_first_save_that_was_cut_off_does_not_block_the_run(train, unbroken):
    EIGHTH.mkdir(parents=True)
    for name in ("unfinished", "__5_0.distcp"):
        (EIGHTH / name).touch()
    train()
    assert_same_curve("run", unbroken, tolerance=0)
    assert not (EIGHTH / "__5_0.distcp").exists() and not (EIGHTH / "unfinished").exists()


def test_a_newer_format_is_refused_rather_than_skipped(train):
    train("train.stop_after_steps=8")
    (EIGHTH / "manifest.json").write_text('{"format_version": 99}')
    with pytest.raises(InputError, match="format version 99"):
        train()


def test_resume_never_does_not_overwrite_a_run(train):
    train("train.stop_after_steps=2", "checkpoint.resume=never")
    with pytest.raises(InputError, match="already holds a run"):
        train("checkpoint.resume=never")
    assert (saved_steps(), len(metrics())) == ([2], 2)


def test_a_new_node_with_only_the_checkpoints_has_the_whole_run(train, unbroken):
    train("train.stop_after_steps=5", "checkpoint.dir=kept")
    shutil.rmtree("run")
    train("checkpoint.dir=kept")
    assert_same_curve("run", unbroken, tolerance=0)


def test_a_longer_run_and_a_new_rate_are_applied_and_announced(train, capsys):
    train()
    train("train.max_steps=14", "optim.lr=0.5", "optim.schedule=constant", "train.global_batch_size=4")
    output = capsys.readouterr().out
    assert "train.max_steps changed: 12 -> 14" in output and "optim.lr changed: 0.01 -> 0.5" in output
    assert [(record["step"], record["lr"], record["tokens"]) for record in metrics()[12:]] == [
        (13, 0.5, 100 * 16),
        (14, 0.5, 104 * 16),
    ]


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("model.overrides.num_hidden_layers=3", "num_hidden_layers was 2, is 3"),
        ("model.overrides.rope_theta=5", "rope_theta was 100.0, is 5.0"),
        ("data.path=other", "other tokens"),
        ("data.seq_len=8", "data.seq_len was 16, is 8"),
        ("run.seed=1", "run.seed was 0, is 1"),
    ],
)
def test_another_model_or_other_data_is_refused(train, setting, message):
    write_tokens("other", learnable_tokens(1121, seed=9))
    train("train.stop_after_steps=1")
    config = Path("run/config.yaml").read_text()
    with pytest.raises(InputError, match=f"{message}.*checkpoint.resume="):
        train(setting)
    assert Path("run/config.yaml").read_text() == config


def test_moved_data_is_the_same_data(train, unbroken, small_config):
    train("train.stop_after_steps=5")
    shutil.copytree(Path(small_config).parent, "moved")
    train("data.path=moved/train")
    assert_same_curve("run", unbroken, tolerance=0)


def test_a_branch_takes_other_data_and_the_same_command_continues_it(train, unbroken, capsys):
    origin = unbroken / "checkpoints/step-00000008"
    branch = [f"checkpoint.resume={origin}", f"data.path={write_tokens('other', learnable_tokens(999, seed=9))}"]
    train(*branch, "train.stop_after_steps=1")
    assert json.loads(Path("run/checkpoints/step-00000009/manifest.json").read_text())["position"] == 8
    train(*branch)
    assert "after step 9" in capsys.readouterr().out
    assert metrics()[:8] == metrics(unbroken)[:8] and len(metrics()) == 12
    assert saved_steps(unbroken / "checkpoints") == [4, 8, 12]


def test_a_branch_cannot_replace_a_run_or_change_the_weights_shapes(train, unbroken):
    train()
    with pytest.raises(InputError, match="already holds a run at step 12"):
        train("checkpoint.resume=run/checkpoints/step-00000004")
    with pytest.raises(InputError, match="do not fit this model"):
        train("run.dir=new", f"checkpoint.resume={EIGHTH}", "model.overrides.hidden_size=64")
    with pytest.raises(InputError, match="no manifest.json"):
        train("run.dir=new", "checkpoint.resume=ato")


def test_a_branch_that_keeps_its_parents_checkpoint_dir_is_refused(train):
    train("checkpoint.dir=store", "train.stop_after_steps=4")
    with pytest.raises(InputError, match="new run.dir and checkpoint.dir"):
        train("checkpoint.dir=store", "run.dir=anneal", "checkpoint.resume=store/step-00000004", "optim.lr=1e-5")
    assert saved_steps("store") == [4]


def test_a_saved_config_with_a_new_run_dir_leaves_the_old_run_alone(train):
    train("train.stop_after_steps=2")
    train_here("run/config.yaml", "run.dir=second")
    assert saved_steps() == saved_steps("second/checkpoints") == [2]


def test_a_checkpoints_index_cannot_run_code():
    class Payload:
        def __reduce__(self):
            return Path("ran").touch, ()

    Path(".metadata").write_bytes(pickle.dumps(Payload()))
    with pytest.raises(InputError, match="will not be loaded"):
        StoredTensors(open_folder("."))
    assert not Path("ran").exists()


def test_a_run_written_in_format_1_continues_as_it_did_then(train):
    """The fixture was written at tp 2 x dp 2. Never make it anew: it stands for the runs that users have."""
    fixture = ROOT / "tests/fixtures/format-1"
    shutil.copytree(fixture / "run", "run")
    model = [f"model.config={fixture}", f"data.path={fixture / 'tokens'}", "data.val_path="]
    train(*model)
    assert len(metrics(fixture / "run")) == 5
    assert_same_curve("run", fixture / "unbroken", tolerance=1e-5)


def test_a_stop_request_cuts_an_evaluation_short_and_saves_that_step(train, monkeypatch):
    link = QuietLink()
    faults.before(TrainStep, "evaluate", lambda *_: setattr(link, "stop_requested", True), monkeypatch.setattr)
    assert (train(link=link), saved_steps()) == (Status.STOPPED, [4, 5])
    assert len(metrics()) == 5 and "val_loss" not in metrics()[-1]
