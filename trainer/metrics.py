"""Turns the device's reports into logged steps, and stops a run whose steps keep being skipped."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from trainer import console
from trainer.backends.base import Backend
from trainer.errors import TrainerError
from trainer.hardware import peak_flops_per_rank
from trainer.module import Update
from trainer.progress import Progress


@dataclass
class _Step:
    update: Update
    tokens: int
    seconds: float = 0.0
    report: list[float] = field(default_factory=list)


class Metrics:
    """Every rank keeps one, since all must agree on what was skipped. Only rank 0's `publish` goes anywhere."""

    def __init__(self, backend: Backend, progress: Progress, publish: Callable[[dict[str, Any]], None]) -> None:
        self.backend, self.job = backend, backend.job
        self.progress = progress
        self.publish = publish
        self._unread: list[_Step] = []
        self._unlogged_seconds: list[float] = []
        self._skipped_in_a_row = 0
        self.restart_clock()

    def restart_clock(self) -> None:
        """Leaves the time since the last step out of the throughput."""
        self._clock = time.perf_counter()

    def add(self, update: Update, settle: bool, evaluate: Callable[[], dict[str, Any]] | None = None) -> None:
        """Waits for the device only when a logged step is due, or to `settle` all steps before a save."""
        self._unread.append(newest := _Step(update, self.progress.tokens))
        ready = self._unread[: len(self._unread) - (0 if settle or evaluate else self.backend.reads_lag)]
        if not (settle or evaluate or any(self._is_logged(step.update.step) for step in ready)):
            ready = []
        self._read(ready)
        now = time.perf_counter()
        newest.seconds, self._clock = now - self._clock, now
        for step in ready:
            self._account(step, evaluate() if evaluate and step is newest else {})

    def settle(self) -> None:
        """Accounts for the steps that are still unread, before a save that follows no update."""
        self._read(ready := list(self._unread))
        for step in ready:
            self._account(step, {})

    def _read(self, oldest: list[_Step]) -> None:
        if oldest:
            for step, report in zip(oldest, self.backend.read([step.update.report for step in oldest]), strict=True):
                step.report = report
            del self._unread[: len(oldest)]

    def _is_logged(self, step: int) -> bool:
        return step % self.job.config.log.every_steps == 0 or step == self.job.config.train.max_steps

    def _account(self, step: _Step, validation: dict[str, Any]) -> None:
        number, (loss, grad_norm) = step.update.step, step.report
        skipped = not math.isfinite(loss + grad_norm)
        self.progress.updates += not skipped
        self._skipped_in_a_row = self._skipped_in_a_row + 1 if skipped else 0
        self._unlogged_seconds.append(step.seconds)
        if skipped or validation or self._is_logged(number):
            record = {"step": number, "loss": loss, "grad_norm": grad_norm, "lr": step.update.lr, "tokens": step.tokens}
            if skipped:
                record |= {"loss": None, "grad_norm": None, "skipped": True}  # type: ignore[dict-item]
                console.warn(f"Step {number} was skipped: its loss is {loss:g} and its gradient norm {grad_norm:g}.")
            self.publish(record | self._throughput() | validation)
        if self._skipped_in_a_row >= self.job.config.train.max_skipped_in_a_row:
            raise TrainerError(
                f"Steps {number - self._skipped_in_a_row + 1} to {number} all had a loss or gradient that was not "
                "finite, and none was applied. Run again from the last checkpoint with a lower optim.lr, more "
                "optim.warmup_steps or train.precision=fp32, and check the data at those steps."
            )

    def _throughput(self) -> dict[str, float]:
        config, layout = self.job.config, self.job.layout
        seconds = sum(self._unlogged_seconds) / len(self._unlogged_seconds)
        self._unlogged_seconds.clear()
        rate = config.train.global_batch_size * config.data.seq_len / seconds
        fields = {"tokens_per_s": rate}
        if layout.precision == "bf16" and (peak := peak_flops_per_rank(layout.chip, layout.lnc)):
            fields["mfu"] = rate * self.job.shape.flops_per_token(config.data.seq_len) / (peak * layout.world_size)
        return fields
