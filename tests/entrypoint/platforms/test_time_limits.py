"""The deadline that a job gets from its platform."""

import os
from datetime import UTC, datetime

import pytest

from entrypoint import platforms
from entrypoint.platforms.deadline import deadline_of
from entrypoint.resolve import resolve_config
from tests.support import sagemaker

END = int(datetime(2100, 1, 31, 11, tzinfo=UTC).timestamp())


def deadline(environment, *settings):
    platform = platforms.detect(environment)
    config = resolve_config("tiny", settings, platform)
    found = deadline_of(config, platform)
    assert config.run.stop_at == (found and found.moment)
    return found and (found.moment, found.set_by)


@pytest.mark.parametrize(
    "launch",
    [{"SLURM_STEP_NODELIST": "n1"}, {}, {"TORCHELASTIC_RUN_ID": "a", "LOCAL_WORLD_SIZE": "1"}],
    ids=["srun", "the batch script", "the user's torchrun"],
)
def test_slurms_end_holds_unless_the_users_is_earlier(launch):
    environment = launch | {"SLURM_JOB_END_TIME": str(END)}
    of_slurm = ("2100-01-31T11:00:00+00:00", "Slurm's time limit")
    assert deadline(environment) == of_slurm
    assert deadline(environment, "run.stop_at=2100-01-31T10:00-02:00") == of_slurm
    assert deadline(environment, "run.stop_at=2100-01-31T12:00+02:00") == ("2100-01-31T12:00:00+02:00", "run.stop_at")


@pytest.mark.parametrize("variables", [{}, {"SLURM_JOB_END_TIME": "0"}, {"SLURM_JOB_END_TIME": "1700000000"}])
def test_a_slurm_job_with_no_end_or_one_that_it_has_outlived_has_no_deadline(variables):
    assert deadline({"SLURM_STEP_NODELIST": "n1"} | variables) is None


@pytest.mark.parametrize(("limit_s", "ends"), [(36000, "20:45"), (3600, "11:54")])
def test_sagemakers_limit_counts_from_before_the_container_started(limit_s, ends):
    environment = sagemaker.write_tree("ml", {"sagemaker_max_runtime_s": str(limit_s)})
    os.utime("ml/input/config/resourceconfig.json", (END, END))
    assert deadline(environment) == (f"2100-01-31T{ends}:00+00:00", "SageMaker's time limit")


def test_sagemaker_itself_gives_no_limit():
    assert deadline(sagemaker.write_tree("ml")) is None
