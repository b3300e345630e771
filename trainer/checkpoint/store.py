"""The folder of a run's checkpoints: what it holds, and how one is begun, committed and removed."""

import contextlib
import re
import time
import weakref
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

from trainer.checkpoint import readers
from trainer.checkpoint.manifest import MANIFEST, DamagedError, Manifest
from trainer.checkpoint.rollbacks import Rollback, read_rollbacks
from trainer.errors import InputError
from trainer.storage.folder import Folder, open_folder
from trainer.util import console

# Stands in a folder while it is written or removed. It tells a save that was cut off from a checkpoint that was harmed.
UNFINISHED = "unfinished"
_STEP = re.compile(r"step-(\d{8,})")
_OUR_FILES = re.compile(
    r"__\d+_\d+\.distcp|\.metadata|config\.yaml|(metrics|events)\.jsonl|tokenizer(_config)?\.json|\..+\.draft"
    rf"|tokenizer\.model|generation_config\.json|{re.escape(readers.NOTE)}\w+"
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

    def current_steps(self, rollbacks: list[Rollback] | None = None) -> list[int]:
        """Lists them without those that the run's rollbacks, or else these, have retired."""
        steps, rollbacks = self.steps(), read_rollbacks(self.root) if rollbacks is None else rollbacks

        def is_retired(step: int) -> bool:
            if earlier := [rollback.number for rollback in rollbacks if rollback.to_step < step]:
                with contextlib.suppress(DamagedError):
                    return Manifest.read(self.folder(step)).rollbacks < max(earlier)
            return False

        return [step for step in steps if not is_retired(step)]

    def remove_retired(self) -> None:
        for step in set(self.steps()) - set(self.current_steps()):
            self.remove(step)

    def was_cut_off(self, step: int) -> bool:
        names = [
            name
            for name in self.folder(step).files()
            if not name.endswith(".draft") and not name.startswith(readers.NOTE)
        ]
        return MANIFEST not in names and (UNFINISHED in names or not any(map(_OUR_FILES.fullmatch, names)))

    def begin(self, step: int) -> None:
        """Clears what an earlier attempt at this step has left."""
        self._clear(folder := self.folder(step), self._mark(folder))

    def commit(self, manifest: Manifest) -> None:
        folder = self.folder(manifest.step)
        manifest.verify_sizes(folder)
        manifest.write(folder)
        with contextlib.suppress(OSError):  # The checkpoint stands, and pruning removes the mark.
            folder.delete(UNFINISHED)

    def remove(self, step: int) -> None:
        """Deletes a checkpoint, unless it is being read. Files that someone else has put in its folder stay."""
        names = self._mark(folder := self.folder(step))
        if not (MANIFEST in names and readers.is_being_read(folder, names)):
            self._clear(folder, names)
        folder.delete(UNFINISHED)
        folder.delete_if_empty()

    def remove_cut_off(self, after: int) -> None:
        """Removes what killed saves of later steps have left, because the next save may need the room."""
        for step in self.steps():
            if step > after and UNFINISHED in (names := self.folder(step).files()) and MANIFEST not in names:
                self.remove(step)

    def prune(
        self,
        newest: int,
        keep: int | None,
        damaged: Collection[int],
        proven: int | None = None,
        only_after: int = -1,
        spared: int | None = None,
    ) -> None:
        """Keeps milestones and `keep` sound checkpoints, and leaves alone what it cannot recognise as its own.

        Checkpoints after step `proven` are counted apart, so they push out none before it. A later step than `newest`
        is left alone too, because its save may be under way, and so is the `spared` one.
        """
        kept = {True: 0, False: 0}
        for step in (step for step in self.current_steps() if only_after < step <= newest and step != spared):
            folder, is_proven = self.folder(step), proven is None or step <= proven
            try:
                manifest = Manifest.read(folder)
            except InputError:
                if UNFINISHED in folder.files():
                    self.remove(step)
                continue
            if keep is not None and kept[is_proven] < keep:
                with contextlib.suppress(DamagedError):
                    manifest.verify_sizes(folder)
                    kept[is_proven] += step not in damaged
                folder.delete(UNFINISHED)
            elif keep is not None and not manifest.milestone:
                self.remove(step)

    @staticmethod
    def _mark(folder: Folder) -> list[str]:
        """Marks a folder as unfinished, and then lists it."""
        if UNFINISHED not in folder.files():
            folder.write(UNFINISHED, b"")
        return list(folder.files())

    @staticmethod
    def _clear(folder: Folder, names: list[str]) -> None:
        folder.delete_all([MANIFEST] if MANIFEST in names else [])
        folder.delete_all(list(filter(_OUR_FILES.fullmatch, names)))


def open_checkpoint(folder: Folder) -> Checkpoint:
    """Makes the quick checks. Checksums take longer, and ranks can share that work."""
    manifest = Manifest.read(folder)
    manifest.verify_sizes(folder)
    return Checkpoint(folder, manifest)


def open_verified(folder: Folder) -> Checkpoint:
    """Makes all checks, and holds the checkpoint against pruning for as long as `folder` is in use.

    The hold is no `with` block here, because `find_checkpoint` hands the checkpoint to users' programs.
    """
    holds = contextlib.ExitStack()
    weakref.finalize(folder, holds.close)
    checkpoint = open_held(folder, holds)
    checkpoint.manifest.verify_contents(folder, checkpoint.manifest.files)
    return checkpoint


def open_held(folder: Folder, holds: contextlib.ExitStack) -> Checkpoint:
    """Makes the quick checks. A running job does not prune the checkpoint until `holds` is closed."""
    if MANIFEST in folder.files():
        # A folder object of its own, since a hold on the caller's would keep that in use for ever.
        holds.enter_context(readers.holding(open_folder(folder.url)))
    for _ in range(20):  # A removal that has not seen the hold is about to delete the manifest.
        if not folder.files().keys() >= {UNFINISHED, MANIFEST}:
            break
        time.sleep(0.1)
    return open_checkpoint(folder)


def newest_sound(
    store: CheckpointStore, verify: Callable[[Folder], Checkpoint], agree: Callable[[Any], Any] = lambda work: work()
) -> tuple[Checkpoint | None, list[int]]:
    """Returns the newest checkpoint that verifies, and the damaged ones after it. `agree` gives all ranks one view."""
    damaged: list[int] = []
    for step in agree(store.current_steps):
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
