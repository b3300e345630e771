"""Checks that the storage can do what the job will ask of it, by a rehearsal on each node."""

import os
from collections.abc import Callable, Iterator
from pathlib import Path

from entrypoint.checks.finding import Finding
from entrypoint.checks.storage import has_checkpoints
from entrypoint.platforms.base import Platform
from entrypoint.stacks import stack_of
from trainer.config.phases import sources_of
from trainer.data.local_copies import Access, foreseen_access
from trainer.job import Job
from trainer.runs import disk_rehearsal, s3_rehearsal
from trainer.runs.rehearsal import Harm, RehearsalError
from trainer.storage import hub, s3_errors
from trainer.storage.folder import S3Folder

_RUN_KEYS = ("run.dir", "checkpoint.dir")
_DATA = "The data"  # It stands in for a key, since several name sources.


def check_file_systems(job: Job, platform: Platform) -> Iterator[Finding]:
    if platform.local_rank:  # Under a user's own torchrun, every rank runs the checks.
        return
    for key, url in _folders(job).items():
        if url.startswith("s3://"):
            continue
        rehearse = disk_rehearsal.rehearse_run if key in _RUN_KEYS else disk_rehearsal.rehearse_files
        try:
            rehearse(Path(url))
        except RehearsalError as error:
            or_s3 = " For checkpoints in a bucket, set checkpoint.dir=s3://BUCKET/FOLDER." if key in _RUN_KEYS else ""
            yield _judged(job, key, f"{key} ({url}) {error}{or_s3}", error.harm)
        except OSError as error:  # A full disk, for example. A restart may be about to make room on it.
            yield Finding("warn", f"{key} ({url}) cannot be tried out now: {error.strerror or error}.")
        else:
            yield Finding("ok", f"{key} ({url}) is on a file system that can do all that the job needs.")


def check_s3(job: Job, platform: Platform) -> Iterator[Finding]:
    """Raises an UnavailableError in an outage."""
    if platform.local_rank:
        return
    folders = _folders(job)
    for key, url in folders.items():
        if url.startswith("s3://"):
            rehearse = s3_rehearsal.rehearse_run if key in _RUN_KEYS else s3_rehearsal.rehearse_files
            yield _tried_on_s3(job, key, url, rehearse)
    for url in _sources(job):
        if url.startswith("s3://"):
            yield _tried_on_s3(job, _DATA, url, s3_rehearsal.rehearse_reading)
    if folders.get("checkpoint.dir", "").startswith("s3://") and s3_errors.has_temporary_keys():
        text = "AWS_SESSION_TOKEN is set, so the AWS keys will expire, and the run cannot save after that."
        yield Finding("warn", f"{text} {s3_errors.USE_A_ROLE}.")


def _tried_on_s3(job: Job, key: str, url: str, rehearse: Callable[[S3Folder], None]) -> Finding:
    try:
        rehearse(S3Folder(url))
    except RehearsalError as error:
        return _judged(job, key, f"{key} ({url}) {error}", error.harm)
    return Finding("ok", f"{key} ({url}) allows every request that the job needs.")


def _judged(job: Job, key: str, text: str, harm: Harm) -> Finding:
    """Refuses what a run cannot do without. A run that is under way goes on for as long as it can save."""
    if harm is Harm.MINOR:
        return Finding("warn", text)
    can_save = harm is Harm.UNSAFE or key not in (*_RUN_KEYS, _DATA)
    if can_save and _is_under_way(job):
        return Finding("warn", f"{text} Only a run that is under way may go on like this.")
    return Finding("fail", text)


def _is_under_way(job: Job) -> bool:
    return not job.precompiling and has_checkpoints(job)


def _sources(job: Job) -> list[str]:
    return [] if job.precompiling else sources_of(job.config, job.steps_done + 1)


def _folders(job: Job) -> dict[str, str]:
    """Returns the folders that the job writes to, by their keys."""
    config = job.config
    folders = {}
    if not job.precompiling:
        folders["run.dir"] = config.run.dir
        folders["checkpoint.dir"] = config.checkpoint.dir  # Even inside run.dir, it may be a mount of its own.
    if job.precompiling or stack_of(job.layout).compiles(job):
        folders["precompile.cache"] = config.precompile.cache
    if not job.precompiling and _fills_data_cache(job):
        folders["data.cache"] = config.data.cache
    return folders


def _fills_data_cache(job: Job) -> bool:
    cache = Path(job.config.data.cache)
    if cache.is_dir() and not os.access(cache, os.W_OK) and any(cache.iterdir()):
        return False  # It was filled beforehand, and is mounted read-only.
    fetches_data = any(foreseen_access(job.config, path) is Access.THROUGH_THE_CACHE for path in _sources(job))
    # The model's config has been fetched by now, to the folder that its weights will go to.
    fetches_weights = hub.is_hub_id(job.config.model.init_from or "") and hub.cache_in(str(cache)).exists()
    return fetches_data or fetches_weights
