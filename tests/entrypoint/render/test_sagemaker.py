import json
import re
from pathlib import Path

import pytest
import yaml

from entrypoint import platforms
from entrypoint.cli import main
from entrypoint.host import devices
from entrypoint.resolve import resolve_config
from tests.support.command import ROOT
from tests.support.launch_files import AWKWARD, SAGEMAKER, TEXT, TRN1
from tests.support.sagemaker import write_tree
from trainer.job.hardware import INSTANCE_TYPES
from trainer.tracking.lines import step_line

VPC = ROOT / "deploy/sites/sagemaker-vpc.yaml"
MLFLOW, PLAN = (f"arn:aws:sagemaker:us-west-2:111122223333:{name}/llama" for name in ("mlflow-app", "training-plan"))


def test_the_sagemaker_request_is_valid_and_its_job_reads_the_same_config(render):
    import botocore.session
    import botocore.validate

    settings = ["data.path=s3://bucket/tokens", f"data.tokenizer={AWKWARD}", "model.overrides.num_hidden_layers=2"]
    request = json.loads(render("sagemaker", *TRN1, *SAGEMAKER, "--spot", "--name=second-job", *settings))
    operation = botocore.session.get_session().get_service_model("sagemaker").operation_model("CreateTrainingJob")
    botocore.validate.validate_parameters(request, operation.input_shape)

    tree = write_tree("ml", request["HyperParameters"], channels={"train": []})
    config = resolve_config(None, [], platforms.detect(tree))
    assert (config.data.tokenizer, config.parallel.tp, config.model.overrides) == (TEXT, 32, {"num_hidden_layers": "2"})
    assert config.checkpoint.dir == "s3://bucket/out/llama3.1-8b-trn1/checkpoints"

    record = {"loss": 2.5, "val_loss": 3.25, "grad_norm": 0.5, "lr": 3e-4, "tokens_per_s": 1234, "mfu": 0.25}
    line = step_line({"step": 7, **record})
    patterns = request["AlgorithmSpecification"]["MetricDefinitions"]
    matches = {item["Name"]: re.search(item["Regex"], line) for item in patterns}
    assert {name: float(match[1]) for name, match in matches.items() if match} == record


def test_sagemaker_gets_only_instance_types_that_it_has(capsys):
    pytest.importorskip("moto")  # Beside it, botocore is current.
    import botocore.session

    offered = botocore.session.get_session().get_service_model("sagemaker").shape_for("TrainingInstanceType").enum
    for name in INSTANCE_TYPES:
        status = main(
            [
                "render",
                "sagemaker",
                "--config=tiny",
                *SAGEMAKER,
                f"parallel.instance_type={name}",
                "train.global_batch_size=256",
            ]
        )
        assert status == (0 if f"ml.{name}" in offered else 2), capsys.readouterr().err


def valid_request(render, *arguments):
    import botocore.session
    import botocore.validate

    request = json.loads(render("sagemaker", *TRN1, *SAGEMAKER, *arguments))
    operation = botocore.session.get_session().get_service_model("sagemaker").operation_model("CreateTrainingJob")
    botocore.validate.validate_parameters(request, operation.input_shape)
    return request


def test_the_flags_reach_the_request_and_the_token_does_not(render, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hunter2")
    flags = ["--fast-file", "--uncompressed", "--spot", "--secret=hugging-face", f"--env=A={TEXT}"]
    request = valid_request(
        render, *flags, "data.path=s3://b/t", "data.tokenizer=meta-llama/x", f"log.mlflow_uri={MLFLOW}"
    )
    assert request["Environment"] == {"TRAINER_SECRET": "hugging-face", "A": TEXT} and "hunter2" not in str(request)
    assert request["AlgorithmSpecification"]["TrainingInputMode"] == "FastFile" and "HF_TOKEN" not in render.warnings
    assert request["OutputDataConfig"]["CompressionType"] == "NONE"
    assert request["RetryStrategy"] == {"MaximumRetryAttempts": 10}
    assert request["HyperParameters"]["log.mlflow_uri"] == MLFLOW


def test_the_example_site_reads_and_saves_on_fsx(render):
    paths = ["data.path=/opt/ml/input/data/fsx/tokens", "checkpoint.dir=/opt/ml/input/data/fsx/run"]
    request = valid_request(render, f"--patch={VPC}", *paths, "data.val_path=s3://b/v", "--fast-file")
    assert [(each["ChannelName"], each.get("InputMode")) for each in request["InputDataConfig"]] == [
        ("validation", None),
        ("fsx", "File"),
    ]
    assert request["Tags"] == [{"Key": "cost-center", "Value": "0420"}] and len(request["OutputDataConfig"]) == 2
    tree = write_tree("ml", request["HyperParameters"], channels={"fsx": []})
    config = resolve_config(None, [], platforms.detect(tree))
    assert [f"data.path={config.data.path[0]}", f"checkpoint.dir={config.checkpoint.dir}"] == paths


def test_a_plan_and_a_file_system_in_place_of_s3(render):
    site = yaml.safe_load(VPC.read_text())
    site["InputDataConfig"][0]["ChannelName"] = "train"
    site |= {"ResourceConfig": {"TrainingPlanArn": PLAN, "VolumeSizeInGB": 50}, "RetryStrategy": None}
    Path("site.yaml").write_text(yaml.safe_dump(site))
    request = valid_request(render, "--patch=site.yaml", "data.path=s3://b/t")
    assert [list(each["DataSource"]) for each in request["InputDataConfig"]] == [["FileSystemDataSource"]]
    assert request["ResourceConfig"]["InstanceCount"] == 2 and "RetryStrategy" not in request


@pytest.mark.parametrize(
    ("change", "arguments", "status", "message"),
    [
        (("VpcConfig:", "Other:"), [], 2, "needs a VpcConfig"),
        (("Mode: rw", "Mode: ro"), ["checkpoint.dir=/opt/ml/input/data/fsx/run"], 2, "FileSystemAccessMode rw"),
        (("# ResourceConfig:\n#", "ResourceConfig:\n"), ["--spot"], 2, "cannot go with --spot"),
        (("Tags:", "Tagz:"), [], 2, "no key Tagz. Did you mean Tags"),
        (("Tags:", "AddedNextYear:"), [], 0, "knows no key AddedNextYear"),
        (("", ""), [f"--env=A={'a' * 513}"], 2, "SageMaker takes 512"),
    ],
)
def test_a_request_that_sagemaker_would_refuse_is_pointed_out(render, change, arguments, status, message):
    Path("site.yaml").write_text(VPC.read_text().replace(*change))
    render("sagemaker", *TRN1, *SAGEMAKER, "--patch=site.yaml", *arguments, status=status)
    assert re.search(message, render.warnings)


def test_the_example_lifecycle_rules_are_valid(s3):
    rules = json.loads((ROOT / "deploy/aws/s3-lifecycle.json").read_text())
    s3.client.put_bucket_lifecycle_configuration(Bucket=s3.bucket, LifecycleConfiguration=rules)
    assert len(s3.client.get_bucket_lifecycle_configuration(Bucket=s3.bucket)["Rules"]) == 2


@pytest.mark.parametrize(
    ("argument", "folder", "fix"),
    [
        ("--name=other", "s3://bucket/out/llama3.1-8b-trn1/checkpoints", "run.dir=NAME"),
        ("run.dir=second", "s3://bucket/out/second/checkpoints", "run.dir=NAME"),
        ("checkpoint.dir=s3://bucket/mine", "s3://bucket/mine", "another checkpoint.dir"),
    ],
)
def test_it_says_where_the_checkpoints_go_and_how_to_begin_a_new_run(render, argument, folder, fix):
    assert valid_request(render, argument)["HyperParameters"]["checkpoint.dir"] == folder
    assert re.search(f"checkpoints go to {folder}. .*continues that run.* A new run needs {fix}", render.warnings)


def test_no_type_is_asked_for_more_than_its_local_disk(render):
    ec2_types = pytest.importorskip("moto.ec2.models.instance_types").INSTANCE_TYPES
    import botocore.session

    offered = botocore.session.get_session().get_service_model("sagemaker").shape_for("TrainingInstanceType").enum
    disks = {name: ec2_types.get(name.removeprefix("ml."), {}).get("InstanceStorageInfo") for name in offered}
    small = {name: disk["TotalSizeInGB"] for name, disk in disks.items() if disk and disk["TotalSizeInGB"] < 400}
    assert small["ml.g6e.xlarge"] == 250
    for name, size in (small | {"ml.p5.4xlarge": 400, "ml.p3.2xlarge": 400}).items():
        settings = [f"parallel.instance_type={name}", "parallel.device=cuda", "parallel.procs_per_node=1"]
        request = json.loads(render("sagemaker", "--config=tiny", *SAGEMAKER, *settings))
        assert request["ResourceConfig"]["VolumeSizeInGB"] == size


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["data.val_path=s3://b/v"], 0, None),
        (["precompile.cache=s3://b/c"], 2, "cannot reach AWS, which precompile.cache needs"),
        (["data.tokenizer=owner/name"], 2, "cannot fetch owner/name from the hub"),
        (["data.tokenizer=owner/name", "--env=HF_HUB_OFFLINE=1"], 0, None),
        (["log.wandb_project=p"], 0, "Weights & Biases will get no metrics"),
        (["log.wandb_project=p", "--env=WANDB_MODE=offline"], 0, None),
        ([f"log.mlflow_uri={MLFLOW}"], 0, "MLflow will get no metrics"),
    ],
)
def test_an_isolated_job_is_checked_against_all_that_it_would_call(render, arguments, status, message):
    Path("site.yaml").write_text(f"{VPC.read_text()}\nEnableNetworkIsolation: true")
    on_fsx = [f"{key}=/opt/ml/input/data/fsx/{key}" for key in ("checkpoint.dir", "precompile.cache")]
    render("sagemaker", *TRN1, *SAGEMAKER, "--patch=site.yaml", *on_fsx, *arguments, status=status)
    assert re.search(f"Isolation.*{message}", render.warnings) if message else "Isolation" not in render.warnings


SYNCED = {"CheckpointConfig": {"S3Uri": "s3://bucket/synced"}}
FOUR_NODES = {"ResourceConfig": {"InstanceCount": 4}}


@pytest.mark.parametrize(
    ("hyperparameters", "more", "status", "message"),
    [
        ({"checkpoint.dir": "/opt/ml/checkpoints"}, {}, 2, "ends with the job"),
        ({"checkpoint.dir": None}, {}, 2, "ends with the job"),
        (None, {}, 2, "ends with the job"),
        ({"checkpoint.dir": "/tmp/a"}, SYNCED, 2, "ends with the job"),
        ({"checkpoint.dir": "/opt/ml/checkpoints"}, SYNCED | FOUR_NODES, 2, "the nodes do not share"),
        ({"checkpoint.dir": None}, SYNCED, 0, "(?s)no last upload.*checkpoints go to s3://bucket/synced"),
        ({"checkpoint.dir": "s3://bucket/other"}, FOUR_NODES, 0, "checkpoints go to s3://bucket/other"),
        ({"data.path": "s3://bucket/a.jsonl"}, {}, 2, "data.path is the file"),
        ({"data.path": '["/opt/ml/input/data/absent"]'}, {}, 0, "absent, which is in no channel"),
        ({"log.wandb_project": "p", "sagemaker_program": "a"}, {}, 0, "no WANDB_API_KEY"),
        ({"optim.lrr": "1"}, {}, 2, "Unknown key optim.lrr"),
    ],
)
def test_a_patchs_hyperparameters_are_checked_too(render, hyperparameters, more, status, message):
    Path("site.json").write_text(json.dumps({"HyperParameters": hyperparameters, **more}))
    render("sagemaker", "--config=llama3.1-8b-trn1", *SAGEMAKER, "--patch=site.json", status=status)
    assert re.search(message, render.warnings)


@pytest.mark.parametrize("key", ["run.dir", "data.cache", "log.tensorboard_dir", "precompile.cache"])
def test_a_folder_that_the_job_does_not_get_is_pointed_out(render, key):
    valid_request(render, "run.dir=name")
    assert f"{key} is" not in render.warnings
    folder = "/mnt/x" if key == "precompile.cache" else "/opt/ml/input/data/fsx/runs/x"
    request = valid_request(render, f"--patch={VPC}", f"{key}={folder}")
    assert f"warning: {key} is {folder}, but" in render.warnings and folder not in request["HyperParameters"].values()


def test_tensorboard_can_be_turned_off(render):
    tree = write_tree("ml", valid_request(render, "log.tensorboard_dir=null")["HyperParameters"])
    assert resolve_config(None, [], platforms.detect(tree)).log.tensorboard_dir is None


def test_a_job_can_run_on_an_instance_with_no_accelerator(render):
    arguments = ["sagemaker", "--config=tiny", *SAGEMAKER, "parallel.instance_type=ml.m5.xlarge"]
    request = json.loads(render(*arguments, "parallel.device=cpu"))
    assert request["ResourceConfig"] == {"InstanceType": "ml.m5.xlarge", "InstanceCount": 1, "VolumeSizeInGB": 400}
    config = resolve_config(None, [], platforms.detect(write_tree("ml", request["HyperParameters"])))
    assert devices.detect(config.parallel, {}).kind == "cpu"
    render(*arguments, "parallel.device=auto", status=2)
    assert "set parallel.device=cpu" in render.warnings
    render(*arguments, "parallel.device=cpu", "parallel.instance_type=ml.m5.huge", status=2)
    assert "InstanceType cannot be" in render.warnings
