"""A SageMaker job's settings, and whether the job can reach and keep the folders that they name."""

import itertools
from dataclasses import replace
from pathlib import Path
from typing import Any

from entrypoint.render.request import Request
from trainer.config.load import load_config
from trainer.config.phases import values_of
from trainer.config.schema import PATHS
from trainer.config.sources import from_mapping
from trainer.errors import InputError
from trainer.util import console

_INPUTS = "/opt/ml/input/data"
_DECIDED_BY_SAGEMAKER = ("run.dir", "data.cache", "log.tensorboard_dir", "checkpoint.grace_s", "parallel.nodes")


def job_settings(request: Request) -> dict[str, Any]:
    """Returns the job's settings, with its checkpoints on S3 unless they are on a channel's file system.

    SageMaker's own synced folder is not shared between nodes, and gets no last upload.
    """
    default_dir = _default_checkpoint_dir(request)
    settings = request.settings()
    _warn_of_dropped_folders(request, settings)
    for key in _DECIDED_BY_SAGEMAKER:
        if settings.get(key) is not None:  # A null turns TensorBoard off.
            del settings[key]
    if not settings.get("checkpoint.dir", "").startswith(("s3://", _INPUTS)):
        if "checkpoint.dir" in settings:
            console.warn(f"A SageMaker job cannot reach {settings['checkpoint.dir']}. It saves to {default_dir}.")
        settings["checkpoint.dir"] = default_dir
    if not settings.get("precompile.cache", "").startswith(("s3://", _INPUTS)):
        settings.pop("precompile.cache", None)
        if request.backend == "neuron":  # Only its compiler can keep a cache in S3.
            settings["precompile.cache"] = f"{request.options.s3.rstrip('/')}/compile-cache"
    return settings


def with_patched_hyperparameters(request: Request) -> Request:
    """Returns the request with the config that the job will read, for the checks that follow the merge."""
    patched = _patched_hyperparameters(request)
    if not patched:
        return request
    kept = {key: value for key, value in (request.settings() | patched).items() if key not in patched or value}
    return replace(request, config=load_config(request.name, from_mapping(kept, "the patch's HyperParameters")))


def settle_channels(job: dict[str, Any], settings: dict[str, Any]) -> None:
    """Lets a file system take the place of a channel's S3 folder, and checks that each local path is in a channel."""
    for channel in job.get("InputDataConfig", []):
        if "FileSystemDataSource" not in channel["DataSource"]:
            continue
        if "VpcConfig" not in job:
            raise InputError(f"The channel {channel['ChannelName']} is a file system, so the patch needs a VpcConfig.")
        channel["DataSource"].pop("S3DataSource", None)
        channel["InputMode"] = "File"  # SageMaker has no other for a mount.

    for key, values in itertools.product(PATHS, [settings, *settings.get("stages", [])]):
        value = values.get(key, "")
        for path in map(str, value if isinstance(value, list) else [value]):
            if path.startswith("/") and not _is_in_a_channel(job, path, PATHS[key].written):
                kind = "a file system with FileSystemAccessMode rw" if PATHS[key].written else "a channel"
                raise InputError(
                    f"{key} is {path}, which a SageMaker job cannot reach. Put it in S3, or under {_INPUTS}/NAME, "
                    f"with {kind} of that name in the patch."
                )


def check_patched_paths(job: dict[str, Any], request: Request) -> None:
    """A patch may name an input that lies in the image, which `render` cannot see. So this only warns."""
    patched = _patched_hyperparameters(request)
    for key, use in PATHS.items():
        if use.written or not (key in patched or "stages" in patched):
            continue
        for path in values_of(request.config, key):
            if path.startswith("/") and not _is_in_a_channel(job, path, written=False):
                console.warn(f"{key} is {path}, which is in no channel. The job finds it only if the image has it.")


def check_checkpoints_last(job: dict[str, Any]) -> None:
    """Ours always do, but the patch may have changed or removed checkpoint.dir."""
    folder = _checkpoint_dir(job)
    if folder.startswith("s3://") or _is_in_a_channel(job, folder, written=True):
        return
    fix = "Take checkpoint.dir out of the patch, or put it in S3, or on a file system with FileSystemAccessMode rw."
    if job["ResourceConfig"].get("InstanceCount", 1) > 1:
        raise InputError(f"With the patch, the checkpoints go to {folder}, which the nodes do not share. {fix}")
    is_synced = "CheckpointConfig" in job and Path(folder).is_relative_to(_synced_dir(job))
    if not is_synced:
        raise InputError(f"With the patch, the checkpoints go to {folder}, which ends with the job. {fix}")
    console.warn(f"SageMaker makes no last upload of {folder}, so the checkpoint of a stop may be lost. {fix}")


def say_where_it_saves(job: dict[str, Any], request: Request) -> None:
    """Another --name alone looks like a new run, but its job would continue the old one, or hand back its model."""
    folder = _checkpoint_dir(job)
    key = "checkpoint.dir"
    if folder == _default_checkpoint_dir(request):
        key = "run.dir"
    elif "CheckpointConfig" in job and Path(folder).is_relative_to(_synced_dir(job)):
        key = "CheckpointConfig.S3Uri"
        folder = job["CheckpointConfig"]["S3Uri"]
    fix = "run.dir=NAME" if key == "run.dir" else f"another {key}"
    console.note(
        f"The checkpoints go to {folder}. A job with the same {key} continues that run, whatever its --name. "
        f"A new run needs {fix}."
    )


def _warn_of_dropped_folders(request: Request, settings: dict[str, Any]) -> None:
    run_dir = Path(request.config.run.dir)
    is_only_a_name = run_dir.parent in (Path.cwd(), Path.cwd() / "runs")
    if not is_only_a_name:
        console.warn(
            f"run.dir is {run_dir}, but on SageMaker only its name counts, and the run's folder is in "
            f"/opt/ml/output/data. To save on a file system, set checkpoint.dir={_INPUTS}/CHANNEL/FOLDER."
        )
    dropped = [key for key in ("data.cache", "log.tensorboard_dir") if settings.get(key)]
    if not settings.get("precompile.cache", _INPUTS).startswith(("s3://", _INPUTS)):
        dropped.append("precompile.cache")
    for key in dropped:
        console.warn(f"{key} is {settings[key]}, but a SageMaker job gets a folder of its own for that.")


def _patched_hyperparameters(request: Request) -> dict[str, str | None]:
    """Returns those that are keys of the config. The others are SageMaker's own, or name the config."""
    patched = request.site.patch.get("HyperParameters") or {}
    others = ("sagemaker_", "_tuning_")
    return {key: value for key, value in patched.items() if key != "config" and not key.startswith(others)}


def _is_in_a_channel(job: dict[str, Any], path: str, written: bool) -> bool:
    for channel in job.get("InputDataConfig", []):
        file_system = channel["DataSource"].get("FileSystemDataSource", {})
        may_write = file_system.get("FileSystemAccessMode") == "rw"
        if Path(path).is_relative_to(Path(_INPUTS, channel["ChannelName"])):
            return may_write or not written
    return False


def _default_checkpoint_dir(request: Request) -> str:
    """It is named after the run, because a job's name cannot be used again, and the next job must find the run."""
    return f"{request.options.s3.rstrip('/')}/{Path(request.config.run.dir).name}/checkpoints"


def _checkpoint_dir(job: dict[str, Any]) -> str:
    return job.get("HyperParameters", {}).get("checkpoint.dir") or _synced_dir(job)


def _synced_dir(job: dict[str, Any]) -> str:
    return job.get("CheckpointConfig", {}).get("LocalPath", "/opt/ml/checkpoints")
