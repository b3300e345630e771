"""Finds the checkpoint that a command such as `export` means by a path. Needs no torch."""

from trainer.checkpoint.manifest import MANIFEST, DamagedError
from trainer.checkpoint.store import Checkpoint, CheckpointStore, newest_sound, open_verified
from trainer.config.load import RUN_DIR
from trainer.config.values import parse_yaml
from trainer.errors import InputError
from trainer.runs.folder import CONFIG
from trainer.util.storage import Folder, open_folder


def find_checkpoint(url: str) -> Checkpoint:
    """Opens one checkpoint, or the newest undamaged one of a folder or a run."""
    folder = open_folder(url)
    if MANIFEST in folder.files():
        try:
            return open_verified(folder)
        except DamagedError as error:
            raise InputError(f"{folder} cannot be loaded: {error}.") from error
    checkpoint, _ = newest_sound(find_store(folder), open_verified)
    if not checkpoint:
        raise InputError(
            f"There is no checkpoint in {url}. Give a run's folder, its checkpoint.dir, or one checkpoint."
        )
    return checkpoint


def find_store(folder: Folder) -> CheckpointStore:
    """Finds a run's checkpoints. It looks inside the folder before it trusts the config, since runs get moved."""
    for store in (CheckpointStore(folder), CheckpointStore(folder / "checkpoints")):
        if store.steps():
            return store
    if ".metadata" not in folder.files() and (config := folder.read(CONFIG)):
        named = parse_yaml(config.decode(), f"{folder}/{CONFIG}")["checkpoint"]["dir"]
        # By text, since the loader would fill someone else's config with this host's environment variables.
        return CheckpointStore(open_folder(named.replace(RUN_DIR, folder.url)))
    return store
