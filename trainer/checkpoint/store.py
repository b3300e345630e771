"""The folder of a run's checkpoints: what it holds, and how one is begun, committed and removed. Needs no torch."""

import re
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

from trainer.checkpoint.manifest import MANIFEST, DamagedError, Manifest
from trainer.errors import InputError
from trainer.util import console
from trainer.util.storage import Folder

# Stands in a folder while it is written or removed. It tells a save that was cut off from a checkpoint that was harmed.
UNFINISHED = "unfinished"
_STEP = re.compile(r"step-(\d{8,})")
_OUR_FILES = re.compile(
    r"__\d+_\d+\.distcp|\.metadata|config\.yaml|(metrics|events)\.jsonl|tokenizer(_config)?\.json|\..+\.draft"
)


@dataclass(frozen=True)
class Checkpoint:
    folder: Folder
    manifest: Manifest


class CheckpointStore:
    def __init__(self, root: Folder) -> None:
        self.root = root

    def folder(self, step: int) -> Folder:
        return self.root / f"step-{step:08d}"

    def steps(self) -> list[int]:
        """Lists the steps that have a folder, whole or not, newest first."""
        return sorted((int(match[1]) for name in self.root.folders() if (match := _STEP.fullmatch(name))), reverse=True)

    def was_cut_off(self, step: int) -> bool:
        names = [name for name in self.folder(step).files() if not name.endswith(".draft")]
        return MANIFEST not in names and (UNFINISHED in names or not any(map(_OUR_FILES.fullmatch, names)))

    def begin(self, step: int) -> None:
        """Clears what an earlier attempt at this step has left."""
        folder = self.folder(step)
        folder.write(UNFINISHED, b"")
        folder.delete(MANIFEST)
        for name in filter(_OUR_FILES.fullmatch, folder.files()):
            folder.delete(name)

    def commit(self, manifest: Manifest) -> None:
        folder = self.folder(manifest.step)
        manifest.verify_sizes(folder)
        manifest.write(folder)
        folder.delete(UNFINISHED)

    def remove(self, step: int) -> None:
        """Deletes a checkpoint. Files that someone else has put in its folder stay."""
        self.begin(step)
        self.folder(step).delete(UNFINISHED)
        self.folder(step).delete_if_empty()

    def prune(self, newest: int, keep: int | None, damaged: Collection[int]) -> None:
        """Keeps milestones and `keep` sound checkpoints, and leaves alone what it cannot recognise as its own."""
        kept = 0
        for step in self.steps():
            try:
                milestone = Manifest.read(self.folder(step)).milestone
            except InputError:
                if UNFINISHED in self.folder(step).files():
                    self.remove(step)
                continue
            if keep is None or kept < keep:
                kept += step <= newest and step not in damaged
            elif not milestone:
                self.remove(step)


def open_checkpoint(folder: Folder) -> Checkpoint:
    """Makes the quick checks. Checksums take longer, and ranks can share that work."""
    manifest = Manifest.read(folder)
    manifest.verify_sizes(folder)
    return Checkpoint(folder, manifest)


def open_verified(folder: Folder) -> Checkpoint:
    checkpoint = open_checkpoint(folder)
    checkpoint.manifest.verify_contents(folder, checkpoint.manifest.files)
    return checkpoint


def newest_sound(
    store: CheckpointStore, verify: Callable[[Folder], Checkpoint], agree: Callable[[Any], Any] = lambda work: work()
) -> tuple[Checkpoint | None, list[int]]:
    """Returns the newest checkpoint that verifies, and the damaged ones after it. `agree` gives all ranks one view."""
    damaged: list[int] = []
    for step in agree(store.steps):
        folder = store.folder(step)
        if agree(lambda step=step: store.was_cut_off(step)):
            console.warn(f"Skipping {folder}: it has no {MANIFEST}, because its save was cut off.")
            continue
        try:
            return verify(folder), damaged
        except DamagedError as error:
            console.warn(f"Skipping {folder}: {error}.")
            damaged.append(step)
    if damaged:
        raise InputError(
            f"{store.root} holds checkpoints, but none of them can be loaded. "
            "Restore one from a copy, or start again in a new run.dir."
        )
    return None, damaged
