"""Refuses a sweep that would disturb what its folder holds, or compare unlike runs."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from entrypoint.sweep.grid import Grid
from entrypoint.sweep.keys import changed_keys, deciding_settings
from entrypoint.sweep.rows import Row
from trainer.checkpoint.store import CheckpointStore
from trainer.config.schema import PATHS
from trainer.errors import InputError
from trainer.runs.folder import EVENTS, SWEEP, holds_a_sweep
from trainer.storage.folder import open_folder


def check_folders(grid: Grid) -> None:
    """A folder is either one run's or one sweep's, so that `status` and `export` know what is meant by it."""
    config = grid.job_config
    places = {"run.dir": open_folder(config.run.dir), "checkpoint.dir": open_folder(config.checkpoint.dir)}
    for key, folder in places.items():
        if folder.has(EVENTS) or CheckpointStore(folder).steps():
            raise InputError(f"{key} is {folder}, which holds a run. A sweep needs a folder of its own.")
        if folder.has(SWEEP) and not holds_a_sweep(folder):
            raise InputError(f"{folder.path_of(SWEEP)} was not written by the trainer. Move it, or change {key}.")


def check_same_settings(row: Row, settings: Mapping[str, Any], unstable_keys: list[str]) -> None:
    """Refuses to go on with a run, or to show its result, under other `settings` than it began with."""
    member = row.member
    if not row.is_kept:
        return
    is_inside = member.checkpoint_dir.startswith(member.folder)
    folders = member.folder if is_inside else f"{member.folder} and {member.checkpoint_dir}"
    if not row.record:
        raise InputError(
            f"The run {member.name} was not begun by a sweep with this checkpoint.dir, so its settings are not known. "
            f"Choose another run.dir, or delete {folders}."
        )
    now = deciding_settings(settings)
    for key in changed_keys(row.record.given, now):
        if key not in unstable_keys and not _has_moved_with_the_run(row, key, row.record.given[key], now[key]):
            raise InputError(
                f"{key} is {json.dumps(now[key])}, but the run {member.name} began with "
                f"{json.dumps(row.record.given[key])}, and a sweep compares only runs that are alike. "
                f"Set {key} back, or choose another run.dir. To train that run anew, delete {folders}."
            )


def _has_moved_with_the_run(row: Row, key: str, before: Any, now: Any) -> bool:
    """Whether a key's paths are the same as seen from the run's folder, as after a move of the whole project."""
    if key not in PATHS or not row.summary:
        return False
    old_folder = row.summary.settings["run.dir"]
    return _seen_from(old_folder, before) == _seen_from(row.member.folder, now)


def _seen_from(folder: str, value: Any) -> Any:
    """Makes the local paths in a setting relative to a folder."""
    if isinstance(value, list):
        return [_seen_from(folder, each) for each in value]
    is_local_path = isinstance(value, str) and Path(value).is_absolute()
    return os.path.relpath(value, folder) if is_local_path else value
