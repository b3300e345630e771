"""What was typed on the command line wins over a patch, and a warning names both values."""

import json
import re
from pathlib import Path

import pytest
import yaml

from tests.support.command import ROOT
from tests.support.kuberay import of_kind, pods_of, ray_of
from tests.support.launch_files import SAGEMAKER, TRN1

EKS = f"--patch={ROOT}/deploy/sites/eks.yaml"
THEIR_CLAIM = {"name": "shared", "persistentVolumeClaim": {"claimName": "theirs"}}
THEIR_MOUNT = {"name": "shared", "mountPath": "/b"}


def in_container(role, **fields):
    return {role: {"spec": {"containers": [{"name": f"ray-{role}", **fields}]}}}


def with_patch(render, platform, patch, *arguments):
    Path("site.json").write_text(json.dumps(patch))
    required = SAGEMAKER if platform == "sagemaker" else []
    return render(platform, *TRN1, *required, "--patch=site.json", *arguments)


@pytest.mark.parametrize(
    ("platform", "typed", "patch", "loser"),
    [
        ("slurm", "--queue=urgent", {"sbatch": {"partition": "slow"}}, "slow"),
        ("slurm", "--queue=urgent", {"sbatch": {"--part": "slow"}}, "slow"),
        ("slurm", "--max-hours=2", {"sbatch": {"time": "9:00:00"}}, "9:00:00"),
        ("slurm", "--max-hours=2", {"sbatch": {"time": None}}, "null"),
        ("slurm", "--grace-s=90", {"sbatch": {"signal": "USR1@600"}}, "USR1@600"),
        ("slurm", "--name=mine", {"sbatch": {"job-name": "theirs"}}, "theirs"),
        ("slurm", "--image=mine", {"srun": ["--container-image", "theirs"]}, "theirs"),
        ("docker", "--name=mine", {"docker": ["--name", "theirs"]}, "theirs"),
        ("docker", "--grace-s=90", {"docker": ["--stop-timeout=10"]}, "10"),
        ("docker", "--env=A=1", {"docker": ["-e", "A=2"]}, "variable"),
        ("sagemaker", "--max-hours=2", {"StoppingCondition": {"MaxRuntimeInSeconds": 999}}, "999"),
        ("sagemaker", "--name=mine", {"TrainingJobName": "theirs"}, "theirs"),
        ("sagemaker", "--spot", {"EnableManagedSpotTraining": False}, "False"),
        ("sagemaker", "--secret=mine", {"Environment": None}, "null"),
        ("sagemaker", "--env=A=1", {"Environment": {"A": "2"}}, "variable"),
        ("sagemaker", "optim.lr=0.001", {"HyperParameters": {"optim.lr": "0.002"}}, "0.002"),
        ("sagemaker", "parallel.nodes=2", {"ResourceConfig": {"InstanceCount": 4}}, "4"),
        ("kuberay", "--claim=mine", {"head": {"spec": {"volumes": [{"name": "shared", "emptyDir": {}}]}}}, "emptyDir"),
        ("kuberay", "--claim=mine", in_container("head", volumeMounts=[{"name": "x", "mountPath": "/shared/"}]), "x"),
        ("kuberay", "--mount=/a", in_container("head", volumeMounts=[{"name": "shared", "mountPath": "/b"}]), "/b"),
        ("kuberay", "--grace-s=900", {"worker": {"spec": {"terminationGracePeriodSeconds": 60}}}, "60"),
        ("kuberay", "--image=mine", in_container("head", image="old") | in_container("worker", image="old"), "old"),
        ("kuberay", "--env=A=1", in_container("worker", env=[{"name": "A", "value": "2"}]), "variable"),
        # These flags have their default values.
        ("slurm", "--grace-s=300", {"sbatch": {"signal": "USR1@600"}}, "USR1@600"),
        ("docker", "--grace-s=300", {"docker": ["--stop-timeout=10"]}, "10"),
        ("kuberay", "--grace-s=300", {"worker": {"spec": {"terminationGracePeriodSeconds": 60}}}, "60"),
        ("kuberay", "--claim=shared", {"head": {"spec": {"volumes": [THEIR_CLAIM]}}}, "theirs"),
        ("kuberay", "--mount=/shared", in_container("head", volumeMounts=[THEIR_MOUNT]), "/b"),
    ],
)
def test_the_file_is_as_without_the_patch(render, platform, typed, patch, loser):
    unpatched = with_patch(render, platform, {}, typed)
    assert with_patch(render, platform, patch, typed) == unpatched
    assert re.search(f"warning: {typed.partition('=')[0]}.* wins over .*{loser}", render.warnings)


def test_a_patch_wins_over_the_default_of_a_flag_that_was_left_out(render):
    text = with_patch(render, "kuberay", {"head": {"spec": {"volumes": [THEIR_CLAIM]}}})
    assert "claimName: theirs" in text
    assert "wins over" not in render.warnings


def test_another_platforms_flag_draws_a_warning_even_with_its_default_value(render):
    with_patch(render, "slurm", {}, "--claim=shared")
    assert "--claim means nothing for slurm" in render.warnings
    with_patch(render, "slurm", {})
    assert "means nothing" not in render.warnings


def test_the_example_site_takes_another_queue_and_claim(render):
    text = render("kuberay", *TRN1, EKS, "--single-job", "--scheduler=volcano", "--queue=urgent", "--claim=mine")
    assert re.findall("queue-name: (.*)", text) == ["urgent"] and re.findall("claimName: (.*)", text) == ["mine"] * 2
    assert "--queue urgent wins over volcano.sh/queue-name: llama" in render.warnings and "/tmp/ray" in text
    assert render.warnings.count("--claim mine wins over claimName: fsx-claim") == 1


def test_another_scheduler_takes_the_place_of_the_sites(render):
    text = render("kuberay", *TRN1, EKS, "--single-job", "--scheduler=kueue", "--queue=urgent")
    [job] = of_kind(yaml.safe_load_all(text), "RayJob")
    assert job["metadata"]["labels"]["kueue.x-k8s.io/queue-name"] == "urgent" and "volcano" not in text


def test_a_patch_that_agrees_draws_no_warning_and_the_heads_own_image_stays(render):
    with_patch(render, "slurm", {"sbatch": {"partition": "a", "time": 120}}, "--queue=a", "--max-hours=2")
    assert "wins over" not in render.warnings
    pods = pods_of(list(yaml.safe_load_all(with_patch(render, "kuberay", in_container("head", image="small")))))
    assert [ray_of(pods[role])["image"] for role in ("head", "worker")] == ["small", "image:1"]
