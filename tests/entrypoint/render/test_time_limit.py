"""A job's time limit covers its planned length, or `render` says how many jobs it will take."""

import json
import math
import re
from pathlib import Path

import pytest

from entrypoint.cli import main
from tests.support.launch_files import SAGEMAKER

STAGES = ["--config=llama3.1-8b-stages-trn1", "train.max_steps=200000"]  # Longer than any limit.


@pytest.fixture
def planned_hours(capsys):
    assert main(["plan", *STAGES, "--json"]) == 0
    return json.loads(capsys.readouterr().out)["estimate"]["hours"]


def jobs_named(warnings):
    return [int(count.replace(",", "")) for count in re.findall(r"it will take ([\d,]+) jobs", warnings)]


@pytest.mark.parametrize(("flags", "hours"), [([], 120), (["--max-hours=10"], 10), (["--max-hours=9999"], 672)])
def test_sagemaker_says_how_many_jobs(render, planned_hours, flags, hours):
    request = json.loads(render("sagemaker", *STAGES, *SAGEMAKER, *flags))
    assert request["StoppingCondition"] == {"MaxRuntimeInSeconds": hours * 3600}
    assert jobs_named(render.warnings) == [math.ceil(planned_hours / hours)]


@pytest.mark.parametrize(("hours", "waiting_hours"), [(10, 10), (672, 48)])
def test_a_spot_job_has_time_to_wait_within_30_days(render, hours, waiting_hours):
    Path("site.yaml").write_text(f"StoppingCondition: {{MaxRuntimeInSeconds: {hours * 3600}}}")
    request = json.loads(render("sagemaker", *STAGES, *SAGEMAKER, "--spot", "--patch=site.yaml"))
    assert request["StoppingCondition"]["MaxWaitTimeInSeconds"] == (hours + waiting_hours) * 3600
    assert f"over {waiting_hours}.0 hours" in render.warnings


@pytest.mark.parametrize(
    ("limit", "seconds"),
    [("90", 5400), ("90:30", 5430), ("2:03:04", 7384), ("1-2", 93600), ("1-2:30", 95400), ("1-0:0:9", 86409)],
)
def test_slurm_counts_the_time_before_the_signal_in_each_of_its_forms(render, planned_hours, limit, seconds):
    Path("site.json").write_text(json.dumps({"sbatch": {"time": limit}}))
    render("slurm", *STAGES, "--grace-s=600", "--patch=site.json")
    assert jobs_named(render.warnings) == [math.ceil(planned_hours * 3600 / (seconds - 600))]


def test_with_no_limit_slurm_gives_the_estimate(render, planned_hours):
    render("slurm", *STAGES)
    assert f"estimated {planned_hours:,.1f} hours" in render.warnings


@pytest.mark.parametrize("arguments", [["sagemaker", *SAGEMAKER], ["slurm", "--max-hours=24"]])
def test_a_limit_that_covers_the_run_draws_no_remark_and_an_unknown_length_does(render, arguments):
    render(*arguments, "--config=llama3.1-8b-trn1", "train.max_steps=10")
    assert "jobs" not in render.warnings
    render(*arguments, "--config=llama3.1-8b-trn1", "train.epochs=1")
    assert "may take several jobs" in render.warnings


def test_kuberays_deadline_is_compared_with_the_run(render, planned_hours):
    Path("site.yaml").write_text("job: {activeDeadlineSeconds: 3600}")
    render("kuberay", *STAGES, "--patch=site.yaml", "--single-job")
    assert jobs_named(render.warnings) == [math.ceil(planned_hours)]
    render("kuberay", *STAGES, "--patch=site.yaml")
    assert "does not stop a job on a cluster that stays" in render.warnings
