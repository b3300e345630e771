"""Takes each step's result to all that needs it: the log, the count of updates, and the watches on the loss."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from trainer.checkpoint.saver import Saver
from trainer.loop.health import SaneLosses, SkippedSteps
from trainer.loop.metrics import Metrics, ResultReader, StepResult
from trainer.loop.spike_guard import SpikeGuard
from trainer.loop.train_step import Update
from trainer.metric_table import Record
from trainer.plan.run_plan import RunPlan
from trainer.runs.progress import Progress
from trainer.tracking.display import show_record
from trainer.util import console


@dataclass(kw_only=True)
class Recorder:
    """Every rank has one. Only rank 0's `publish` and `note` go anywhere."""

    progress: Progress
    plan: RunPlan
    reader: ResultReader
    metrics: Metrics
    publish: Callable[[Record], None]
    note: Callable[..., None]  # Adds an event to the run's folder.
    sane_losses: SaneLosses
    skipped_steps: SkippedSteps
    spike_guard: SpikeGuard
    saver: Saver
    _unrecorded: list[StepResult] = field(default_factory=list)
    _records: list[Record] = field(default_factory=list)

    def add(self, update: Update, tokens: int, wait: bool) -> None:
        """Takes a new step, after which the run has seen so many tokens. With `wait`, all results are read now."""
        self.metrics.count_step(update)
        self._unrecorded += self.reader.add(update, tokens, wait)

    def record(self, keep_newest: bool = False, scores: dict[str, Any] | None = None) -> None:
        """Records the results that have been read. The newest gets the scores of an evaluation, or waits for them."""
        if not self._unrecorded:
            return
        *older, newest = self._unrecorded
        for result in older:
            self._record(result, {})
        self._unrecorded = [newest] if keep_newest else []
        if not keep_newest:
            self._record(newest, scores or {})

    def record_all(self) -> None:
        """Waits for the device, and records every step."""
        self._unrecorded += self.reader.read_all()
        self.record()

    def record_start(self, scores: dict[str, Any], has_record: bool) -> None:
        """Logs an evaluation from before the first step as step 0. If its step has a record, it is only shown."""
        if not scores:
            return
        if has_record:
            show_record({"step": self.progress.step} | scores)
        else:
            self._log({"step": 0, "loss": None, "grad_norm": None, "lr": 0.0, "tokens": 0} | scores)

    def restart_clock(self) -> None:
        """Leaves the time since the last step out of the throughput."""
        self.reader.restart_clock()

    def take_records(self) -> list[Record]:
        """Returns the records that have been logged since the last call."""
        records = self._records
        self._records = []
        return records

    def _record(self, result: StepResult, scores: dict[str, Any]) -> None:
        if result.skipped:
            console.warn(
                f"Step {result.step} was skipped: its loss is {result.loss:g} and its gradient norm "
                f"{result.grad_norm:g}."
            )
        else:
            self.progress.updates += 1
            if self.plan.phase_at(result.step).config.train.only == "embeddings":
                self.progress.embedding_only_updates += 1
        record = self.metrics.record_of(result, scores)
        if record:
            self._log(record)

        is_sane = self.sane_losses.is_sane(result)
        is_healthy = self.spike_guard.observe(result, is_sane)
        if is_healthy:
            self.saver.note_healthy(result.step)
        if not self.spike_guard.must_act:
            self.skipped_steps.check(result)

    def _log(self, record: Record) -> None:
        self.publish(record)
        self._records.append(record)
