"""On every platform, a job can reach its trackers and has their keys, or `render` says what is missing."""

import fnmatch
import json
import re
from pathlib import Path

import pytest

from tests.support.command import ROOT
from tests.support.launch_files import SAGEMAKER, TRN1, fake_program, run_script

TINY = ["--config=tiny", "--image=image", "run.dir=run"]


@pytest.mark.parametrize("platform", [["kuberay"], ["sagemaker", *SAGEMAKER]])
def test_databricks_needs_a_key(render, platform):
    for given, is_missing in (("--env=A=1", True), ("--secret=keys", False), ("--env=DATABRICKS_TOKEN=a", False)):
        render(*platform, *TRN1, "log.mlflow_uri=databricks", given)
        assert ("no DATABRICKS_TOKEN" in render.warnings) == is_missing


@pytest.mark.parametrize("token", ["", "abc"])
def test_a_script_warns_if_its_shell_has_no_key_for_databricks(render, token):
    docker = fake_program("docker")
    result = run_script(render("docker", *TINY, "log.mlflow_uri=databricks"), DATABRICKS_TOKEN=token)
    assert ("needs DATABRICKS_TOKEN" in result.stderr) == (not token)
    assert {"DATABRICKS_HOST", "DATABRICKS_TOKEN"} <= set(docker()[0])


@pytest.mark.parametrize("signs", ["", "true"])
def test_docker_passes_aws_keys_on_only_if_mlflow_signs_with_them(render, signs):
    docker = fake_program("docker")
    run_script(render("docker", *TINY, "log.mlflow_uri=https://mlflow.example"), MLFLOW_TRACKING_AWS_SIGV4=signs)
    assert "MLFLOW_TRACKING_AWS_SIGV4" in docker()[0]
    assert ("AWS_SECRET_ACCESS_KEY" in docker()[0]) == bool(signs)


@pytest.mark.parametrize(
    ("arguments", "is_local"),
    [
        (["log.mlflow_uri=http://localhost:5000"], True),
        (["log.mlflow_uri=http://127.0.0.1:5000"], True),
        (["log.wandb_project=p", "--env=WANDB_BASE_URL=http://[::1]:8080"], True),
        (["log.mlflow_uri=https://mlflow.example"], False),
    ],
)
def test_a_tracker_on_loopback_is_reached_or_pointed_out(render, arguments, is_local):
    assert ("--network host" in render("docker", *TINY, *arguments)) == is_local
    Path("site.yaml").write_text("docker: [--network=mine]")
    for platform in (["docker", "--patch=site.yaml"], ["kuberay"], ["sagemaker", *SAGEMAKER]):
        render(*platform, *TRN1, *arguments)
        assert ("on loopback" in render.warnings) == is_local


def test_the_example_policy_lets_a_job_read_each_secret_that_the_manual_names():
    statements = json.loads((ROOT / "deploy/aws/sagemaker-policy.json").read_text())["Statement"]
    [allowed] = [each["Resource"] for each in statements if "secretsmanager:GetSecretValue" in each["Action"]]
    manual = "".join(page.read_text() for page in (ROOT / "docs").rglob("sagemaker.md"))
    names = re.findall(r"`--secret ([\w-]+)`", manual)
    assert len(names) >= 2
    for name in names:
        arn = f"arn:aws:secretsmanager:us-west-2:111122223333:secret:{name}-AbCdEf"
        assert any(fnmatch.fnmatch(arn, pattern) for pattern in allowed)
