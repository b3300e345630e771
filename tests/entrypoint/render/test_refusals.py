"""What Docker, SageMaker or Slurm would refuse later, `render` refuses now."""

import json
import re
from pathlib import Path

import pytest

from tests.support.launch_files import SAGEMAKER, TRN1, fake_program, run_script

TOKEN = "hf_" + "a1" * 17


def arguments_for(platform, flags, patch):
    Path("site.json").write_text(json.dumps(patch))
    return [platform, *TRN1, *(SAGEMAKER if platform == "sagemaker" else []), "--patch=site.json", *flags]


def tags(*pairs):
    return {"Tags": [{"Key": key, "Value": value} for key, value in pairs]}


@pytest.mark.parametrize(
    ("platform", "flags", "patch", "cause"),
    [
        ("sagemaker", ["--role=arn:aws:iam::111122223333:user/me"], {}, r"RoleArn \(--role\) is .*:role/training"),
        ("sagemaker", ["--s3=s3://My_Bucket/x"], {}, "--s3 is"),
        ("sagemaker", ["--image=Llama Trainer"], {}, "--image is"),
        ("sagemaker", ["--secret=my secret"], {}, "--secret is"),
        ("sagemaker", [f"--secret={TOKEN}"], {}, "looks like a token"),
        ("sagemaker", ["--max-hours=-1"], {}, "--max-hours is -1"),
        ("sagemaker", ["--max-hours=nan"], {}, "--max-hours is nan"),
        ("sagemaker", [], {"TrainingJobName": "my_job"}, "TrainingJobName is 'my_job'"),
        ("sagemaker", [], tags(("team", "a,b")), r"Tags\[0\].Value is 'a,b'.*signs @ _"),
        ("sagemaker", [], tags(("k" * 129, "")), "129 characters, and SageMaker takes 128"),
        ("sagemaker", [], tags(*((str(n), "") for n in range(51))), "Tags has 51 items"),
        ("sagemaker", [], tags(("aws:team", "a")), "reserves the prefix"),
        ("sagemaker", [], tags(("a", "1"), ("a", "2")), "the tag a twice"),
        ("sagemaker", [], {"Tags": {"team": "a"}}, "Invalid type for parameter Tags"),
        ("sagemaker", [], {"ResourceConfig": {"VolumeSizeInGB": "1 TB"}}, "Invalid type .*VolumeSizeInGB"),
        ("sagemaker", [], {"ResourceConfig": {"VolumeSizeInGB": True}}, "must be a whole number"),
        ("sagemaker", [], {"ResourceConfig": {"InstanceType": "trn1.32xlarge"}}, "InstanceType cannot be"),
        ("sagemaker", [], {"ResourceConfig": {"TrainingPlanArn": "p" * 60}}, "TrainingPlanArn is"),
        ("sagemaker", [], {"RetryStrategy": {"MaximumRetryAttempts": 31}}, "SageMaker takes 30"),
        ("sagemaker", [], {"VpcConfig": {"Subnets": ["subnet-1"]}}, "Missing required .*SecurityGroupIds"),
        ("sagemaker", [], {"StoppingCondition": {"MaxRuntimeInSeconds": 29 * 86400}}, "28 days"),
        ("sagemaker", [], {"StoppingCondition": {"MaxWaitTimeInSeconds": 10**6}}, "only for spot"),
        ("sagemaker", [], {"StoppingCondition": None}, "has removed StoppingCondition"),
        ("docker", ["--image=Trainer:1"], {}, "--image is"),
        ("docker", ["--name=a"], {}, "two or more"),
        ("docker", ["--grace-s=inf"], {}, "--grace-s is inf"),
        ("docker", [], {"docker": ["--cpus 8"]}, "'--cpus 8' where an option should be"),
        ("docker", [], {"docker": ["--cpus", "8", "9"]}, "'9' where an option should be"),
        ("docker", [], {"docker": ["--memory=lots"]}, "a size"),
        ("docker", [], {"docker": ["--label", "=a"]}, "NAME=VALUE"),
        ("docker", [], {"docker": ["--restart=always"]}, "--detach"),
        ("slurm", [], {"sbatch": {"time": "2h"}}, "sbatch's time is '2h'"),
        ("slurm", [], {"sbatch": {"mem": "1.5T"}}, "a size"),
        ("slurm", [], {"sbatch": {"tasks-per-node": 32}}, "must be 1"),
        ("slurm", [], {"sbatch": {"nodes": 3}}, "parallel.nodes is 2"),
        ("slurm", [], {"sbatch": {"ntasks-per-node": 32}}, "must be 1"),
        ("slurm", [], {"srun": ["--cpus-per-task=all"]}, "a whole number"),
        ("slurm", ["--grace-s=70000"], {}, "at most 65,535"),
        ("slurm", ["--max-hours=0.1"], {}, "requeued for ever"),
    ],
)
def test_it_is_refused_with_its_cause(render, platform, flags, patch, cause):
    assert not render(*arguments_for(platform, flags, patch), status=2)
    assert re.search(f"error: .*{cause}", render.warnings) and TOKEN not in render.warnings


@pytest.mark.parametrize(
    ("platform", "flags", "patch"),
    [
        ("sagemaker", ["--role=arn:aws-cn:iam::111122223333:role/service-role/a+b"], tags(("équipe", "東京 1/2"))),
        ("sagemaker", ["--secret=arn:aws:secretsmanager:us-west-2:111122223333:secret:a/b-AbCdEf"], {}),
        ("docker", [f"--image=localhost:5000/a/b__c:V1.0@sha256:{'0' * 64}"], {}),
        ("docker", [], {"docker": ["--init", "-v", "/a:/b", "--pids-limit", "-1", "-m4g", "--shm-size=1.5GB"]}),
        ("slurm", ["--image=docker://nvcr.io#a/b:1"], {"sbatch": {"mem": 0, "segment": 2, "time": "UNLIMITED"}}),
    ],
)
def test_what_is_unusual_but_valid_is_rendered(render, platform, flags, patch):
    assert render(*arguments_for(platform, flags, patch))


@pytest.mark.parametrize(
    ("platform", "flags", "patch", "name"),
    [
        ("docker", ["--env=WANDB_API_KEY=abc"], {}, "WANDB_API_KEY"),
        ("docker", ["--env=HTTPS_PROXY=http://me:abc@proxy:3128"], {}, "HTTPS_PROXY"),
        ("docker", [], {"docker": ["--env=HF_TOKEN=abc"]}, "HF_TOKEN"),
        ("docker", [], {"docker": ["-e", "HF_TOKEN=abc"]}, "HF_TOKEN"),
        ("docker", ["--env=FI_LOG_LEVEL=warn"], {"docker": ["--env=HF_TOKEN"]}, None),
        ("slurm", [f"--env=HUB={TOKEN}"], {}, "HUB"),
        ("slurm", [], {"sbatch": {"export": "ALL,WANDB_API_KEY=abc"}}, "WANDB_API_KEY"),
        ("sagemaker", [], {"Environment": {"MLFLOW_TRACKING_PASSWORD": "abc"}}, "MLFLOW_TRACKING_PASSWORD"),
        ("sagemaker", ["--secret=keys"], {}, None),
    ],
)
def test_a_secret_that_goes_into_the_file_is_pointed_out(render, platform, flags, patch, name):
    render(*arguments_for(platform, flags, patch))
    assert re.findall(r"The value of (\w+) is written", render.warnings) == ([name] if name else [])


@pytest.mark.parametrize(
    ("setting", "key"),
    [("log.wandb_project=llama", "WANDB_API_KEY"), ("log.mlflow_uri=https://mlflow.example", "MLFLOW_TRACKING_TOKEN")],
)
def test_a_sagemaker_job_with_a_tracker_needs_a_secret(render, setting, key):
    render("sagemaker", *TRN1, *SAGEMAKER, setting)
    assert f"no {key}" in render.warnings
    render("sagemaker", *TRN1, *SAGEMAKER, setting, "--secret=keys")
    assert key not in render.warnings


@pytest.mark.parametrize(("platform", "program"), [("docker", "docker"), ("slurm", "srun")])
@pytest.mark.parametrize("key", ["", "abc"])
def test_a_script_takes_the_key_from_its_shell_and_warns_if_there_is_none(render, platform, program, key):
    fake_program(program, "import os; print(os.environ['WANDB_API_KEY'])")
    script = render(platform, "--config=tiny", "--image=image", "run.dir=run", "log.wandb_project=llama")
    result = run_script(script, WANDB_API_KEY=key, WANDB_MODE="online")
    assert result.stdout == f"{key}\n"
    assert ("needs WANDB_API_KEY" in result.stderr) == (not key)
