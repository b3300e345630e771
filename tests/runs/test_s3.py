"""Checkpoints that go straight to an S3 server on loopback."""

import re
from pathlib import Path

import pytest

from tests.support.command import trainer
from tests.support.small import assert_same_curve
from trainer.checkpoint.store import CheckpointStore
from trainer.util.storage import open_folder

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("forked")]


def saved_in(s3):
    return sorted(int(found[1]) for key in s3.keys() if (found := re.search(r"step-(\d+)/manifest", key)))  # noqa: SIM118


def test_several_ranks_outlast_an_outage_in_mid_save_and_a_new_node_continues(start, s3, unbroken):
    settings = [f"checkpoint.dir={s3.url}/run", "checkpoint.keep=2", "parallel.procs_per_node=2"]
    s3.fails = lambda method, path: method != "GET" and path.endswith("step-00000008/__1_0.distcp")
    output = start(*settings, "train.stop_after_steps=8").expect(1)
    assert "Step 8 was not saved" in output and "Step 4 is saved and whole" in output
    assert saved_in(s3) == [4]

    s3.fails = lambda method, path: False
    assert "after step 4" in start(*settings, "parallel.tp=2", "run.dir=elsewhere").expect(0)
    assert_same_curve("elsewhere", unbroken)
    assert saved_in(s3) == [8, 12] and not any("step-00000004" in key for key in s3.keys())  # noqa: SIM118
    assert not list(Path().rglob("s3:*"))


def test_the_newest_checkpoint_is_found_past_a_thousand_keys(train, s3, unbroken):
    for number in range(1010):
        s3.put(f"run/note-{number}", b"")
    train(f"checkpoint.dir={s3.url}/run", "train.stop_after_steps=5")
    assert CheckpointStore(open_folder(f"{s3.url}/run")).steps() == [5, 4]
    train(f"checkpoint.dir={s3.url}/run", "checkpoint.keep=1")
    assert_same_curve("run", unbroken, tolerance=0)
    assert saved_in(s3) == [12] and sum("note-" in key for key in s3.keys()) == 1010  # noqa: SIM118
    assert "Exported step 12" in trainer("export", f"{s3.url}/run", "--out=model")


def test_a_missing_bucket_is_refused_before_any_rank_starts(start, s3):
    assert "The S3 bucket absent does not exist" in start("checkpoint.dir=s3://absent/run").expect(2)
    assert not list(Path().iterdir())
