"""Reads each step's loss and gradient norm from the device, and turns them into the records that are logged."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from trainer.backends.base import Backend
from trainer.job import Job
from trainer.job.hardware import peak_flops_per_rank
from trainer.loop.timing import host_seconds
from trainer.runs.progress import Progress
from trainer.tracking.display import format_lines
from trainer.util import console
from trainer.util.stopwatch import Laps


@dataclass(kw_only=True)
class Update:
    """A step whose work has been handed to the device."""

    step: int
    lr: float
    report: torch.Tensor  # [loss, gradient norm], still on the device.
    attended: float  # The share of causal attention that the document mask leaves, in this rank's samples.


@dataclass
class StepResult:
    """A step as the host knows it. The last two fields are NaN until its report has been read."""

    step: int
    lr: float
    tokens: int
    seconds: float = 0.0
    loss: float = math.nan
    grad_norm: float = math.nan

    @property
    def skipped(self) -> bool:
        return not math.isfinite(self.loss + self.grad_norm)


class Metrics:
    """Collects and logs the steps' results. Every rank has one, but only rank 0's `publish` goes anywhere."""

    def __init__(self, backend: Backend, progress: Progress, publish: Callable[[dict[str, Any]], None]) -> None:
        self.backend, self.job = backend, backend.job
        self.progress = progress
        self.publish = publish
        self._unread: list[tuple[StepResult, torch.Tensor]] = []
        self._unlogged_seconds: list[float] = []
        self.peak_of_all = 0  # The most memory that any rank is known to have held.
        self._per_step: dict[str, float] = {}
        self._attended, self._laps, self._timed_steps = 1.0, Laps(backend.clock), 0
        self.restart_clock()

    def restart_clock(self) -> None:
        """Leaves the time since the last step out of the throughput."""
        self._clock = time.perf_counter()

    def collect(self, update: Update, wait: bool) -> list[StepResult]:
        """Takes a new step, and returns the steps that have been read now, oldest first.

        With `wait` that is all of them. Otherwise it reads only when a logged step is due, because a read stalls the
        host until the device has caught up.
        """
        newest = StepResult(update.step, update.lr, self.progress.tokens)
        self._attended = update.attended
        self._timed_steps += 1
        self._unread.append((newest, update.report))
        ready = len(self._unread) - (0 if wait else self.backend.reads_lag)
        due = wait or any(self._is_logged(result.step) for result, _ in self._unread[:ready])
        results = self._read(ready if due else 0)
        now = time.perf_counter()
        newest.seconds, self._clock = now - self._clock, now
        return results

    def collect_rest(self) -> list[StepResult]:
        """Reads the steps that are still unread, before a save that follows no update."""
        return self._read(len(self._unread))

    def log(self, result: StepResult, validation: dict[str, Any]) -> None:
        """Publishes the step if it is due, was skipped or was evaluated. Call it for every step, in order."""
        self._unlogged_seconds.append(result.seconds)
        if not (result.skipped or validation or self._is_logged(result.step)):
            return
        record = {name: getattr(result, name) for name in ("step", "loss", "grad_norm", "lr", "tokens")}
        if result.skipped:
            record |= {"loss": None, "grad_norm": None, "skipped": True}
            console.warn(
                f"Step {result.step} was skipped: its loss is {result.loss:g} and its gradient norm "
                f"{result.grad_norm:g}."
            )
        self.publish(record | self._throughput(self.job.at(result.step)) | self._times() | validation)

    def log_first(self, validation: dict[str, Any]) -> None:
        """Publishes an evaluation from before the first step. A branch only shows it, since that step has a record."""
        if validation and self.progress.step:
            console.say(format_lines({"step": self.progress.step} | validation))
        elif validation:
            self.publish({"step": 0, "loss": None, "grad_norm": None, "lr": 0.0, "tokens": 0} | validation)

    def _read(self, count: int) -> list[StepResult]:
        oldest, self._unread = self._unread[:count], self._unread[count:]
        if oldest:
            for (result, _), values in zip(oldest, self.backend.read([report for _, report in oldest]), strict=True):
                result.loss, result.grad_norm = values
        return [result for result, _ in oldest]

    def _is_logged(self, step: int) -> bool:
        ends_stage = self.job.at(step) is not self.job.at(step + 1)  # So that no speed is a mean over two stages.
        return step % self.job.config.log.every_steps == 0 or step == self.job.config.train.max_steps or ends_stage

    def _times(self) -> dict[str, float]:
        """Returns this rank's seconds since the last record: for one step, and in all for evaluating and saving."""
        laps, steps, self._timed_steps = self._laps.take(), self._timed_steps, 0
        if steps:  # Steps that were read together share their means.
            self._per_step = {"data_wait_s": laps["data"] / steps, "host_s": host_seconds(laps) / steps}
        totals = {key: laps[name] for key, name in (("eval_s", "evaluation"), ("save_s", "saving")) if laps[name]}
        times = self._per_step | totals
        peak = max(self.backend.peak_memory() or 0, self.peak_of_all)
        return {key: round(value, 6) for key, value in times.items()} | ({"peak_memory_bytes": peak} if peak else {})

    def _throughput(self, job: Job) -> dict[str, float]:
        config, layout = job.config, job.layout
        seconds = sum(self._unlogged_seconds) / len(self._unlogged_seconds)
        self._unlogged_seconds.clear()
        rate = config.train.global_batch_size * config.data.seq_len / seconds
        fields = {"tokens_per_s": rate}
        if layout.precision == "bf16" and (peak := peak_flops_per_rank(layout.chip, layout.lnc)):
            flops = self.job.shape.flops_per_token(round(self._attended * config.data.seq_len))
            fields["mfu"] = rate * flops / (peak * layout.world_size)
        return fields
