"""Gathers a run's state for a checkpoint, and hands it to the saver."""

import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict, dataclass, field, replace

from trainer.backends.base import Backend
from trainer.checkpoint.saver import Saver
from trainer.checkpoint.snapshot import Snapshot
from trainer.distributed.control import RankLink
from trainer.job.deadline_watch import DeadlineWatch
from trainer.loop.evaluation import Evaluator
from trainer.loop.spike_guard import SpikeGuard
from trainer.plan.run_plan import RunPlan
from trainer.runs.progress import Progress
from trainer.util.stopwatch import Stopwatch

RunFiles = Mapping[str, bytes | Iterable[bytes]]


@dataclass(kw_only=True)
class Checkpointer:
    """All ranks make the same calls."""

    saver: Saver
    deadline: DeadlineWatch
    plan: RunPlan
    progress: Progress
    backend: Backend
    spike_guard: SpikeGuard
    evaluator: Evaluator
    run_files: Callable[[], RunFiles]  # What a checkpoint carries beside its tensors. Only rank 0 has any.
    began_from: str  # See `Manifest`.
    link: RankLink
    clock: Stopwatch
    _last_snapshot_at: float = field(default_factory=time.monotonic)
    _has_tried_a_save: bool = False

    def is_overdue(self) -> bool:
        """Whether `checkpoint.every_minutes` have passed by this rank's clock, or a deadline needs a save's time."""
        if self.deadline.needs_a_timed_save and not self._has_tried_a_save:
            return True
        minutes = self.plan.phase_at(self.progress.step + 1).config.checkpoint.every_minutes
        return bool(minutes and time.monotonic() - self._last_snapshot_at >= 60 * minutes)

    def save(self) -> None:
        """Begins to save the last whole step, once any earlier save has ended."""
        self.link.begin(f"saving step {self.progress.step}", slow=True)
        with self.clock.timing("saving"):
            self._has_tried_a_save = True
            self.saver.save(self._snapshot)
            if self.deadline.needs_a_timed_save:  # There may turn out to be no time to save any further step.
                self.saver.wait()

    def save_unless_saved(self) -> None:
        self.saver.wait()
        if self.saver.saved_step != self.progress.step:
            self.save()

    def finish(self) -> None:
        """Waits for the last save and its pruning. It raises an error if that save cannot be made."""
        self.link.begin(f"saving step {self.progress.step}", slow=True)
        self.saver.require_saved()
        self.saver.finish_pruning()

    def _snapshot(self) -> Snapshot:
        self._last_snapshot_at = time.monotonic()
        return Snapshot(
            progress=replace(self.progress),
            tiles=self.backend.snapshot(),
            run_files=self.run_files(),
            started_at=self._last_snapshot_at,
            data=self.plan.samples.state_after(self.progress.step),
            rates=self.plan.schedule.fixed_rates,
            watch=asdict(self.spike_guard.watch),
            rollbacks=self.spike_guard.rollback_count,
            scores=self.evaluator.scores_at(self.progress.step),
            baselines=self.evaluator.baselines,
            began_from=self.began_from,
        )
