"""Saves checkpoints in the background. Training stalls only for the copy of the state in host memory."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np

from trainer.checkpoint.manifest import DamagedError, FileRecord, Manifest
from trainer.checkpoint.pruner import Pruner
from trainer.checkpoint.store import CheckpointStore
from trainer.checkpoint.tensors import WEIGHT, stored_name
from trainer.checkpoint.writer import TileWriter, write_file
from trainer.config.phases import config_at
from trainer.distributed.cpu_group import CpuGroup
from trainer.errors import OutageError, TrainerError
from trainer.job import Job
from trainer.job.grace import grace_warning
from trainer.model.partition import Tile
from trainer.optim.adamw import MOMENTS
from trainer.runs.progress import Progress
from trainer.storage import s3
from trainer.util import console

MAX_FAILURES_IN_A_ROW = 3
_UNKNOWN_GRACE_S = 60.0
_RETRY_PAUSE_S = 1.0


@dataclass(kw_only=True)
class Snapshot:
    progress: Progress
    tiles: list[Tile]
    run_files: Mapping[str, bytes | Iterable[bytes]]  # Rank 0 has them.
    started_at: float
    state: dict[str, Any]  # The manifest's fields for the data, the schedule and the spike watch.


@dataclass(kw_only=True)
class Saver:
    job: Job
    store: CheckpointStore
    cpu_group: CpuGroup  # Used only by the saving thread, or while none runs.
    damaged_steps: set[int]
    saved_step: int | None
    check_ownership: Callable[[], None]
    on_saved: Callable[[int, float], None]
    # Every rank calls it after a save, from the saving thread.
    on_committed: Callable[[int], None]
    base: dict[str, str] | None  # With LoRA: `Manifest.base`.
    # Returns when this rank learnt of a stop, if it has, by `time.monotonic`.
    stop_time: Callable[[], float | None]
    _thread: threading.Thread | None = None
    _crash: BaseException | None = None
    _failures: list[str] = field(default_factory=list)
    _stop_delay_s: float = 0.0
    _healthy_step: int | None = None
    _in_outage: bool = False
    _has_warned_of_grace: bool = False

    def __post_init__(self) -> None:
        weights = self.job.shape.trained.values()
        shapes = {stored_name(kind, each.name): each.shape for kind in (WEIGHT, *MOMENTS) for each in weights}
        self._writer = TileWriter(shapes, self.cpu_group)
        self._pruner = Pruner(self.store, self.job.config.checkpoint.keep, self.damaged_steps, self.saved_step or 0)
        self._proven_step = self.saved_step  # Until this start proves one, the checkpoint that it began with.

    def save(self, take_snapshot: Callable[[], Snapshot]) -> None:
        """Takes a snapshot, and writes it in the background. It raises only after several failed saves in a row."""
        self.wait()  # Only one snapshot is in memory at a time.
        self.raise_if_crashed()
        last_chance = len(self._failures) + 1 >= MAX_FAILURES_IN_A_ROW
        self._take_snapshot = take_snapshot
        self._start()
        if last_chance:
            self.require_saved()

    def require_saved(self) -> None:
        """Waits for the save, and raises an error if it has failed.

        A stop tries again until its grace period ends. In an outage of S3, a save gets as many tries as a request.
        """
        self.wait()
        self.raise_if_crashed()
        tries = 1
        while self._failures and self.cpu_group.sum([self._may_try_again(tries)])[0]:
            time.sleep(_RETRY_PAUSE_S)
            self._start()
            self.wait()
            self.raise_if_crashed()
            tries += 1
        if self._failures:
            self.check_ownership()
            state = "saved and whole" if self.job.checkpoints_last else "whole, but will be lost with this container"
            left = "There is no checkpoint" if self.saved_step is None else f"Step {self.saved_step} is {state}"
            kind = OutageError if self._in_outage else TrainerError
            raise kind(f"Stopping, because the run cannot be saved: {self._failures[-1]}. {left}.")

    def note_healthy(self, step: int) -> None:
        """Notes a step with a sane loss. It proves the checkpoints before it, so that older ones can go."""
        self._healthy_step = step
        if (saved := self.saved_step) is not None and saved < step:
            self._proven_step = saved
            if self.cpu_group.rank == 0:
                self._pruner.start(saved, saved)

    def spare(self, step: int | None) -> None:
        """Keeps that step's checkpoint from being pruned, in place of the last one that was spared."""
        self._pruner.spared = step

    def way_back(self) -> str:
        """Says how to return to the last proven checkpoint, if newer ones have been saved."""
        if self._proven_step in (None, self.saved_step):
            return ""
        return (
            " No healthy step has followed the newest checkpoint, so its weights may be ruined. To go back, branch: "
            f"run.dir=NEW_FOLDER checkpoint.resume={self.store.folder(self._proven_step or 0)}"
        )

    def finish_pruning(self) -> None:
        """Prunes at the end of a start, unless that is a stop. No step follows to prove the last checkpoint."""
        self._prune(proven=self._healthy_step)

    def expect_stop_delay(self, seconds: float) -> None:
        """Notes how long the ranks take from a stop signal to the start of its save."""
        self._stop_delay_s = seconds
        self._compare_with_grace(0)

    def wait(self) -> None:
        """Waits for the save that is under way, however it ends."""
        if self._thread:
            self._thread.join()

    def finish_in_background(self) -> None:
        """Waits for the save and the pruning that are under way, so that the checkpoints stay as they then are."""
        self.wait()
        self._pruner.wait()

    def raise_if_crashed(self) -> None:
        if self._crash:
            raise self._crash

    def _start(self) -> None:
        self._thread = threading.Thread(target=self._run, args=[self._take_snapshot()], name="saver", daemon=True)
        self._thread.start()

    def _may_try_again(self, tries: int) -> bool:
        if (since := self.stop_time()) is None:
            return self._in_outage and tries < s3.max_attempts()
        return time.monotonic() - since < (self.job.config.checkpoint.grace_s or _UNKNOWN_GRACE_S)

    def _run(self, snapshot: Snapshot) -> None:
        step = snapshot.progress.step
        try:
            self._write(snapshot)
        except (OSError, DamagedError) as error:
            self._after_failure(step, error)
        except BaseException as error:
            self._crash = error
        else:
            self.saved_step = step
            self._failures.clear()
            self.damaged_steps.discard(step)
            self.on_committed(step)
            if self.cpu_group.rank == 0:
                self._after_commit(step, time.monotonic() - snapshot.started_at)

    def _write(self, snapshot: Snapshot) -> None:
        step = snapshot.progress.step
        self.cpu_group.on_each(lambda: _check_finite(snapshot.tiles, step))
        self.cpu_group.on_first(lambda: self._begin(step))
        files = self._writer.write(self.store.folder(step), snapshot.tiles)
        snapshot.tiles.clear()
        self.cpu_group.on_first(lambda: self._commit(snapshot, files))

    def _begin(self, step: int) -> None:
        self.check_ownership()
        self._prune(
            proven=None if self._healthy_step is None else self._healthy_step - 1
        )  # The save may need the room.
        self.store.begin(step)

    def _prune(self, proven: int | None) -> None:
        if self.cpu_group.rank == 0 and self.saved_step is not None:
            self._pruner.finish(self.saved_step, proven, hurry=lambda: self.stop_time() is not None)

    def _commit(self, snapshot: Snapshot, files: dict[str, FileRecord]) -> None:
        step = snapshot.progress.step
        for name, content in snapshot.run_files.items():
            files[name] = write_file(
                self.store.folder(step), name, [content] if isinstance(content, bytes) else content
            )
        shape, settings = self.job.shape_at(step), config_at(self.job.config, step).checkpoint
        manifest = Manifest(
            **asdict(snapshot.progress),
            milestone=is_multiple(step, settings.keep_every_steps),
            model=shape.to_hf(),
            first_model=None if shape == self.job.shape else self.job.shape.to_hf(),
            config=self.job.config.flat(),
            files=files,
            base=self.base,
            **snapshot.state,
        )
        self.check_ownership()
        self.store.commit(manifest)

    def _after_commit(self, step: int, seconds: float) -> None:
        if self.job.checkpoints_last:
            console.say(f"Saved {self.store.folder(step)} in {seconds:.1f} s.")
        else:
            console.say(f"Wrote {self.store.folder(step)} in {seconds:.1f} s. It will be lost with this container.")
        self._compare_with_grace(seconds)
        self.on_saved(step, seconds)

    def _after_failure(self, step: int, error: Exception) -> None:
        if (failure := f"{self.store.folder(step)}: {error}") not in self._failures:
            console.warn(f"Step {step} was not saved: {failure}. Earlier checkpoints are untouched.")
        self._failures.append(failure)
        self._in_outage = isinstance(error, s3.UnavailableError)
        if self.cpu_group.rank == 0 and not self._in_outage:
            with contextlib.suppress(OSError):  # Gives a full disk its space back, if it can.
                if self.store.was_cut_off(step):
                    self.store.remove(step)

    def _compare_with_grace(self, save_s: float) -> None:
        warning = grace_warning(self._stop_delay_s, save_s, self.job.config.checkpoint.grace_s)
        if warning and not self._has_warned_of_grace:
            self._has_warned_of_grace = True
            console.warn(warning)


def is_multiple(step: int, interval: int | None) -> bool:
    return bool(interval and step % interval == 0)


def _check_finite(tiles: Iterable[Tile], step: int) -> None:
    """Refuses to save a weight that has overflowed, since such a checkpoint would push out the good ones."""
    for tile in tiles:
        if not np.isfinite(tile.values.numpy()).all():
            raise TrainerError(f"{tile.name} is not finite at step {step}, so it was not saved. Lower optim.lr.")
