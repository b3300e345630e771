"""Saves checkpoints in the background. Training stalls only for the copy of the state in host memory."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np

from trainer.checkpoint.manifest import DamagedError, FileRecord, Manifest, record_of
from trainer.checkpoint.store import CheckpointStore
from trainer.checkpoint.tensors import WEIGHT, require_readable, stored_name, write_tiles
from trainer.distributed.cpu_group import CpuGroup
from trainer.errors import TrainerError
from trainer.job import Job
from trainer.job.grace import grace_warning
from trainer.model.partition import Tile
from trainer.optim.adamw import MOMENTS
from trainer.runs.progress import Progress
from trainer.util import console

MAX_FAILURES_IN_A_ROW = 3


@dataclass
class Snapshot:
    progress: Progress
    tiles: list[Tile]
    run_files: dict[str, bytes]  # Rank 0 has them.
    started_at: float


@dataclass
class Saver:
    job: Job
    store: CheckpointStore
    cpu_group: CpuGroup  # Used by the saving thread alone.
    data_identity: dict[str, Any]
    damaged_steps: set[int]
    saved_step: int | None
    check_ownership: Callable[[], None]
    on_saved: Callable[[int, float], None]
    _thread: threading.Thread | None = None
    _crash: BaseException | None = None
    _failures: list[str] = field(default_factory=list)
    _stop_delay_s: float = 0.0
    _has_read_back: bool = False

    def save(self, take_snapshot: Callable[[], Snapshot]) -> None:
        """Takes a snapshot, and writes it in the background. It raises only after several failed saves in a row."""
        self.wait()  # Only one snapshot is in memory at a time.
        self.raise_if_crashed()
        last_chance = len(self._failures) + 1 >= MAX_FAILURES_IN_A_ROW
        self._thread = threading.Thread(target=self._run, args=[take_snapshot()], name="saver", daemon=True)
        self._thread.start()
        if last_chance:
            self.require_saved()

    def require_saved(self) -> None:
        self.wait()
        self.raise_if_crashed()
        if self._failures:
            left = "There is no checkpoint" if self.saved_step is None else f"Step {self.saved_step} is saved and whole"
            raise TrainerError(f"Stopping, because the run cannot be saved: {self._failures[-1]}. {left}.")

    def expect_stop_delay(self, seconds: float) -> None:
        """Notes how long the ranks take from a stop signal to the start of its save."""
        self._stop_delay_s = seconds
        self._compare_with_grace(0)

    def wait(self) -> None:
        """Waits for the save that is under way, however it ends."""
        if self._thread:
            self._thread.join()

    def raise_if_crashed(self) -> None:
        if self._crash:
            raise self._crash

    def _run(self, snapshot: Snapshot) -> None:
        step = snapshot.progress.step
        try:
            self._write(snapshot)
        except (OSError, DamagedError) as error:
            self._failures.append(f"{self.store.folder(step)}: {error}")
            console.warn(f"Step {step} was not saved: {self._failures[-1]}. Earlier checkpoints are untouched.")
            if self.cpu_group.rank == 0:
                with contextlib.suppress(OSError):  # Gives a full disk its space back, if it can.
                    if self.store.was_cut_off(step):
                        self.store.remove(step)
        except BaseException as error:
            self._crash = error
        else:
            self.saved_step = step
            self._failures.clear()
            self.damaged_steps.discard(step)
            if self.cpu_group.rank == 0:
                self._after_commit(step, time.monotonic() - snapshot.started_at)

    def _write(self, snapshot: Snapshot) -> None:
        step = snapshot.progress.step
        folder = self.store.folder(step)
        self.cpu_group.on_each(lambda: _check_finite(snapshot.tiles, step))
        self.cpu_group.on_first(lambda: self._begin(step))
        weights = self.job.shape.weight_shapes()
        shapes = {stored_name(kind, name): size for kind in (WEIGHT, *MOMENTS) for name, size in weights.items()}
        written = write_tiles(folder, snapshot.tiles, shapes, self.cpu_group)
        if not self._has_read_back:
            self.cpu_group.on_first(lambda: require_readable(folder, snapshot.tiles[:1]))
            self._has_read_back = True
        snapshot.tiles.clear()
        files = {name: record for of_rank in self.cpu_group.gather(written) for name, record in of_rank.items()}
        self.cpu_group.on_first(lambda: self._commit(snapshot, files))

    def _begin(self, step: int) -> None:
        self.check_ownership()
        self.store.begin(step)

    def _commit(self, snapshot: Snapshot, files: dict[str, FileRecord]) -> None:
        step, config = snapshot.progress.step, self.job.config
        for name, content in snapshot.run_files.items():
            self.store.folder(step).write(name, content)
            files[name] = record_of(content)
        manifest = Manifest(
            **asdict(snapshot.progress),
            milestone=is_multiple(step, config.checkpoint.keep_every_steps),
            model=self.job.shape.to_hf(),
            data=self.data_identity,
            config=config.flat(),
            files=files,
        )
        self.check_ownership()
        self.store.commit(manifest)

    def _after_commit(self, step: int, seconds: float) -> None:
        settings = self.job.config.checkpoint
        console.say(f"Saved {self.store.folder(step)} in {seconds:.1f} s.")
        self._compare_with_grace(seconds)
        try:
            self.on_saved(step, seconds)
            self.store.prune(step, settings.keep, self.damaged_steps)
        except OSError as error:
            console.warn(f"Old checkpoints were not removed: {error}.")

    def _compare_with_grace(self, save_s: float) -> None:
        if warning := grace_warning(self._stop_delay_s, save_s, self.job.config.checkpoint.grace_s):
            console.warn(warning)


def is_multiple(step: int, interval: int | None) -> bool:
    return bool(interval and step % interval == 0)


def _check_finite(tiles: Iterable[Tile], step: int) -> None:
    """Refuses to save a weight that has overflowed, since such a checkpoint would push out the good ones."""
    for tile in tiles:
        if not np.isfinite(tile.values.numpy()).all():
            raise TrainerError(f"{tile.name} is not finite at step {step}, so it was not saved. Lower optim.lr.")
