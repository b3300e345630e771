"""Chooses where a job's token comes from, so that no platform needs a setting for it."""

import os

from entrypoint.platforms.base import Platform
from entrypoint.stacks.neuron.rules import chosen_cache
from trainer.checkpoint.full_disk import make_room
from trainer.config.schema import Config
from trainer.distributed.job_token import VARIABLE, JobToken, StoredToken
from trainer.storage.folder import open_folder


def token_for(config: Config, platform: Platform, *, tuning: bool = False) -> JobToken:
    """Under Ray, the worker has already put the driver's token into the variable."""
    given = os.environ.get(VARIABLE)
    if given:
        return JobToken(given)
    # Nodes that train must share checkpoint.dir. Those that only compile or tune may share just the compile cache.
    only_compiles = config.mode == "precompile" and not config.precompile.before_training
    trains = not (tuning or only_compiles)
    urls = [config.checkpoint.dir]
    if not trains:
        urls.insert(0, chosen_cache(os.environ) or config.precompile.cache)
    if platform.name == "SageMaker" and not any(map(_is_shared_on_sagemaker, urls)):
        # All that its nodes then have in common is the job's identity, which is only hard to guess, and no secret.
        return JobToken(f"{os.environ.get('TRAINING_JOB_ARN')} {os.environ.get('TRAINING_JOB_NAME')}")
    folders = [open_folder(url) for url in urls]
    if trains:
        return StoredToken(folders, make_room=lambda: make_room(folders[0]))
    return StoredToken(folders)


def _is_shared_on_sagemaker(url: str) -> bool:
    """SageMaker mounts FSx and EFS as channels. Each node has its own copy of every other folder."""
    return url.startswith("s3://") or "/input/data/" in url
