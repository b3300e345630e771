"""Makes sure that the runs of a sweep begin from the same weights.

A `model.init_from` that names a run stands for that run's newest checkpoint, which changes when that run trains on.
"""

from collections.abc import Iterable

from entrypoint.sweep.rows import Row
from trainer.checkpoint.locate import find_store, holds_checkpoints, newest_folder
from trainer.config.schema import Config
from trainer.errors import InputError
from trainer.runs import lease
from trainer.storage.folder import open_folder

_KEY = "model.init_from"


def initial_checkpoint(row: Row, config: Config, rows: Iterable[Row]) -> str | None:
    """Returns the name of the checkpoint with the run's first weights, or None if they come from no checkpoint.

    It refuses to begin the run from another checkpoint than the other `rows` began from.
    """
    if row.record and row.manifest:  # It has begun already.
        return row.record.initial_checkpoint
    name = _newest_checkpoint(config)
    if name is None:
        return None

    parent = config.model.init_from
    for other in rows:
        record = other.record
        if not (other.is_kept and record and record.given.get(_KEY) == parent):
            continue
        if record.initial_checkpoint not in (None, name):
            raise InputError(
                f"The run {other.member.name} began from {record.initial_checkpoint} of {parent}, but the newest "
                f"checkpoint there is now {name}, and a sweep compares only runs that are alike. "
                f"Choose another run.dir, and set {_KEY} to one checkpoint or to an export."
            )
    return name


def _newest_checkpoint(config: Config) -> str | None:
    parent = config.model.init_from
    is_a_branch = config.checkpoint.resume not in ("auto", "never")
    if not parent or is_a_branch:
        return None
    try:
        if not holds_checkpoints(parent):
            return None
        folder = open_folder(parent)
        is_training = lease.is_held(find_store(folder).root)
        newest = newest_folder(folder)
    except OSError:  # Under Ray, the weights may be within the workers' reach alone.
        return None
    if is_training:
        raise InputError(
            f"{_KEY} is {parent}, which is still training, so the sweep's runs would begin from different weights. "
            f"Set {_KEY} to an export of it, or to a checkpoint that it keeps."
        )
    return newest.url.rpartition("/")[2] if newest else None
