"""Whether what a job writes will still be there once its container is gone."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from entrypoint.checks.finding import Finding
from entrypoint.checks.storage import has_checkpoints
from entrypoint.host.mounts import mount_of
from entrypoint.planning.duration import training_hours
from entrypoint.planning.phases import local_start_point
from entrypoint.platforms.base import IMAGE_VARIABLE, Platform, in_container, in_own_image
from entrypoint.stacks import stack_of
from trainer.config.phases import sources_of
from trainer.data.local_copies import PYDOC
from trainer.job import Job, hardware

# A run that is shorter loses no more than a crash would with the default of checkpoint.every_minutes.
SHORT_RUN_MINUTES = 30
_SLOW_DEVICE_FLOPS = 100e12  # For an accelerator whose speed is not listed.
_MEMORY_FILE_SYSTEMS = ("tmpfs", "ramfs", "devtmpfs")
_SAGEMAKER_FILE_SYSTEMS = ("lustre", "nfs", "nfs4")  # FSx and EFS.
_EMPTY_DIR = "/volumes/kubernetes.io~empty-dir/"
# Docker and podman name one by a random id. A folder inside one may be a claim that lasts, on kind, k3d or minikube.
_ANONYMOUS_VOLUME = re.compile(r"/[0-9a-f]{64}/_data$")
_OR_S3 = "Or set checkpoint.dir=s3://BUCKET/PREFIX."


@dataclass(frozen=True)
class Ephemeral:
    """Why a folder will not last."""

    cause: str  # It follows the folder's name in a sentence.
    fix: str


_ON_SAGEMAKER = Ephemeral(
    "is not in a folder that SageMaker syncs to S3",
    "Set the hyperparameter checkpoint.dir=s3://BUCKET/PREFIX. On one node, a CheckpointConfig also works, "
    "with checkpoint.dir left out.",
)
_IN_THE_LAYER = Ephemeral(
    "is not on a mount", f"Mount a volume, as with docker run --volume /mnt:/mnt, and put the run in it. {_OR_S3}"
)
_IN_AN_EMPTY_DIR = Ephemeral("is on an emptyDir volume", f"Put the run on a persistent volume claim. {_OR_S3}")
_IN_AN_ANONYMOUS_VOLUME = Ephemeral(
    "is on an anonymous volume", f"Give the volume a name or a folder, as with --volume /mnt:/mnt. {_OR_S3}"
)
_IN_MEMORY = Ephemeral("is on a file system in memory", f"Put the run on a disk that is kept. {_OR_S3}")


def why_ephemeral(url: str, platform: Platform) -> Ephemeral | None:
    """Returns why a folder ends with this container, or None if nothing shows that it does."""
    if url.startswith("s3://"):
        return None
    path = Path(url).resolve()
    if any(path.is_relative_to(Path(kept).resolve()) for kept in platform.kept_dirs):
        return None

    mount = mount_of(url)
    if platform.discards_its_disks:
        return None if mount and mount.kind in _SAGEMAKER_FILE_SYSTEMS else _ON_SAGEMAKER
    if not mount:
        return None
    # These two show a container by themselves, also one of another image.
    if _EMPTY_DIR in mount.source_folder:
        return _IN_AN_EMPTY_DIR
    if _ANONYMOUS_VOLUME.search(mount.source_folder):
        return _IN_AN_ANONYMOUS_VOLUME
    if not in_container(os.environ):
        return None
    if mount.kind in _MEMORY_FILE_SYSTEMS:
        return _IN_MEMORY
    return _IN_THE_LAYER if mount.point == Path("/") else None


def check_lasting(job: Job, platform: Platform) -> Iterator[Finding]:
    """Refuses a new run that would be lost with its container. Checkpoints hold the whole run, so run.dir may be."""
    cache = job.config.precompile.cache
    compiles = job.precompiling or stack_of(job.layout).compiles(job)
    ephemeral_cache = why_ephemeral(cache, platform) if compiles else None
    if ephemeral_cache:
        yield Finding(
            "warn", f"precompile.cache ({cache}) {ephemeral_cache.cause}, so the next container compiles again."
        )

    url = job.config.checkpoint.dir
    ephemeral = None if job.precompiling else why_ephemeral(url, platform)
    if not ephemeral:
        return
    harm = "the checkpoints will be lost with this container"
    text = f"checkpoint.dir ({url}) {ephemeral.cause}, so {harm}. {ephemeral.fix}"
    if _is_refused(job, platform):
        yield Finding("fail", f"{text} To start all the same, set the variable {IMAGE_VARIABLE} to nothing.")
    else:
        yield Finding("warn", text)


def _is_refused(job: Job, platform: Platform) -> bool:
    is_waived = os.environ.get(IMAGE_VARIABLE) == ""
    is_demo = set(sources_of(job.config)) == {PYDOC}
    if is_waived or is_demo or has_checkpoints(job):
        return False
    # In our image even a short run would leave nothing, unless the platform takes its model at the end.
    if in_own_image(os.environ) and not platform.model_dir:
        return True
    return job.layout.device != "cpu" and not _is_short(job)


def _is_short(job: Job) -> bool:
    peak_flops = hardware.peak_flops_per_rank(job.layout.chip, job.layout.lnc) or _SLOW_DEVICE_FLOPS
    hours = training_hours(job, local_start_point(job.config), peak_flops)
    return hours is not None and hours * 60 <= SHORT_RUN_MINUTES
