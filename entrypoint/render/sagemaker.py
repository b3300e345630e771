"""A CreateTrainingJob request, for `aws sagemaker create-training-job --cli-input-json`."""

import json
import math
import re
from typing import Any

from entrypoint import secret
from entrypoint.platforms.sagemaker import MAX_RUNTIME
from entrypoint.render import arguments, sagemaker_storage, time_limit, trackers
from entrypoint.render.addresses import check_addresses
from entrypoint.render.api_model import check_request
from entrypoint.render.channels import take_channels
from entrypoint.render.request import Request, as_text
from entrypoint.render.sagemaker_metrics import metric_definitions
from entrypoint.render.secrets import TOKEN
from entrypoint.render.site import merge
from trainer.config.lengths import LENGTH_KEYS, with_one_length
from trainer.config.sources import from_mapping
from trainer.errors import InputError
from trainer.util import console

_DEFAULT_HOURS = 5 * 24  # An account's default quota.
_MAX_HOURS = 28 * 24
_MAX_WAIT_HOURS = 30 * 24
_MAX_RETRIES = 30
_NOT_ON_SAGEMAKER = ("trn2.3xlarge", "trn2u.48xlarge", "trn3.48xlarge")
_VOLUME_GB = 400
# A type with a local disk gets that whole disk and no volume, and a request for more is refused. These have less.
_SMALL_DISKS_GB = {
    "ml.g4dn.xlarge": 125,
    "ml.g4dn.2xlarge": 225,
    "ml.g4dn.4xlarge": 225,
    "ml.g5.xlarge": 250,
    "ml.g6.xlarge": 250,
    "ml.g6e.xlarge": 250,
    "ml.r5d.large": 75,
    "ml.r5d.xlarge": 150,
    "ml.r5d.2xlarge": 300,
}
_BUCKET = arguments.Form(r"(?s)s3://[a-z0-9]([a-z0-9.-]{0,61}[a-z0-9])?(/.*)?", "an address in a valid bucket")
_SECRET_NAME = arguments.Form(r"[\w/+=.@-]{1,512}|arn:[\w-]+:secretsmanager:\S+", "a secret's name or ARN")
_ECR_IMAGE = re.compile(r"\d{12}\.dkr[.-]ecr[.-]")


def render(request: Request) -> str:
    options = request.options
    parallel = request.config.parallel
    if not (options.role and options.s3 and options.s3.startswith("s3://") and parallel.instance_type):
        raise InputError("A SageMaker job needs --role ROLE_ARN, --s3 s3://BUCKET/PREFIX and parallel.instance_type.")
    if parallel.instance_type.removeprefix("ml.") in _NOT_ON_SAGEMAKER:
        raise InputError(
            f"parallel.instance_type is {parallel.instance_type}, on which SageMaker runs no training job."
        )
    _check_flags(request)
    settings = sagemaker_storage.job_settings(request)
    channels = take_channels(settings, request)
    hyperparameters = {key: as_text(value) for key, value in settings.items()}
    variables = request.site.variables | ({secret.VARIABLE: options.secret} if options.secret else {})
    seconds = math.ceil(3600 * min(options.max_hours or _DEFAULT_HOURS, _MAX_HOURS))
    instance_type = _instance_type(request)
    job: dict[str, Any] = {
        "TrainingJobName": request.name,
        "RoleArn": options.role,
        "AlgorithmSpecification": {
            "TrainingImage": options.image,
            "TrainingInputMode": "FastFile" if request.options.fast_file else "File",
            "MetricDefinitions": metric_definitions(request.config),
        },
        "HyperParameters": hyperparameters,
        **({"Environment": variables} if variables else {}),
        **({"InputDataConfig": channels} if channels else {}),
        "OutputDataConfig": {"S3OutputPath": f"{options.s3.rstrip('/')}/output"},
        "ResourceConfig": {
            "InstanceType": instance_type,
            "InstanceCount": request.nodes,
            "VolumeSizeInGB": _SMALL_DISKS_GB.get(instance_type, _VOLUME_GB),
        },
        "StoppingCondition": {"MaxRuntimeInSeconds": seconds},
    }
    if request.sweep_command:  # SageMaker's own command is `train`.
        job["AlgorithmSpecification"] |= {"ContainerEntrypoint": ["trainer"], "ContainerArguments": request.command}
    if request.options.uncompressed:
        job["OutputDataConfig"]["CompressionType"] = "NONE"
    retries = request.config.run.max_restarts
    if retries:  # After SageMaker's own failures, such as a faulty node.
        job["RetryStrategy"] = {"MaximumRetryAttempts": min(retries, _MAX_RETRIES)}
    if options.spot:
        job["EnableManagedSpotTraining"] = True
        # Without this a spot job may wait only an hour. The checkpoints themselves go straight to S3.
        job["CheckpointConfig"] = {"S3Uri": f"{options.s3.rstrip('/')}/{request.name}/spot"}
    job = merge(job, request.site.patch)
    check_request(job)
    as_patched = sagemaker_storage.with_patched_hyperparameters(request)
    check_addresses(as_patched)
    _check_length(job)
    try:
        sagemaker_storage.settle_channels(job, settings)
        sagemaker_storage.check_patched_paths(job, as_patched)
        sagemaker_storage.check_checkpoints_last(job)
        _check(job, request)
        _check_isolation(job, as_patched)
        _settle_time_limit(job, request)
    except KeyError as error:
        raise InputError(f"The patch has removed {error.args[0]}, which the job needs.") from error
    _warn_of_missing_keys(job, as_patched)
    as_patched.warn_of_loopback(job.get("Environment", {}), "Give an address that the job can reach.")
    sagemaker_storage.say_where_it_saves(job, request)
    return json.dumps(job, indent=2, ensure_ascii=False)


def _instance_type(request: Request) -> str:
    """Returns the type that the job gets, by SageMaker's name for it."""
    resources = request.site.patch.get("ResourceConfig")
    patched = resources.get("InstanceType") if isinstance(resources, dict) else None
    return str(patched or f"ml.{str(request.config.parallel.instance_type).removeprefix('ml.')}")


def _check_flags(request: Request) -> None:
    options = request.options
    arguments.check_image(options.image)
    arguments.require_form("--s3", options.s3, _BUCKET)
    if options.secret and TOKEN.search(options.secret):
        raise InputError("--secret looks like a token. Store the token in Secrets Manager, and give the secret's name.")
    if options.secret:
        arguments.require_form("--secret", options.secret, _SECRET_NAME)
    if options.max_hours and options.max_hours > _MAX_HOURS:
        console.warn(f"--max-hours is {options.max_hours:g}, but the job gets SageMaker's longest limit, {_MAX_HOURS}.")


def _check(job: dict[str, Any], request: Request) -> None:
    """Checks the rules that botocore's model of the API does not have."""
    resources = job["ResourceConfig"]
    if job.get("EnableManagedSpotTraining"):
        for key in resources.keys() & {"TrainingPlanArn", "KeepAlivePeriodInSeconds"}:
            raise InputError(f"{key} holds capacity, so it cannot go with --spot.")
    for key in ("InstanceCount", "VolumeSizeInGB"):
        if resources.get(key) == 0 and "InstanceGroups" not in resources:
            raise InputError(f"ResourceConfig.{key} is 0, but must be 1 or more.")
    count = resources.get("InstanceCount", request.nodes)
    if count != request.nodes:
        console.warn(f"The patch's InstanceCount is {count}, but the job was checked for {request.nodes} nodes.")

    tag_keys = [tag["Key"] for tag in job.get("Tags", [])]
    channel_names = [channel["ChannelName"] for channel in job.get("InputDataConfig", [])]
    for kind, names in (("tag", tag_keys), ("channel", channel_names)):
        for name in names:
            if names.count(name) > 1:
                raise InputError(f"The patch has the {kind} {name} twice.")
    for key in tag_keys:
        if key.lower().startswith("aws:"):
            raise InputError(f"The patch has the tag {key}, but AWS reserves the prefix aws: for its own tags.")

    algorithm = job["AlgorithmSpecification"]
    for channel in job.get("InputDataConfig", []):
        if channel.get("InputMode", algorithm["TrainingInputMode"]) == "Pipe":
            raise InputError(f"The channel {channel['ChannelName']} is in Pipe mode. Use File or FastFile.")
    if not _ECR_IMAGE.match(algorithm["TrainingImage"]) and "TrainingImageConfig" not in algorithm:
        console.warn(
            f"{algorithm['TrainingImage']} is not in a private ECR repository, so SageMaker cannot pull it. "
            "Use scripts/image push, or describe your registry with TrainingImageConfig in the patch."
        )


def _check_length(job: dict[str, Any]) -> None:
    """The job reads the patch's hyperparameters and ours as one source, in which two lengths clash."""
    lengths = {key: value for key, value in job.get("HyperParameters", {}).items() if key in LENGTH_KEYS}
    with_one_length(from_mapping(lengths, "the patched HyperParameters"))


def _check_isolation(job: dict[str, Any], request: Request) -> None:
    """An isolated job reaches no server at all. Only SageMaker itself still fills its channels."""
    if not job.get("EnableNetworkIsolation"):
        return
    variables = job.get("Environment", {})
    calling_aws = [key for key, value in job.get("HyperParameters", {}).items() if "s3://" in value]
    if secret.VARIABLE in variables:
        calling_aws.append(secret.VARIABLE)
    if calling_aws:
        raise InputError(
            f"With EnableNetworkIsolation the job cannot reach AWS, which {calling_aws[0]} needs. Use FSx."
        )
    if request.uses_hub and "HF_HUB_OFFLINE" not in variables:
        raise InputError(
            f"With EnableNetworkIsolation the job cannot fetch {request.hub_ids()[0]} from the hub. Put its files in "
            "a channel. If the image has them in its cache, add --env HF_HUB_OFFLINE=1."
        )
    for tracker in trackers.online_trackers(request.config.log, variables):
        console.warn(f"With EnableNetworkIsolation, {tracker.name} will get no metrics. The run's folder has them.")


def _settle_time_limit(job: dict[str, Any], request: Request) -> None:
    """Checks the limits as the patch has left them, passes them on to the job, and compares them with the plan."""
    limits = job["StoppingCondition"]
    runtime_s = limits["MaxRuntimeInSeconds"]
    for key, hours in (("MaxRuntimeInSeconds", _MAX_HOURS), ("MaxWaitTimeInSeconds", _MAX_WAIT_HOURS)):
        if limits.get(key, 0) > 3600 * hours:
            raise InputError(f"{key} is {limits[key]:,}, and SageMaker takes {3600 * hours:,}: {hours // 24} days.")

    advice = "To continue the run, render it again with another --name."
    if runtime_s < 3600 * _MAX_HOURS:
        advice += f" --max-hours goes up to {_MAX_HOURS}, and above {_DEFAULT_HOURS} it needs a higher quota."
    if job.get("EnableManagedSpotTraining"):
        patched_limits = request.site.patch.get("StoppingCondition", {})
        wait_s = patched_limits.get("MaxWaitTimeInSeconds") or min(2 * runtime_s, 3600 * _MAX_WAIT_HOURS)
        limits["MaxWaitTimeInSeconds"] = max(wait_s, runtime_s)
        spare_hours = (limits["MaxWaitTimeInSeconds"] - runtime_s) / 3600
        advice += f" A spot job that waits for capacity for over {spare_hours:,.1f} hours in all trains for less."
    elif "MaxWaitTimeInSeconds" in limits:
        raise InputError("MaxWaitTimeInSeconds is only for spot capacity. Add --spot, or take it out of the patch.")
    job.setdefault("HyperParameters", {}).setdefault(MAX_RUNTIME, str(runtime_s))
    time_limit.report_jobs(request, runtime_s, advice)


def _warn_of_missing_keys(job: dict[str, Any], request: Request) -> None:
    variables = job.get("Environment", {})
    if secret.VARIABLE in variables:
        return
    if "HF_TOKEN" not in variables:
        request.warn_of_token("Name a secret in Secrets Manager with --secret, or put the files in S3.")
    remedy = "Name a secret with --secret that holds a JSON object with that key."
    for tracker in trackers.lacking_keys(request.config.log, variables):
        console.warn(f"{tracker.describe_missing_key()} {remedy}")
