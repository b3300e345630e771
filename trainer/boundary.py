"""What happens around a step: all ranks agree whether to finish it, evaluate, save and stop, and then do so."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import pytorch_lightning as pl

from trainer import console
from trainer.backends.base import Backend, collective_timeout
from trainer.checkpoint.saver import Saver, Snapshot, is_multiple
from trainer.control import RankLink
from trainer.grace import micro_batches_in_a_stop
from trainer.metrics import Metrics
from trainer.module import StepGates
from trainer.progress import Progress
from trainer.stop_agreement import StopAgreement

WARM_UP_STEPS = 2  # The steps of a start that may compile.


@dataclass(eq=False)
class StepBoundary(pl.Callback, StepGates):
    backend: Backend
    link: RankLink
    progress: Progress
    last_step: int
    metrics: Metrics
    saver: Saver
    evaluate: Callable[[Callable[[], bool]], dict[str, Any]] | None
    run_files: Callable[[], dict[str, bytes]]
    check_ownership: Callable[[], None]
    _saved_at: float = field(default_factory=time.monotonic)
    _snapshot_step: int | None = None
    _has_evaluated: bool = False
    _stopping: bool = False
    _compilations: int = 0
    _overdue: bool = False
    _dropped_step: bool = False
    _step_began_at: float = 0.0

    def on_train_start(self, *_: Any) -> None:
        backend, link = self.backend, self.link
        timeout = collective_timeout(backend.job)
        self._stop = StopAgreement(backend.hosts, backend.lockstep, lambda: link.stop_requested, timeout)
        self.link.begin(f"step {self.progress.step + 1}", slow=True, training=True)
        self.metrics.restart_clock()

    def on_train_end(self, *_: Any) -> None:
        self._stop.close(wait=True)

    def on_exception(self, *_: Any) -> None:
        if hasattr(self, "_stop"):
            self._stop.close(wait=False)

    def on_train_batch_start(self, *_: Any) -> None:
        self._step_began_at = time.monotonic()

    def may_begin_micro_batch(self) -> bool:
        return self._stop.may_begin()

    def may_update(self, whole: bool) -> bool:
        """The step's one vote. Signals and clocks differ between ranks, so what any one rank sees counts for all.

        It comes before the update, so that a rank that is ahead cannot commit the others to the rest of a long step.
        """
        minutes = self.backend.job.config.checkpoint.every_minutes
        overdue = bool(minutes and time.monotonic() - self._saved_at >= 60 * minutes)
        votes = self.backend.hosts.sum([not whole, self.link.stop_requested, overdue])
        self._dropped_step, self._stopping, self._overdue = map(bool, votes)
        return not self._dropped_step

    def on_train_batch_end(self, trainer: pl.Trainer, module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        if self._dropped_step:
            self._save_last_whole_step(trained=batch_idx > 0)
            trainer.should_stop = True
            return
        config, progress = self.backend.job.config, self.progress
        progress.step += 1
        progress.position += config.train.global_batch_size
        progress.tokens += config.train.global_batch_size * config.data.seq_len
        self.saver.raise_if_crashed()
        self.check_ownership()
        self._watch_compilations(expected=batch_idx < WARM_UP_STEPS)
        if batch_idx == WARM_UP_STEPS:
            self._note_pace()

        intervals = config.checkpoint.every_steps, config.checkpoint.keep_every_steps
        last = progress.step == self.last_step
        saving = last or self._overdue or any(is_multiple(progress.step, interval) for interval in intervals)
        due = is_multiple(progress.step, config.eval.every_steps) or progress.step == config.train.max_steps
        evaluating = due and self.evaluate is not None and not self._stopping

        self.metrics.add(outputs["update"], saving or self._stopping, self._evaluate if evaluating else None)
        if saving or self._stopping:  # The request may have come during the evaluation.
            self.save()
        if saving or evaluating:
            self.metrics.restart_clock()
        trainer.should_stop = last or self._stopping
        self.link.begin(f"step {progress.step + 1}", slow=batch_idx + 1 < WARM_UP_STEPS)

    def save(self) -> None:
        self.link.begin(f"saving step {self.progress.step}", slow=True)
        self.saver.save(self._snapshot)

    def finish(self) -> None:
        """A start that ends in good order leaves a checkpoint of its last whole step."""
        if self._snapshot_step != self.progress.step and not self._dropped_step:
            self.save()
        self.link.begin(f"saving step {self.progress.step}", slow=True)
        self.saver.require_saved()

    def _snapshot(self) -> Snapshot:
        self._saved_at, self._snapshot_step = time.monotonic(), self.progress.step
        return Snapshot(replace(self.progress), self.backend.snapshot(), self.run_files(), self._saved_at)

    def _save_last_whole_step(self, trained: bool) -> None:
        """Saves nothing where this start has made no progress, or a checkpoint of that step exists."""
        console.say(f"Dropped the unfinished step {self.progress.step + 1}. The next start runs it again.")
        self.link.begin(f"saving step {self.progress.step}", slow=True)
        self.metrics.settle()
        self.saver.linger()
        if trained and self.saver.saved_step != self.progress.step:
            self.save()

    def _note_pace(self) -> None:
        layout = self.backend.job.layout
        micro_batch_s = (time.monotonic() - self._step_began_at) / layout.accumulation
        self.saver.expect_stop_delay(micro_batches_in_a_stop(layout.device, layout.accumulation) * micro_batch_s)

    def _evaluate(self) -> dict[str, Any]:
        assert self.evaluate
        self.link.begin(f"evaluating step {self.progress.step}", slow=not self._has_evaluated)
        fields = self.evaluate(lambda: not self._stop.may_begin())
        self._stopping = not fields
        self._watch_compilations(expected=not self._has_evaluated)
        self._has_evaluated = True
        return fields

    def _watch_compilations(self, expected: bool) -> None:
        before, self._compilations = self._compilations, self.backend.compilations()
        if self._compilations > before and not expected:
            console.warn(
                f"Step {self.progress.step} compiled {self._compilations - before} new graphs after the warm-up. "
                "Precompiling cannot cover them, and training waits for each."
            )
