"""A CreateTrainingJob request, for `aws sagemaker create-training-job --cli-input-json`."""

import json
import math
from pathlib import Path
from typing import Any

from entrypoint.render.request import Request, as_text
from trainer.errors import InputError

METRICS = ("loss", "val_loss", "grad_norm", "lr", "tokens_per_s", "mfu")
_DEFAULT_HOURS = 5 * 24  # An account's default quota.
_MAX_HOURS, _MAX_WAIT_HOURS = 28 * 24, 30 * 24
# One source each becomes a channel. The trainer fetches a list of sources from S3 itself.
_CHANNELS = {"data.path": "train", "data.val_path": "validation", "model.init_from": "model"}
_NOT_ON_SAGEMAKER = ("trn2.3xlarge",)
_DECIDED_BY_SAGEMAKER = ("run.dir", "data.cache", "log.tensorboard_dir", "checkpoint.grace_s", "parallel.nodes")


def render(request: Request) -> str:
    options, parallel = request.options, request.config.parallel
    if not (options.role and options.s3 and options.s3.startswith("s3://") and parallel.instance_type):
        raise InputError("A SageMaker job needs --role ROLE_ARN, --s3 s3://BUCKET/PREFIX and parallel.instance_type.")
    if parallel.instance_type.removeprefix("ml.") in _NOT_ON_SAGEMAKER:
        raise InputError(
            f"parallel.instance_type is {parallel.instance_type}, on which SageMaker runs no training job."
        )
    settings = _settings(request)
    channels = [_channel(name, uri) for key, name in _CHANNELS.items() if (uri := _take_single(settings, key))]
    hyperparameters = {key: as_text(value) for key, value in settings.items()}
    for key, value in hyperparameters.items():
        if len(value) > 2500:
            raise InputError(f"{key} has {len(value)} characters, and SageMaker takes 2,500. Use a config channel.")
    seconds = math.ceil(3600 * min(options.max_hours or _DEFAULT_HOURS, _MAX_HOURS))
    job: dict[str, Any] = {
        "TrainingJobName": request.name,
        "RoleArn": options.role,
        "AlgorithmSpecification": {
            "TrainingImage": options.image,
            "TrainingInputMode": "File",
            "MetricDefinitions": [{"Name": name, "Regex": f"step=.* {name}=([0-9][0-9.e+-]*)"} for name in METRICS],
        },
        "HyperParameters": hyperparameters,
        **({"InputDataConfig": channels} if channels else {}),
        "OutputDataConfig": {"S3OutputPath": f"{options.s3.rstrip('/')}/output"},
        "ResourceConfig": {
            "InstanceType": f"ml.{parallel.instance_type.removeprefix('ml.')}",
            "InstanceCount": request.nodes,
            "VolumeSizeInGB": 400,
        },
        "StoppingCondition": {"MaxRuntimeInSeconds": seconds},
    }
    if options.spot:
        job["EnableManagedSpotTraining"] = True
        job["StoppingCondition"]["MaxWaitTimeInSeconds"] = min(2 * seconds, 3600 * _MAX_WAIT_HOURS)
        # Without this a spot job may wait only an hour. The checkpoints themselves go straight to S3.
        job["CheckpointConfig"] = {"S3Uri": f"{options.s3.rstrip('/')}/{request.name}/spot"}
    return json.dumps(job, indent=2, ensure_ascii=False)


def _settings(request: Request) -> dict[str, Any]:
    """Returns the job's settings, with its checkpoints on S3.

    SageMaker's own synced folder is not shared between nodes, and gets no last upload.
    """
    # Named after the run, not the job: a job's name cannot be used again, and the next job must find the run.
    base = f"{request.options.s3.rstrip('/')}/{Path(request.config.run.dir).name}"
    settings = request.settings()
    for key in _DECIDED_BY_SAGEMAKER:
        settings.pop(key, None)
    if not settings.get("checkpoint.dir", "").startswith("s3://"):
        settings["checkpoint.dir"] = f"{base}/checkpoints"
    if not settings.get("precompile.cache", "").startswith("s3://"):
        settings.pop("precompile.cache", None)
        if request.device == "neuron":
            settings["precompile.cache"] = f"{request.options.s3.rstrip('/')}/compile-cache"
    for key, value in settings.items():
        if any(str(item).startswith("/") for item in (value if isinstance(value, list) else [value])):
            raise InputError(f"{key} is {as_text(value)}, which a SageMaker job cannot reach. Put it in S3.")
    return settings


def _take_single(settings: dict[str, Any], key: str) -> str | None:
    value = settings.get(key)
    uri = value[0] if isinstance(value, list) and len(value) == 1 else value
    if isinstance(uri, str) and uri.startswith("s3://"):
        del settings[key]
        return uri
    return None


def _channel(name: str, uri: str) -> dict[str, Any]:
    """Returns an input channel for an S3 folder. With no slash, `train` would also bring `train_val`."""
    source = {"S3DataType": "S3Prefix", "S3Uri": f"{uri}/", "S3DataDistributionType": "FullyReplicated"}
    return {"ChannelName": name, "DataSource": {"S3DataSource": source}}
