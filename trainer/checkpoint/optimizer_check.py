"""Refuses to go on from a checkpoint with another optimizer than the one that wrote it."""

from trainer.checkpoint.start_point import StartPoint
from trainer.checkpoint.store import CheckpointStore
from trainer.config.schema import Config
from trainer.errors import InputError
from trainer.storage.folder import open_folder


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
