"""Frees room for the job's token, which node 0 writes before the job has the run's lease."""

from trainer.checkpoint.store import CheckpointStore
from trainer.runs.lease import is_held
from trainer.storage.folder import Folder


def make_room(checkpoints: Folder) -> None:
    """Removes what killed saves have left, unless a job that may still be saving holds the run."""
    if not is_held(checkpoints):
        CheckpointStore(checkpoints).remove_cut_off(after=-1)
