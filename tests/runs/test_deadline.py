"""`run.stop_at` in whole jobs."""

import os
import time
from datetime import UTC, datetime
from pathlib import Path

import pytest

from tests.support.command import ROOT, Started, node_environments
from tests.support.deadlines import END, STOP_AT, clock_jumps
from tests.support.sagemaker import small_job, write_tree
from tests.support.small import assert_same_curve, saved_steps

pytestmark = pytest.mark.slow


@pytest.mark.usefixtures("forked")
def test_the_node_whose_clock_is_ahead_stops_all_by_slurms_limit(start, unbroken):
    limit = {"SLURM_JOB_END_TIME": str(int(END))}
    nodes = [start(clock_jumps(rank=1, step=6), env=variables | limit) for variables in node_environments(2)]
    outputs = [node.expect(75) for node in nodes]
    assert "2100-01-31T11:00:00+00:00 (Slurm's time limit)" in outputs[0]
    assert "Stopped after step 6. To continue, start a job with a later deadline" in outputs[0]
    assert saved_steps() == [4, 6]

    start(env={"SLURM_JOB_END_TIME": str(int(END) + 3600)}).expect(0)
    assert_same_curve("run", unbroken)


@pytest.mark.usefixtures("forked")
def test_sagemaker_is_told_why_the_job_has_stopped_and_gets_no_model(small_config):
    entry = clock_jumps(rank=0, step=2).partition("=")[2]
    hyperparameters = {"sagemaker_max_runtime_s": "1000", "train.callbacks": entry}
    variables = write_tree("ml", hyperparameters, channels=small_job(small_config))
    os.utime("ml/input/config/resourceconfig.json", (END - 900, END - 900))
    Started(["train"], env=variables).expect(75)
    assert Path("ml/output/failure").read_text().startswith("Stopped ahead of SageMaker's time limit.")
    assert saved_steps("ml/checkpoints") == [2] and not list(Path("ml/model").iterdir())


@pytest.mark.usefixtures("forked")
def test_sagemaker_is_told_that_a_new_job_needs_a_later_stop_at(small_config):
    settings = [STOP_AT, clock_jumps(rank=0, step=2)]
    hyperparameters = dict(setting.split("=", 1) for setting in settings)
    variables = write_tree("ml", hyperparameters, channels=small_job(small_config))
    Started(["train"], env=variables).expect(75)
    assert "A new job needs a later run.stop_at, or none." in Path("ml/output/failure").read_text()


def test_a_ray_job_stops_by_its_deadline(start):
    job = start("mode=ray", STOP_AT, clock_jumps(rank=0, step=2), env={"PYTHONPATH": str(ROOT)})  # For the callback.
    assert "deadline is near" in job.expect(75)
    assert saved_steps() == [2]


def test_a_node_waits_for_the_others_only_until_the_deadline(start):
    soon = datetime.fromtimestamp(time.time() + 14, UTC).isoformat()
    job = start(f"run.stop_at={soon}", "parallel.join_timeout_s=1e6", env=node_environments(2)[0])
    assert "Stopped before training began or resumed. To continue, start a job with a later" in job.expect(75)
