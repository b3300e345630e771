"""Checks of the folders and buckets that a job writes to."""

import shutil
from collections.abc import Iterator
from pathlib import Path

from entrypoint.checks.finding import Finding
from entrypoint.host.mounts import mount_of
from entrypoint.platforms.base import Platform
from entrypoint.stacks import precompile
from trainer.checkpoint.store import CheckpointStore
from trainer.job import Job
from trainer.runs.disk_rehearsal import nearest_existing
from trainer.runs.folder import RunFolder
from trainer.storage.folder import open_folder

_NETWORK_FILE_SYSTEMS = ("nfs", "lustre", "fuse", "cifs", "ceph", "gpfs", "beegfs", "wekafs", "virtiofs")


def has_checkpoints(job: Job) -> bool:
    return bool(CheckpointStore(open_folder(job.config.checkpoint.dir)).steps())


def check_run_folder(job: Job, _: Platform) -> Iterator[Finding]:
    if job.precompiling:
        return
    RunFolder(job.config.run.dir).refuse_foreign_files()
    yield Finding("ok", f"A start would overwrite no other program's file in run.dir ({job.config.run.dir}).")


def check_disk(job: Job, _: Platform) -> Iterator[Finding]:
    settings = job.config.checkpoint
    if job.precompiling or settings.dir.startswith("s3://"):
        return
    disk = shutil.disk_usage(nearest_existing(Path(settings.dir)))
    if not disk.total:  # Some FUSE file systems report no size.
        return
    free = disk.free
    one = job.checkpoint_bytes
    # The oldest goes only after the newest is whole.
    most_at_once = (settings.keep or 1) + 1 + bool(settings.keep_best)
    saved = len(CheckpointStore(open_folder(settings.dir)).steps())
    still_to_come = max(1, most_at_once - saved)
    needed = still_to_come * one
    text = f"{settings.dir} has {free / 1e9:,.1f} GB free, and checkpoints will take {needed / 1e9:,.1f} GB more."
    if free >= needed:
        yield Finding("ok", text)
    elif free < one and not has_checkpoints(job):
        yield Finding("fail", f"{text} Not even one fits, so the run would be lost. Use a larger disk or s3://.")
    else:
        yield Finding("warn", f"{text} Use a larger disk or s3://, or lower checkpoint.keep.")


def check_sharing(job: Job, _: Platform) -> Iterator[Finding]:
    """Guesses from the kind of file system whether all nodes share checkpoint.dir. A start then proves it."""
    url = job.config.checkpoint.dir
    if job.layout.nodes == 1 or url.startswith("s3://"):
        return
    mount = mount_of(url)
    if not mount:
        return
    kind = mount.kind
    text = f"checkpoint.dir is on {kind}."
    fix = "All nodes must share it: use FSx, EFS or s3://."
    yield Finding("ok", text) if kind.startswith(_NETWORK_FILE_SYSTEMS) else Finding("warn", f"{text} {fix}")


def check_compile_cache(job: Job, _: Platform) -> Iterator[Finding]:
    for fine, text in precompile.assess_cache(job):
        yield Finding("ok" if fine else "warn", text)
