"""Finds the checkpoint that a command such as `export` means by a path.

Training finds its own checkpoint in `trainer.checkpoint.resume`.
"""

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

from trainer.checkpoint.manifest import MANIFEST, DamagedError, Manifest
from trainer.checkpoint.start_point import StartPoint
from trainer.checkpoint.store import Checkpoint, CheckpointStore, newest_sound, open_verified
from trainer.config.load import RUN_DIR
from trainer.config.schema import Config
from trainer.errors import InputError
from trainer.runs.folder import holds_a_sweep, read_saved_config
from trainer.runs.spikes import SpikeWatch
from trainer.storage.folder import Folder, open_folder
from trainer.util import console


def find_checkpoint(path: str) -> Checkpoint:
    """Opens one checkpoint, or the newest undamaged one of a folder or a run. It is not pruned while it is in use."""
    folder = open_folder(path)
    if MANIFEST in folder.files():
        try:
            return open_verified(folder)
        except DamagedError as error:
            raise InputError(f"{folder} cannot be loaded: {error}.") from error
    checkpoint = _newest(find_store(folder))
    if not checkpoint:
        raise InputError(
            f"There is no checkpoint in {path}. Give a run's folder, its checkpoint.dir, or one checkpoint."
        )
    return checkpoint


def find_averaged(newest: Checkpoint, count: int) -> list[Checkpoint]:
    """Opens the checkpoints of a run to average, newest first: `count` of them, up to `newest`.

    One from a spike of the loss would spoil the mean, so an earlier one takes its place if there is one.
    """
    if count == 1:
        return [newest]
    found: list[Checkpoint] = []
    from_spikes: list[int] = []
    for checkpoint in itertools.chain([newest], _earlier(newest)):
        # A rise that was too young to be called a spike at the save may have become one.
        if SpikeWatch(**checkpoint.manifest.watch).began is None:
            found.append(checkpoint)
        else:
            from_spikes.append(checkpoint.manifest.step)
        if len(found) == count:
            break
    up_to = f"up to step {newest.manifest.step}"
    if len(found) + len(from_spikes) < count:
        raise InputError(
            f"{count} checkpoints are to be averaged, but {_store_of(newest).root} has only "
            f"{len(found) + len(from_spikes)} {up_to}. checkpoint.keep and checkpoint.keep_every_steps say which a run "
            "keeps."
        )
    if not found:
        raise InputError(f"All checkpoints {up_to} were saved during a spike of the loss. Name one from after it.")
    if from_spikes:
        steps = ", ".join(map(str, reversed(from_spikes)))
        console.say(f"The average leaves out the steps that were saved during a spike of the loss: {steps}.")
    return found


def _earlier(checkpoint: Checkpoint) -> Iterator[Checkpoint]:
    """Opens the undamaged checkpoints from before one of a run, newest first."""
    store = _store_of(checkpoint)
    for step in store.current_steps():
        if step < checkpoint.manifest.step and not store.was_cut_off(step):
            try:
                yield open_verified(store.folder(step))
            except DamagedError as error:
                console.warn(f"Skipping {store.folder(step)}: {error}.")


def _store_of(checkpoint: Checkpoint) -> CheckpointStore:
    return CheckpointStore(open_folder(checkpoint.folder.url.rpartition("/")[0]))


def holds_checkpoints(name: str) -> bool:
    """Tells a run, its checkpoint.dir or one checkpoint from a Hugging Face folder or hub id."""
    folder = open_folder(name)
    files = folder.files()
    is_published = files.keys() & {"config.json", "adapter_config.json"}
    is_ours = not is_published and (MANIFEST in files or "config.yaml" in files or find_store(folder).steps())
    return bool(is_ours) or name.startswith("s3://")


def saved_model(name: str | None) -> dict[str, Any] | None:
    """Returns the model's config in a run or a checkpoint, and None for anything else. It reads no weights."""
    if name and holds_a_sweep(open_folder(name)):
        raise InputError(f"{name} holds a sweep. Name one of its runs, which `trainer status {name}` lists.")
    if not (name and holds_checkpoints(name)):
        return None
    for each in _candidates(open_folder(name)):
        with contextlib.suppress(DamagedError):
            return Manifest.read(each).model
    raise InputError(
        f"There is no whole checkpoint in {name}. Give a run's folder, its checkpoint.dir or one checkpoint, "
        "or a Hugging Face model on a disk or the hub."
    )


def newest_folder(folder: Folder) -> Folder | None:
    """Returns this checkpoint, or the newest of a run that has a manifest. It checks no file."""
    return next((each for each in _candidates(folder) if MANIFEST in each.files()), None)


def _candidates(folder: Folder) -> list[Folder]:
    """Returns the folders that may hold the checkpoint: this one, and then those of its run, newest first."""
    store = find_store(folder)
    return [folder, *map(store.folder, store.current_steps())]


def newest_start_point(config: Config) -> StartPoint:
    """Returns what a start would go on from, with no check of the files and without the pending rollbacks."""
    store = CheckpointStore(open_folder(config.checkpoint.dir))
    for step in store.current_steps():
        with contextlib.suppress(DamagedError):
            return StartPoint(Manifest.read(store.folder(step)))
    if config.checkpoint.resume not in ("auto", "never"):
        with contextlib.suppress(DamagedError):
            return StartPoint(Manifest.read(open_folder(config.checkpoint.resume)), is_branch=True)
    return StartPoint()


def newest_manifest(config: Config) -> Manifest | None:
    return newest_start_point(config).saved


def _newest(store: CheckpointStore) -> Checkpoint | None:
    """Opens the newest sound checkpoint. A running job may prune all that were listed before one of them is held."""
    while True:
        steps = store.steps()
        try:
            checkpoint, _ = newest_sound(store, open_verified)
            if checkpoint or store.steps() == steps:
                return checkpoint
        except (InputError, FileNotFoundError):
            if store.steps() == steps:
                raise


def find_store(folder: Folder) -> CheckpointStore:
    """Finds a run's checkpoints. It looks inside the folder before it trusts the config, since runs get moved."""
    inside = CheckpointStore(folder / "checkpoints")
    for store in (CheckpointStore(folder), inside):
        if store.steps():
            return store
    is_a_checkpoint = ".metadata" in folder.files()  # Its copy of the config must not lead to another checkpoint.
    config = None if is_a_checkpoint else read_saved_config(folder)
    if not config:
        return inside
    # By text, since the loader would fill someone else's config with this host's environment variables.
    named = config["checkpoint"]["dir"].replace(RUN_DIR, folder.url)
    return CheckpointStore(open_folder(named))
