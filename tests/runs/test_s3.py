"""Checkpoints that go straight to an S3 server on loopback."""

import re
from pathlib import Path

import pytest

from tests.support import faults
from tests.support.command import trainer
from tests.support.directory_bucket import directory_bucket
from tests.support.s3 import error
from tests.support.small import assert_same_curve
from trainer.checkpoint.store import CheckpointStore
from trainer.errors import TrainerError
from trainer.storage.folder import open_folder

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


def test_a_run_resumes_and_prunes_under_the_rules_of_a_directory_bucket(train, s3, unbroken):
    settings = [f"checkpoint.dir={directory_bucket(s3)}/run", "checkpoint.keep=2"]
    train(*settings, "train.stop_after_steps=9")
    train(*settings)
    assert_same_curve("run", unbroken, tolerance=0)
    assert saved_in(s3) == [9, 12] and s3.uploads() == []


def test_the_last_save_begins_anew_after_a_conflict(train, s3):
    conflicts = [error(409, "ConditionalRequestConflict")]
    s3.answers = lambda request: request.name == "CompleteMultipartUpload" and conflicts and conflicts.pop()
    train(f"checkpoint.dir={s3.url}/run", "train.stop_after_steps=1")
    assert not conflicts and saved_in(s3) == [1]


def test_keys_that_expire_end_the_run_with_their_cause_and_no_restart(train, s3, monkeypatch, capsys):
    def expire(step, *_):
        if step == 2:
            s3.answers = lambda request: error(400, "ExpiredToken")

    monkeypatch.setenv("AWS_SESSION_TOKEN", "made-up")
    faults.before_step(expire, monkeypatch.setattr)
    with pytest.raises(TrainerError, match="cannot be saved.*keys in AWS_SESSION_TOKEN have expired") as raised:
        train(f"checkpoint.dir={s3.url}/run")
    assert not raised.value.retry and "Step 4 was not saved" in capsys.readouterr().err
