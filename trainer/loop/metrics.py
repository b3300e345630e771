"""Reads each step's loss and gradient norm from the device, and turns them into the records that are logged."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from trainer.backends.base import Backend
from trainer.backends.loss_tally import SourceSums, source_sums
from trainer.job import Job
from trainer.job.hardware import peak_flops_per_rank
from trainer.loop.timing import host_seconds
from trainer.loop.train_step import Update
from trainer.metric_table import Record
from trainer.plan.run_plan import RunPlan
from trainer.util.stopwatch import Laps, Stopwatch


@dataclass
class StepResult:
    """A step as the host knows it. The last three fields get their values once its report has been read."""

    step: int
    lr: float
    tokens: int
    seconds: float = 0.0
    loss: float = math.nan
    grad_norm: float = math.nan
    by_source: dict[int, SourceSums] = field(default_factory=dict)

    @property
    def skipped(self) -> bool:
        return not math.isfinite(self.loss + self.grad_norm)


def is_logged(plan: RunPlan, step: int) -> bool:
    """A phase's last step always is, so that no speed is a mean over two phases."""
    config = plan.config
    return step % config.log.every_steps == 0 or step == config.train.max_steps or plan.changes_phase_after(step)


class ResultReader:
    """Reads results only when a logged step is due, because a read stalls the host until the device has caught up."""

    def __init__(self, backend: Backend, plan: RunPlan) -> None:
        self._backend = backend
        self._plan = plan
        self._unread: list[tuple[StepResult, torch.Tensor]] = []
        self._last_step_ended_at = time.perf_counter()

    def restart_clock(self) -> None:
        self._last_step_ended_at = time.perf_counter()

    def add(self, update: Update, tokens: int, wait: bool) -> list[StepResult]:
        """Takes a new step, and returns the steps that have been read now, oldest first. With `wait` that is all."""
        newest = StepResult(update.step, update.lr, tokens)
        self._unread.append((newest, update.report))
        results = self.read_all() if wait else self._read_if_due()
        now = time.perf_counter()
        newest.seconds = now - self._last_step_ended_at
        self._last_step_ended_at = now
        return results

    def read_all(self) -> list[StepResult]:
        return self._read(len(self._unread))

    def _read_if_due(self) -> list[StepResult]:
        ready = len(self._unread) - self._backend.reads_lag
        is_due = any(is_logged(self._plan, result.step) for result, _ in self._unread[:ready])
        return self._read(ready) if is_due else []

    def _read(self, count: int) -> list[StepResult]:
        if not count:
            return []
        results, reports = zip(*self._unread[:count], strict=True)
        del self._unread[:count]
        for result, values in zip(results, self._backend.read(reports), strict=True):
            result.loss, result.grad_norm, *of_sources = values.tolist()
            result.by_source = source_sums(of_sources)
        return list(results)


class Metrics:
    """Adds the speed, the times and the memory to a step's result."""

    def __init__(self, job: Job, plan: RunPlan, clock: Stopwatch, peak_memory: Callable[[], int]) -> None:
        self._job = job
        self._plan = plan
        self._laps = Laps(clock)
        self._peak_memory = peak_memory
        self._attended = 1.0
        self._steps_in_laps = 0
        self._seconds_per_step: dict[str, float] = {}
        self._unlogged_seconds: list[float] = []

    def count_step(self, update: Update) -> None:
        """Takes each step as it is handed to the device."""
        self._attended = update.attended
        self._steps_in_laps += 1

    def record_of(self, result: StepResult, scores: dict[str, Any]) -> Record | None:
        """Returns a record if the step is due, was skipped or was evaluated. Call it for every step, in order."""
        self._unlogged_seconds.append(result.seconds)
        if not (result.skipped or scores or is_logged(self._plan, result.step)):
            return None
        record = {name: getattr(result, name) for name in ("step", "loss", "grad_norm", "lr", "tokens")}
        if result.skipped:
            record |= {"loss": None, "grad_norm": None, "skipped": True}
        record |= self._throughput(result.step) | self._times()
        peak_memory = self._peak_memory()
        if peak_memory:
            record["peak_memory_bytes"] = peak_memory
        return record | self._loss_by_source(result) | scores

    def _loss_by_source(self, result: StepResult) -> Record:
        """Returns the mean loss of each source of a mix that has tokens in the step."""
        sources = self._plan.samples.data.at(result.step).training
        if len(sources) == 1 or result.skipped:
            return {}
        by_name: dict[str, list[SourceSums]] = {}
        for index, samples in enumerate(sources):  # A mix may list one source twice.
            if index in result.by_source:
                by_name.setdefault(samples.name, []).append(result.by_source[index])
        means = {
            name: sum(sums.loss for sums in parts) / sum(sums.tokens for sums in parts)
            for name, parts in by_name.items()
        }
        return {"loss_by_source": means}

    def _times(self) -> dict[str, float]:
        """Returns this rank's seconds since the last record: for one step, and in all for evaluating and saving."""
        laps = self._laps.take()
        steps = self._steps_in_laps
        self._steps_in_laps = 0
        if steps:  # Steps that were read together share their means.
            self._seconds_per_step = {"data_wait_s": laps["data"] / steps, "host_s": host_seconds(laps) / steps}
        totals = {"eval_s": laps["evaluation"], "save_s": laps["saving"]}
        times = self._seconds_per_step | {key: seconds for key, seconds in totals.items() if seconds}
        return {key: round(seconds, 6) for key, seconds in times.items()}

    def _throughput(self, step: int) -> dict[str, float]:
        config = self._plan.phase_at(step).config
        step_s = sum(self._unlogged_seconds) / len(self._unlogged_seconds)
        self._unlogged_seconds.clear()
        tokens_per_s = config.train.global_batch_size * config.data.seq_len / step_s

        layout = self._job.layout
        peak_flops = peak_flops_per_rank(layout.chip, layout.lnc)
        if layout.precision != "bf16" or not peak_flops:
            return {"tokens_per_s": tokens_per_s}
        flops_per_token = self._job.shape.flops_per_token(round(self._attended * config.data.seq_len))
        return {"tokens_per_s": tokens_per_s, "mfu": tokens_per_s * flops_per_token / (peak_flops * layout.world_size)}
