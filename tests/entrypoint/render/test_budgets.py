"""What the launch files make of `train.max_tokens` and `run.stop_at`."""

import json
from datetime import UTC, datetime
from pathlib import Path

import pytest
import yaml

from tests.support.launch_files import SAGEMAKER, TRN1, fake_program, run_script

STOP_AT = "run.stop_at=2100-01-31T11:00Z"
END = int(datetime(2100, 1, 31, 11, tzinfo=UTC).timestamp())


@pytest.mark.parametrize("platform", ["docker", "kuberay", "sagemaker", "slurm"])
def test_a_launch_file_keeps_the_budget_and_the_users_deadline_alone(render, platform, monkeypatch):
    monkeypatch.setenv("SLURM_JOB_END_TIME", str(END - 3600))  # That of the shell in which it is rendered.
    text = render(platform, *TRN1, *(SAGEMAKER if platform == "sagemaker" else []), "train.max_tokens=200B", STOP_AT)
    assert "200000000000" in text and "2100-01-31T11:00:00+00:00" in text and "max_steps" not in text


def test_a_sagemaker_job_is_told_its_limit_as_the_patch_has_left_it(render):
    assert (
        json.loads(render("sagemaker", *TRN1, *SAGEMAKER, "--max-hours=2"))["HyperParameters"][
            "sagemaker_max_runtime_s"
        ]
        == "7200"
    )
    Path("patch.json").write_text(json.dumps({"StoppingCondition": {"MaxRuntimeInSeconds": 5000}}))
    job = json.loads(render("sagemaker", *TRN1, *SAGEMAKER, "--patch=patch.json"))
    assert job["HyperParameters"]["sagemaker_max_runtime_s"] == "5000"


def test_a_patch_can_take_the_limit_from_a_sagemaker_job(render):
    Path("patch.json").write_text(json.dumps({"HyperParameters": {"sagemaker_max_runtime_s": "0"}}))
    assert (
        json.loads(render("sagemaker", *TRN1, *SAGEMAKER, "--patch=patch.json"))["HyperParameters"][
            "sagemaker_max_runtime_s"
        ]
        == "0"
    )


def test_a_second_length_in_a_sagemaker_patch_is_refused(render):
    Path("patch.json").write_text(json.dumps({"HyperParameters": {"train.max_tokens": "1B"}}))
    render("sagemaker", *TRN1, *SAGEMAKER, "--patch=patch.json", status=2)
    assert "are both set" in render.warnings


@pytest.mark.parametrize(("left_s", "requeued"), [(601, True), (600, False), (-5, False)])
def test_slurm_requeues_after_its_own_limit_but_not_at_the_users_deadline(render, left_s, requeued):
    script = render("slurm", "--config=tiny", "run.dir=run", STOP_AT)
    fake_program("srun", "sys.exit(75)")
    fake_program("scontrol")
    fake_program("date", f"print({END - left_s})")
    assert run_script(script, SLURM_JOB_ID="7").returncode == 75
    assert Path("scontrol.calls").exists() == requeued


@pytest.mark.parametrize(("left_s", "status", "reported"), [(60, 75, 0), (-60, 2, 0), (60, 1, 1), (3600, 75, 75)])
def test_kuberay_gets_no_reason_to_retry_a_job_that_stopped_at_its_deadline(render, left_s, status, reported):
    here = [f"--mount={Path.cwd()}", f"data.path={Path.cwd()}/tokens"]
    config_map, *_ = yaml.safe_load_all(render("kuberay", *TRN1, "--single-job", *here, STOP_AT))
    fake_program("date", f"print({END - left_s})")
    assert run_script(config_map["data"]["logged.sh"], "bash", "-c", f"exit {status}").returncode == reported
