"""Checks of the folders and buckets that a job writes to."""

import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from entrypoint.checks.finding import Finding
from entrypoint.platforms.base import Platform
from entrypoint.stacks import precompile, stack_of
from trainer.checkpoint.store import CheckpointStore
from trainer.job import Job
from trainer.runs.folder import RunFolder
from trainer.storage.folder import open_folder

MOUNTS = Path("/proc/mounts")
_NETWORK_FILE_SYSTEMS = ("nfs", "lustre", "fuse", "cifs", "ceph", "gpfs", "beegfs", "wekafs", "virtiofs")


def _written_folders(job: Job) -> dict[str, str]:
    config, folders = job.config, {}
    if job.precompiling or stack_of(job.layout).compiles(job):
        folders["precompile.cache"] = config.precompile.cache
    if not job.precompiling:
        folders["run.dir"] = config.run.dir
        if not config.checkpoint.dir.startswith(f"{config.run.dir}/"):
            folders["checkpoint.dir"] = config.checkpoint.dir
    return folders


def _nearest_existing(url: str) -> Path:
    return next(path for path in (Path(url), *Path(url).parents) if os.path.exists(path))  # noqa: PTH110


def _mount_of(url: str) -> tuple[str, str]:
    """Returns the mount point of the file system that holds a path, and the kind of that file system."""
    kinds = {}
    for line in MOUNTS.read_text().splitlines():
        _, point, kind, *_ = line.split()
        kinds[point.replace("\\040", " ")] = kind
    path = _nearest_existing(url).resolve()
    point = next((str(part) for part in (path, *path.parents) if str(part) in kinds), "/")
    return point, kinds.get(point, "an unknown file system")


def _has_checkpoints(job: Job) -> bool:
    return bool(CheckpointStore(open_folder(job.config.checkpoint.dir)).steps())


def check_folders(job: Job, _: Platform) -> Iterator[Finding]:
    for key, url in _written_folders(job).items():
        if url.startswith("s3://"):
            continue
        existing = _nearest_existing(url)
        if not existing.is_dir() or not os.access(existing, os.W_OK | os.X_OK):
            yield Finding(
                "fail", f"{key} is {url}, but {existing} is not a folder that user {os.getuid()} can write to."
            )
        else:
            yield Finding("ok", f"{key} ({url}) can be written.")
    if not job.precompiling:
        RunFolder(job.config.run.dir).refuse_foreign_files()


def check_disk(job: Job, _: Platform) -> Iterator[Finding]:
    settings = job.config.checkpoint
    if job.precompiling or settings.dir.startswith("s3://"):
        return
    disk = shutil.disk_usage(_nearest_existing(settings.dir))
    if not disk.total:  # Some FUSE file systems report no size.
        return
    free = disk.free
    one = job.checkpoint_bytes
    # The oldest goes only after the newest is whole.
    still_to_come = max(1, (settings.keep or 1) + 1 - len(CheckpointStore(open_folder(settings.dir)).steps()))
    needed = still_to_come * one
    text = f"{settings.dir} has {free / 1e9:,.1f} GB free, and checkpoints will take {needed / 1e9:,.1f} GB more."
    if free >= needed:
        yield Finding("ok", text)
    elif free < one and not _has_checkpoints(job):
        yield Finding("fail", f"{text} Not even one fits, so the run would be lost. Use a larger disk or s3://.")
    else:
        yield Finding("warn", f"{text} Use a larger disk or s3://, or lower checkpoint.keep.")


def check_sharing(job: Job, _: Platform) -> Iterator[Finding]:
    """Guesses from the kind of file system whether all nodes share checkpoint.dir. A start then proves it."""
    url = job.config.checkpoint.dir
    if job.layout.nodes == 1 or url.startswith("s3://") or not MOUNTS.exists():
        return
    kind = _mount_of(url)[1]
    text = f"checkpoint.dir is on {kind}."
    fix = "All nodes must share it: use FSx, EFS or s3://."
    yield Finding("ok", text) if kind.startswith(_NETWORK_FILE_SYSTEMS) else Finding("warn", f"{text} {fix}")


def check_compile_cache(job: Job, _: Platform) -> Iterator[Finding]:
    for fine, text in precompile.assess_cache(job):
        yield Finding("ok" if fine else "warn", text)
