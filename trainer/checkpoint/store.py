"""The folder of a run's checkpoints: what it holds, and how one is begun, committed and removed."""

import contextlib
import re
import time
import weakref
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

from trainer.checkpoint import readers
from trainer.checkpoint.best import Candidate, steps_to_spare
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
    """A checkpoint whose manifest has been read."""

    folder: Folder
    manifest: Manifest


class CheckpointStore:
    """A run's `checkpoint.dir`, which has a folder for each saved step."""

    def __init__(self, root: Folder) -> None:
        self.root = root

    def folder(self, step: int) -> Folder:
        return self.root / f"step-{step:08d}"

    def steps(self) -> list[int]:
        """Lists the steps that have a folder, whole or not, newest first."""
        matches = map(_STEP.fullmatch, self.root.folders())
        return sorted((int(match[1]) for match in matches if match), reverse=True)

    def current_steps(self, rollbacks: list[Rollback] | None = None) -> list[int]:
        """Lists the steps that no rollback has retired. By default, the rollbacks are those that the run has stored."""
        steps = self.steps()
        if rollbacks is None:
            rollbacks = read_rollbacks(self.root)
        retired = self._retired(steps, rollbacks) if rollbacks else set()
        return [step for step in steps if step not in retired]

    def _retired(self, steps: list[int], rollbacks: list[Rollback]) -> set[int]:
        """Returns the steps whose checkpoints were saved before the run last went back to an earlier step.

        A rollback's record shows that it went back. So does an earlier step's checkpoint that counts more rollbacks,
        because a rollback to a damaged checkpoint goes further back than its record says.
        """
        retired = set()
        most_in_earlier_steps = 0
        for step in sorted(steps):
            try:
                count_at_save = Manifest.read(self.folder(step)).rollbacks
            except DamagedError:
                continue
            recorded = [rollback.number for rollback in rollbacks if rollback.to_step < step]
            if count_at_save < max([most_in_earlier_steps, *recorded]):
                retired.add(step)
            most_in_earlier_steps = max(most_in_earlier_steps, count_at_save)
        return retired

    def remove_retired(self) -> None:
        for step in set(self.steps()) - set(self.current_steps()):
            self.remove(step)

    def was_cut_off(self, step: int) -> bool:
        """Whether a folder is what an interrupted save or removal has left, and not a checkpoint that was harmed."""
        names = [
            name
            for name in self.folder(step).files()
            if not name.endswith(".draft") and not name.startswith(readers.NOTE)
        ]
        return MANIFEST not in names and (UNFINISHED in names or not any(map(_OUR_FILES.fullmatch, names)))

    def begin(self, step: int) -> None:
        """Clears what an earlier attempt at this step has left."""
        folder = self.folder(step)
        names = self._mark(folder)
        self._clear(folder, names)

    def commit(self, manifest: Manifest) -> None:
        folder = self.folder(manifest.step)
        manifest.verify_sizes(folder)
        manifest.write(folder)
        with contextlib.suppress(OSError):  # The checkpoint stands, and pruning removes the mark.
            folder.delete(UNFINISHED)

    def remove(self, step: int) -> None:
        """Deletes a checkpoint, unless it is being read. Files that someone else has put in its folder stay."""
        folder = self.folder(step)
        names = self._mark(folder)
        if not (MANIFEST in names and readers.is_being_read(folder, names)):
            self._clear(folder, names)
        folder.delete(UNFINISHED)
        folder.delete_if_empty()

    def remove_cut_off(self, after: int) -> None:
        """Removes what killed saves of later steps have left, because the next save may need the room."""
        for step in self.steps():
            if step <= after:
                continue
            names = self.folder(step).files()
            if UNFINISHED in names and MANIFEST not in names:
                self.remove(step)

    def prune(
        self,
        newest: int,
        keep: int | None,
        damaged: Collection[int],
        proven: int | None = None,
        only_after: int = -1,
        spared: int | None = None,
        keep_best: str | None = None,
    ) -> None:
        """Keeps milestones, the best and `keep` sound checkpoints. It leaves alone what it cannot recognise as its own.

        Checkpoints after step `proven` are counted apart, so they push out none before it. A later step than `newest`
        is left alone too, because its save may be under way, and so is the `spared` one.
        """
        kept: dict[str, list[int]] = {"proven": [], "unproven": []}
        milestones = []
        surplus: dict[int, Manifest] = {}
        for step in self.current_steps():
            if not only_after < step <= newest or step == spared:
                continue
            folder = self.folder(step)
            group = "proven" if proven is None or step <= proven else "unproven"
            try:
                manifest = Manifest.read(folder)
            except InputError:
                if UNFINISHED in folder.files():
                    self.remove(step)
                continue
            if keep is None:
                continue
            if len(kept[group]) < keep:
                with contextlib.suppress(DamagedError):
                    manifest.verify_sizes(folder)
                    if step not in damaged:
                        kept[group].append(step)
                folder.delete(UNFINISHED)
            elif manifest.milestone:
                milestones.append(step)
            else:
                surplus[step] = manifest

        kept_steps = [*kept["proven"], *kept["unproven"], *milestones, *([spared] if spared else [])]
        # A checkpoint stays the best by the score for which it was saved, also if a later start leaves that key out.
        score_names = {name for manifest in surplus.values() for name in (keep_best, manifest.keep_best) if name}
        best_steps: set[int] = set()
        for name in score_names:
            best_steps |= steps_to_spare(self.candidates(name, damaged), name, kept_steps)
        for step in surplus:
            if step not in best_steps:
                self.remove(step)

    def candidates(self, score_name: str, damaged: Collection[int] = ()) -> list[Candidate]:
        """Lists the whole checkpoints whose step has this score."""
        found = []
        for step in self.current_steps():
            with contextlib.suppress(InputError):
                candidate = Candidate.of(open_checkpoint(self.folder(step)).manifest, score_name)
                if candidate and step not in damaged:
                    found.append(candidate)
        return found

    @staticmethod
    def _mark(folder: Folder) -> list[str]:
        """Marks a folder as unfinished, and then lists it."""
        if UNFINISHED not in folder.files():
            folder.write(UNFINISHED, b"")
        return list(folder.files())

    @staticmethod
    def _clear(folder: Folder, names: list[str]) -> None:
        """Deletes the manifest first, so that a checkpoint never seems whole while its files go."""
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
        raise InputError(agree(lambda: _nothing_loads(store)))
    return None, damaged


def _nothing_loads(store: CheckpointStore) -> str:
    """Says what to do where all current checkpoints are damaged. A rollback may have retired sound ones."""
    rollbacks = read_rollbacks(store.root)
    retired_by_the_last: set[int] = set()
    if rollbacks and not rollbacks[-1].has_begun(store.root):
        retired_by_the_last = set(store.current_steps(rollbacks[:-1])) - set(store.current_steps(rollbacks))
    if not retired_by_the_last:
        return (
            f"{store.root} holds checkpoints, but none of them can be loaded. "
            "Restore one from a copy, or start again in a new run.dir."
        )
    return (
        "The checkpoint to which the run is rolling back cannot be loaded, nor can an older one. Restore it from a "
        f"copy. Or delete {store.root}/{rollbacks[-1].file} to take the rollback back, and the run goes on from "
        f"step {max(retired_by_the_last)}."
    )
