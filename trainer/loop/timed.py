"""A trial of `trainer tune`: times a few micro-batches of random tokens, and prints what a whole step would take."""

import json
import time
from collections.abc import Iterable

import torch

from trainer.backends.base import FROZEN
from trainer.backends.groups import RankGroups
from trainer.batches import Batch
from trainer.checkpoint.start_point import StartPoint
from trainer.checkpoint.tensors import WEIGHT
from trainer.distributed.control import TRIAL_RESULT, RankLink
from trainer.errors import Status
from trainer.job import Job
from trainer.job.workload import Workload
from trainer.loop.precompile import evaluate_blanks
from trainer.loop.train_step import WARM_UP_STEPS, TrainStep
from trainer.model.partition import Tile
from trainer.plan.run_plan import RunPlan
from trainer.runs.progress import Progress
from trainer.util import console
from trainer.util.stopwatch import Stopwatch

# For each rank of a pipeline. Steps of two sizes tell a micro-batch's time from the update's.
_FEW_MICRO_BATCHES = 2
_MORE_MICRO_BATCHES = 6
# A trial takes at least both of these. Its fastest round counts, since noise only ever slows one down.
_ROUNDS = 3
_SECONDS = 5.0


def time_steps(job: Job, groups: RankGroups, link: RankLink) -> Status:
    link.begin("timing a few steps", slow=True)
    lr = RunPlan.of(job.config, StartPoint(), data=None).lr_at(1)
    first = job.workload_at(1)
    clock = Stopwatch()
    backend = groups.build_backend(first, clock)
    backend.load_state(dict.fromkeys((WEIGHT, FROZEN), _RandomWeights()), Progress())
    train_step = TrainStep(backend, groups, clock, link.beat)
    step_s = _estimate_step_s(train_step, first, lr)

    # A later phase, or an evaluation, must not be the first to run out of memory.
    for workload in job.distinct_workloads():
        backend.enter(workload)
        _time_step(train_step, _random_batch(workload, _FEW_MICRO_BATCHES * workload.layout.pp), lr)
        evaluate_blanks(train_step, workload)
    peak_memory = max(groups.cpu_group.gather(backend.peak_memory() or 0))
    console.say(TRIAL_RESULT + json.dumps({"step_s": step_s, "peak_memory_bytes": peak_memory or None}))
    return Status.DONE


def _estimate_step_s(train_step: TrainStep, workload: Workload, lr: float) -> float:
    """Times a whole step if it is short. Otherwise it times two short steps, and extends the line through them."""
    accumulation = workload.layout.accumulation
    few = _FEW_MICRO_BATCHES * workload.layout.pp
    more = _MORE_MICRO_BATCHES * workload.layout.pp
    if accumulation <= few + more:
        [step_s] = _fastest_times(train_step, [_random_batch(workload, accumulation)], lr)
        return step_s
    few_s, more_s = _fastest_times(train_step, [_random_batch(workload, few), _random_batch(workload, more)], lr)
    micro_batch_s = max(0.0, more_s - few_s) / (more - few)
    return more_s + micro_batch_s * (accumulation - more)


def _fastest_times(train_step: TrainStep, batches: list[Batch], lr: float) -> list[float]:
    for _ in range(WARM_UP_STEPS):
        _time_step(train_step, batches[0], lr)
    rounds: list[list[float]] = []

    def needs_more_rounds() -> bool:
        return len(rounds) < _ROUNDS or sum(map(sum, rounds)) < _SECONDS

    while train_step.groups.cpu_group.broadcast(needs_more_rounds()):  # Rank 0's clock decides for all.
        rounds.append([_time_step(train_step, batch, lr) for batch in batches])
    return [min(times) for times in zip(*rounds, strict=True)]


def _time_step(train_step: TrainStep, batch: Batch, lr: float) -> float:
    train_step.groups.cpu_group.barrier()
    began = time.perf_counter()
    train_step.run_and_wait(batch, 1, lr)
    return time.perf_counter() - began


def _random_batch(workload: Workload, micro_batches: int) -> Batch:
    data = workload.config.data
    batch = Batch.of_zeros(micro_batches, workload.config.train.micro_batch_size, data.seq_len, data.document_mask)
    batch.tokens.random_(workload.shape.vocab_size, generator=torch.Generator().manual_seed(0))  # Alike on all ranks.
    return batch


class _RandomWeights:
    """Quick to make, unlike seeded ones. Zeros would not do: a GPU multiplies them with less power, and so faster."""

    def fill(self, tiles: Iterable[Tile]) -> None:
        for tile in tiles:
            tile.values.uniform_(-0.03, 0.03)
            is_norm = tile.values.ndim == 1
            if is_norm:
                tile.values.add_(1)
