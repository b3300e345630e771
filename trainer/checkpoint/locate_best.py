"""Finds the checkpoint that `export --best` means."""

import contextlib

from trainer.checkpoint.best import best_first
from trainer.checkpoint.locate import find_store
from trainer.checkpoint.manifest import MANIFEST, DamagedError, Manifest
from trainer.checkpoint.store import Checkpoint, CheckpointStore, open_verified
from trainer.errors import InputError
from trainer.metric_table import score_named
from trainer.storage.folder import open_folder
from trainer.util import console
from trainer.util.plural import count_of

_DEFAULT_SCORE = "val_loss"


def find_best(path: str) -> Checkpoint:
    """Opens a run's best undamaged checkpoint, and says why it is the best."""
    folder = open_folder(path)
    if MANIFEST in folder.files():
        raise InputError(f"--best chooses among a run's checkpoints, but {path} is one checkpoint. Give the run.")
    store = find_store(folder)
    if not store.steps():
        raise InputError(f"There is no checkpoint in {path}. Give a run's folder, or its checkpoint.dir.")
    keep_best = _newest_keep_best(store)
    score_name = keep_best or _DEFAULT_SCORE

    ranked = best_first(store.candidates(score_name), score_name)
    for candidate in ranked:
        try:
            checkpoint = open_verified(store.folder(candidate.step))
        except DamagedError as error:
            console.warn(f"Skipping {store.folder(candidate.step)}: {error}.")
            continue
        among = count_of(len(ranked), "evaluated checkpoint")
        console.say(f"Of {among}, step {candidate.step} has the best {score_name}: {candidate.value:.4f}.")
        _warn_if_worse_than_the_start(checkpoint.manifest, score_name)
        if not keep_best:
            console.warn("The run had no checkpoint.keep_best, so a better step may not have been saved or kept.")
        return checkpoint
    raise InputError(
        f"No sound checkpoint in {path} is of a step at which {score_name} was measured. "
        "Leave out --best to export the newest."
    )


def _warn_if_worse_than_the_start(manifest: Manifest, score_name: str) -> None:
    metric = score_named(score_name)
    score = manifest.scores[score_name]
    if metric and metric.gain(score["value"] - score["start"]) < 0:
        console.warn(f"The model from which the run began had a better {score_name}: {score['start']:.4f}.")


def _newest_keep_best(store: CheckpointStore) -> str | None:
    for step in store.current_steps():
        with contextlib.suppress(DamagedError):
            keep_best = Manifest.read(store.folder(step)).keep_best
            if keep_best:
                return keep_best
    return None
