"""A CreateTrainingJob request, for `aws sagemaker create-training-job --cli-input-json`."""

import itertools
import json
import math
from pathlib import Path
from typing import Any

from entrypoint import secret
from entrypoint.render.request import Request, as_text
from entrypoint.render.site import merge
from trainer.config.schema import PATHS
from trainer.errors import InputError
from trainer.util import console

METRICS = ("loss", "val_loss", "grad_norm", "lr", "tokens_per_s", "mfu")
_DEFAULT_HOURS = 5 * 24  # An account's default quota.
_MAX_HOURS, _MAX_WAIT_HOURS = 28 * 24, 30 * 24
# One source each becomes a channel. The trainer fetches a list of sources from S3 itself.
_CHANNELS = {"data.path": "train", "data.val_path": "validation", "model.init_from": "model"}
_INPUTS = "/opt/ml/input/data"
_MAX_RETRIES = 30
_NOT_ON_SAGEMAKER = ("trn2.3xlarge", "trn2u.48xlarge", "trn3.48xlarge")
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
    variables = ({secret.VARIABLE: request.options.secret} if request.options.secret else {}) | request.site.variables
    seconds = math.ceil(3600 * min(options.max_hours or _DEFAULT_HOURS, _MAX_HOURS))
    job: dict[str, Any] = {
        "TrainingJobName": request.name,
        "RoleArn": options.role,
        "AlgorithmSpecification": {
            "TrainingImage": options.image,
            "TrainingInputMode": "FastFile" if request.options.fast_file else "File",
            "MetricDefinitions": [{"Name": name, "Regex": f"step=.* {name}=([0-9][0-9.e+-]*)"} for name in METRICS],
        },
        "HyperParameters": hyperparameters,
        **({"Environment": variables} if variables else {}),
        **({"InputDataConfig": channels} if channels else {}),
        "OutputDataConfig": {"S3OutputPath": f"{options.s3.rstrip('/')}/output"},
        "ResourceConfig": {
            "InstanceType": f"ml.{parallel.instance_type.removeprefix('ml.')}",
            "InstanceCount": request.nodes,
            "VolumeSizeInGB": 400,
        },
        "StoppingCondition": {"MaxRuntimeInSeconds": seconds},
    }
    if request.options.uncompressed:
        job["OutputDataConfig"]["CompressionType"] = "NONE"
    if retries := request.config.run.max_restarts:  # After SageMaker's own failures, such as a faulty node.
        job["RetryStrategy"] = {"MaximumRetryAttempts": min(retries, _MAX_RETRIES)}
    if options.spot:
        job["EnableManagedSpotTraining"] = True
        job["StoppingCondition"]["MaxWaitTimeInSeconds"] = min(2 * seconds, 3600 * _MAX_WAIT_HOURS)
        # Without this a spot job may wait only an hour. The checkpoints themselves go straight to S3.
        job["CheckpointConfig"] = {"S3Uri": f"{options.s3.rstrip('/')}/{request.name}/spot"}
    job = merge(job, request.site.patch)
    try:
        _settle_channels(job, settings)
        _check(job, request)
    except (TypeError, AttributeError, KeyError) as error:
        raise InputError(
            f"The patch is no part of a CreateTrainingJob request: {_faults(job) or repr(error)}"
        ) from error
    return json.dumps(job, indent=2, ensure_ascii=False)


def _settle_channels(job: dict[str, Any], settings: dict[str, Any]) -> None:
    """Lets a file system take the place of a channel's S3 folder, and checks that each local path is in a channel."""
    writable = {}
    for channel in job.get("InputDataConfig", []):
        if mount := channel["DataSource"].get("FileSystemDataSource"):
            if "VpcConfig" not in job:
                raise InputError(
                    f"The channel {channel['ChannelName']} is a file system, so the patch needs a VpcConfig."
                )
            channel["DataSource"].pop("S3DataSource", None)
            channel["InputMode"] = "File"  # SageMaker has no other for a mount.
        writable[Path(_INPUTS, channel["ChannelName"])] = bool(mount) and mount.get("FileSystemAccessMode") == "rw"
    for (key, use), values in itertools.product(PATHS.items(), [settings, *settings.get("stages", [])]):
        for path in value if isinstance(value := values.get(key, ""), list) else [value]:
            inside = [may_write for folder, may_write in writable.items() if Path(str(path)).is_relative_to(folder)]
            if str(path).startswith("/") and not (any(inside) if use.written else inside):
                kind = "a file system with FileSystemAccessMode rw" if use.written else "a channel"
                raise InputError(
                    f"{key} is {path}, which a SageMaker job cannot reach. Put it in S3, or under {_INPUTS}/NAME, "
                    f"with {kind} of that name in the patch."
                )


def _check(job: dict[str, Any], request: Request) -> None:
    variables = job.get("Environment", {})
    for values, limit in ((job["HyperParameters"], 2500), (variables, 512)):
        for key, value in values.items():
            if len(value) > limit:
                raise InputError(
                    f"{key} has {len(value)} characters, and SageMaker takes {limit:,}. Use a config channel."
                )
    if job.get("EnableManagedSpotTraining"):
        for key in job["ResourceConfig"].keys() & {"TrainingPlanArn", "KeepAlivePeriodInSeconds"}:
            raise InputError(f"{key} holds capacity, so it cannot go with --spot.")
        limits = job["StoppingCondition"]
        limits["MaxWaitTimeInSeconds"] = max(limits.get("MaxWaitTimeInSeconds", 0), limits["MaxRuntimeInSeconds"])
    calling_out = [key for key, value in job["HyperParameters"].items() if "s3://" in value]
    if job.get("EnableNetworkIsolation") and (
        names := calling_out + [secret.VARIABLE] * (secret.VARIABLE in variables)
    ):
        raise InputError(f"With EnableNetworkIsolation the job cannot reach AWS, which {names[0]} needs. Use FSx.")
    if not variables.keys() & {secret.VARIABLE, "HF_TOKEN"}:
        request.warn_of_token("Name a secret in Secrets Manager with --secret, or put the files in S3.")
    if request.site.patch and (faults := _faults(job)):  # Only a warning, since the AWS CLI may know newer keys.
        console.warn(f"This botocore would refuse the request: {faults}")


def _faults(job: dict[str, Any]) -> str:
    import botocore.session
    from botocore.validate import ParamValidator

    shape = botocore.session.get_session().get_service_model("sagemaker").operation_model("CreateTrainingJob")
    return ParamValidator().validate(job, shape.input_shape).generate_report()


def _settings(request: Request) -> dict[str, Any]:
    """Returns the job's settings, with its checkpoints on S3 unless they are on a channel's file system.

    SageMaker's own synced folder is not shared between nodes, and gets no last upload.
    """
    # Named after the run, not the job: a job's name cannot be used again, and the next job must find the run.
    base = f"{request.options.s3.rstrip('/')}/{Path(request.config.run.dir).name}"
    settings = request.settings()
    for key in _DECIDED_BY_SAGEMAKER:
        settings.pop(key, None)
    if not settings.get("checkpoint.dir", "").startswith(("s3://", _INPUTS)):
        if "checkpoint.dir" in settings:
            console.warn(f"A SageMaker job cannot reach {settings['checkpoint.dir']}. It saves to {base}/checkpoints.")
        settings["checkpoint.dir"] = f"{base}/checkpoints"
    if not settings.get("precompile.cache", "").startswith(("s3://", _INPUTS)):
        settings.pop("precompile.cache", None)
        if request.backend == "neuron":  # Only its compiler can keep a cache in S3.
            settings["precompile.cache"] = f"{request.options.s3.rstrip('/')}/compile-cache"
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
