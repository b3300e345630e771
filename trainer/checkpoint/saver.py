"""Saves checkpoints in the background. Training stalls only for the copy of the state in host memory."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterable

import numpy as np

from trainer.checkpoint.manifest import DamagedError, FileRecord
from trainer.checkpoint.pruner import Pruner
from trainer.checkpoint.snapshot import Snapshot
from trainer.checkpoint.store import CheckpointStore
from trainer.checkpoint.tensors import WEIGHT, stored_name
from trainer.checkpoint.writer import TileWriter, write_file
from trainer.distributed.cpu_group import CpuGroup
from trainer.errors import DivergedError, OutageError, TrainerError
from trainer.job import Job
from trainer.job.deadline import LAST_MOMENT_S, seconds_left
from trainer.job.deadline_watch import DeadlineWatch
from trainer.job.grace import grace_warning
from trainer.job.optimizer_state import state_kinds
from trainer.model.partition import Tile
from trainer.storage import s3
from trainer.util import console

MAX_FAILURES_IN_A_ROW = 3
_UNKNOWN_GRACE_S = 60.0  # Stands in for an unset `checkpoint.grace_s`.
_RETRY_PAUSE_S = 1.0


class Saver:
    """Writes one snapshot at a time from a thread, tries again where that can help, and has old checkpoints pruned.

    Each rank has one, and all make the same calls.
    """

    def __init__(
        self,
        *,
        job: Job,
        store: CheckpointStore,
        cpu_group: CpuGroup,
        damaged_steps: set[int],
        saved_step: int | None,
        check_ownership: Callable[[], None],
        on_saved: Callable[[int, float], None],
        on_committed: Callable[[int], None],
        base: dict[str, str] | None,
        stop_time: Callable[[], float | None],
        deadline: DeadlineWatch,
    ) -> None:
        """Sets out from the checkpoints that the start has found.

        cpu_group: A group for the saver alone. Only the saving thread uses it, or the caller while none runs.
        damaged_steps: The checkpoints that could not be loaded. They do not count towards `checkpoint.keep`.
        saved_step: That of the run's newest sound checkpoint, if it has one.
        check_ownership: Raises an error if another job has taken the run.
        on_saved: Rank 0 calls it after a save, with the step and the seconds that the save took.
        on_committed: Every rank calls it after a save, with the step. Both are called from the saving thread.
        base: With LoRA, what a manifest says of the frozen weights.
        stop_time: Returns when this rank learnt of a stop, if it has, by `time.monotonic`.
        deadline: It is told how long each save takes.
        """
        self.job = job
        self.store = store
        self.damaged_steps = damaged_steps
        self.saved_step = saved_step
        self.committed_steps: set[int] = set()  # Those that this saver has saved. The saving thread adds to them.
        self._cpu_group = cpu_group
        self._is_first_rank = cpu_group.rank == 0
        self._check_ownership = check_ownership
        self._on_saved = on_saved
        self._on_committed = on_committed
        self._base = base
        self._stop_time = stop_time
        self._deadline = deadline

        self._writer = TileWriter(_stored_shapes(job), cpu_group)
        self._take_snapshot: Callable[[], Snapshot] | None = None  # The last save's. A retry calls it again.
        self._thread: threading.Thread | None = None
        self._crash: BaseException | None = None  # An error of the thread that no retry can mend.
        self._failures: list[str] = []  # Those since the last save that has succeeded.
        self._in_outage = False  # Whether the last failure was an outage of S3.

        self._pruner = Pruner(store, job.config.checkpoint, damaged_steps, start_step=saved_step or 0)
        self._healthy_step: int | None = None
        self._proven_step = saved_step  # Until this start proves one, the checkpoint that it began with.

        self._grace_s = job.config.checkpoint.grace_s
        self._stop_delay_s = 0.0
        self._has_warned_of_grace = False

    def save(self, take_snapshot: Callable[[], Snapshot]) -> None:
        """Takes a snapshot, and writes it in the background. It raises only after several failed saves in a row."""
        self.wait()  # Only one snapshot is in memory at a time.
        self.raise_if_crashed()
        is_last_chance = len(self._failures) + 1 >= MAX_FAILURES_IN_A_ROW
        self._take_snapshot = take_snapshot
        self._start()
        if is_last_chance:
            self.require_saved()

    def require_saved(self) -> None:
        """Waits for the save, and raises an error if it has failed.

        A stop tries again until its grace period ends, or until the deadline if that is its cause. In an outage of S3,
        any other save gets as many tries as a request.
        """
        self.wait()
        self.raise_if_crashed()
        tries = 1
        while self._failures and self._any_rank_may_try_again(tries):
            time.sleep(_RETRY_PAUSE_S)
            self._start()
            self.wait()
            self.raise_if_crashed()
            tries += 1
        if self._failures:
            self._check_ownership()  # If a successor's fence is the cause, this says so.
            raise self._giving_up()

    def note_healthy(self, step: int) -> None:
        """Notes a step whose loss is at its usual level. It proves earlier checkpoints, so older ones can go."""
        self._healthy_step = step
        saved_step = self.saved_step  # Read once, since the saving thread changes it.
        if saved_step is not None and saved_step < step:
            self._proven_step = saved_step
            if self._is_first_rank:
                self._pruner.start(newest=saved_step, proven=saved_step)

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
        """Prunes after the last save, which no step follows to prove it. A stop signal cuts the pruning short."""
        self._prune(proven=self._healthy_step)

    def expect_stop_delay(self, seconds: float) -> None:
        """Notes how long the ranks take from a stop signal to the start of its save."""
        self._stop_delay_s = seconds
        self._compare_with_grace(0)

    def wait(self) -> None:
        """Waits for the save that is under way, however it ends."""
        if self._thread:
            self._thread.join()

    def wait_for_save_and_pruning(self) -> None:
        """Waits for the save and the pruning that are under way, so that the checkpoints stay as they then are."""
        self.wait()
        self._pruner.wait()

    def raise_if_crashed(self) -> None:
        if self._crash:
            raise self._crash

    def _start(self) -> None:
        assert self._take_snapshot
        self._thread = threading.Thread(target=self._run, args=[self._take_snapshot()], name="saver", daemon=True)
        self._thread.start()

    def _any_rank_may_try_again(self, tries: int) -> bool:
        stopped_at = self._stop_time()
        if self._deadline.has_asked_to_stop:
            may_try_again = seconds_left(self.job.config) > LAST_MOMENT_S
        elif stopped_at is None:
            may_try_again = self._in_outage and tries < s3.max_attempts()
        else:
            may_try_again = time.monotonic() - stopped_at < (self._grace_s or _UNKNOWN_GRACE_S)
        [ranks_that_may] = self._cpu_group.sum([may_try_again])
        return ranks_that_may > 0

    def _giving_up(self) -> TrainerError:
        """Returns the error that ends the job: why the save has failed, and which checkpoint is left."""
        if self.saved_step is None:
            left = "There is no checkpoint"
        elif self.job.checkpoints_are_durable:
            left = f"Step {self.saved_step} is saved and whole"
        else:
            left = f"Step {self.saved_step} is whole, but will be lost with this container"
        kind = OutageError if self._in_outage else TrainerError
        return kind(f"Stopping, because the run cannot be saved: {self._failures[-1]}. {left}.")

    def _run(self, snapshot: Snapshot) -> None:
        """The body of the saving thread. It raises nothing, and leaves the outcome for the loop to find."""
        step = snapshot.progress.step
        try:
            with self._deadline.timing_a_save(snapshot.started_at):
                self._write(snapshot)
        except (OSError, DamagedError) as error:
            self._after_failure(step, error)
        except BaseException as error:
            self._crash = error
        else:
            self.saved_step = step
            self.committed_steps.add(step)
            self._failures.clear()
            self.damaged_steps.discard(step)
            self._on_committed(step)
            if self._is_first_rank:
                self._after_commit(step, time.monotonic() - snapshot.started_at)

    def _write(self, snapshot: Snapshot) -> None:
        step = snapshot.progress.step
        self._cpu_group.on_each(lambda: _check_finite(snapshot.tiles, step))
        self._cpu_group.on_first(lambda: self._begin(step))
        files = self._writer.write(self.store.folder(step), snapshot.tiles)
        snapshot.tiles.clear()
        self._cpu_group.on_first(lambda: self._commit(snapshot, files))

    def _begin(self, step: int) -> None:
        self._check_ownership()
        # The save may need the room. A healthy step proves only the checkpoints from before it.
        proven = None if self._healthy_step is None else self._healthy_step - 1
        self._prune(proven)
        self.store.begin(step)

    def _prune(self, proven: int | None) -> None:
        if self._is_first_rank and self.saved_step is not None:
            self._pruner.finish(self.saved_step, proven, hurry=lambda: self._stop_time() is not None)

    def _commit(self, snapshot: Snapshot, files: dict[str, FileRecord]) -> None:
        """Adds the run's own files to the ranks' files, and then writes the manifest."""
        folder = self.store.folder(snapshot.progress.step)
        for name, content in snapshot.run_files.items():
            blocks = [content] if isinstance(content, bytes) else content
            files[name] = write_file(folder, name, blocks)
        manifest = snapshot.manifest(self.job, files, self._base)
        self._check_ownership()
        self.store.commit(manifest)

    def _after_commit(self, step: int, seconds: float) -> None:
        if self.job.checkpoints_are_durable:
            console.say(f"Saved {self.store.folder(step)} in {seconds:.1f} s.")
        else:
            console.say(f"Wrote {self.store.folder(step)} in {seconds:.1f} s. It will be lost with this container.")
        self._compare_with_grace(seconds)
        self._on_saved(step, seconds)

    def _after_failure(self, step: int, error: Exception) -> None:
        failure = f"{self.store.folder(step)}: {error}"
        if failure not in self._failures:
            console.warn(f"Step {step} was not saved: {failure}. Earlier checkpoints are untouched.")
        self._failures.append(failure)
        self._in_outage = isinstance(error, s3.UnavailableError)
        if self._is_first_rank and not self._in_outage:
            with contextlib.suppress(OSError):  # Gives a full disk its space back, if it can.
                if self.store.was_cut_off(step):
                    self.store.remove(step)

    def _compare_with_grace(self, save_s: float) -> None:
        warning = grace_warning(self._stop_delay_s, save_s, self._grace_s)
        if warning and not self._has_warned_of_grace:
            self._has_warned_of_grace = True
            console.warn(warning)


def is_multiple(step: int, interval: int | None) -> bool:
    return bool(interval and step % interval == 0)


def _stored_shapes(job: Job) -> dict[str, tuple[int, ...]]:
    """Returns the shape of each tensor in a checkpoint: the trained weights, and the optimizer's state of them."""
    shapes = {}
    for weight in job.shape.trained.values():
        for kind in (WEIGHT, *state_kinds(job.config.optim, weight)):
            shapes[stored_name(kind, weight.name)] = weight.shape
    return shapes


def _check_finite(tiles: Iterable[Tile], step: int) -> None:
    """Refuses to save a weight that has overflowed, since such a checkpoint would push out the good ones."""
    for tile in tiles:
        if not np.isfinite(tile.values.numpy()).all():
            raise DivergedError(f"{tile.name} is not finite at step {step}, so it was not saved. Lower optim.lr.")
