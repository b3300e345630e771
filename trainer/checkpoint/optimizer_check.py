"""Compares a job's optimizer with the one that has trained the checkpoint or the weights that it starts from."""

import contextlib

from trainer.checkpoint.locate import holds_checkpoints, newest_folder
from trainer.checkpoint.manifest import Manifest
from trainer.checkpoint.start_point import StartPoint
from trainer.checkpoint.store import CheckpointStore
from trainer.config.schema import Config
from trainer.errors import InputError
from trainer.storage.folder import open_folder
from trainer.util import console


def require_same_optimizer(config: Config, point: StartPoint) -> None:
    """Neither optimizer can take over the other's state, so only the weights can go on."""
    if not point.saved:
        return
    stored = point.saved.run_config.optim.name
    wanted = config.optim.name
    if wanted == stored:
        return

    if point.is_branch:
        checkpoint = open_folder(config.checkpoint.resume)
    else:
        checkpoint = CheckpointStore(open_folder(config.checkpoint.dir)).folder(point.step)
    raise InputError(
        f"optim.name is {wanted}, but {checkpoint} holds the state of {stored}. To go on from it, set "
        f"optim.name={stored}. To change the optimizer, begin a new run from its weights: run.dir=NEW_FOLDER "
        f"model.init_from={checkpoint} optim.name={wanted}, with no checkpoint.resume (and a new "
        "checkpoint.dir, if that is set). That run has its own schedule, and reads its data from the start."
    )


def warn_of_muon_on_other_weights(config: Config) -> None:
    weights = config.model.init_from
    if config.optim.name == "muon" and weights and not _is_a_local_run_of_muon(weights):
        console.warn(
            "optim.name is muon, and model.init_from gives trained weights. If AdamW trained them, as it did most "
            "published models, Muon is reported to give a worse model than optim.name=adamw."
        )


def _is_a_local_run_of_muon(name: str) -> bool:
    """It asks no bucket, since `plan` uses no network."""
    if name.startswith("s3://") or not holds_checkpoints(name):
        return False
    with contextlib.suppress(OSError, InputError):  # The start says what is wrong with the folder.
        checkpoint = newest_folder(open_folder(name))
        return checkpoint is not None and Manifest.read(checkpoint).run_config.optim.name == "muon"
    return False
