"""A trial of `trainer tune`: times a few micro-batches of random tokens, and prints what a whole step would take."""

import json
import time
from collections.abc import Iterable

import torch

from trainer.backends.base import FROZEN, Backend
from trainer.batches import Batch
from trainer.checkpoint.tensors import WEIGHT
from trainer.distributed.control import TRIAL_RESULT, RankLink
from trainer.errors import Status
from trainer.job import Job
from trainer.loop.step import WARM_UP_STEPS, Pretraining
from trainer.model.partition import Tile
from trainer.util import console

_MICRO_BATCHES = 2, 6  # For each rank of a pipeline. Two sizes tell a micro-batch's time from the update's.
_ROUNDS, _SECONDS = 3, 5.0  # At least. The fastest round counts, since noise only ever slows one down.


class _RandomWeights:
    """Quick to make, unlike seeded ones. Zeros would not do: a GPU multiplies them with less power, and so faster."""

    def fill(self, tiles: Iterable[Tile]) -> None:
        for tile in tiles:
            tile.values.uniform_(-0.03, 0.03)
            tile.values.add_(tile.values.ndim == 1)


def _random_batch(job: Job, micro_batches: int) -> Batch:
    data = job.config.data
    batch = Batch.of_zeros(micro_batches, job.config.train.micro_batch_size, data.seq_len, data.document_mask)
    batch.tokens.random_(job.shape.vocab_size, generator=torch.Generator().manual_seed(0))  # Alike on all ranks.
    return batch


def time_steps(backend: Backend, link: RankLink) -> Status:
    layout = backend.job.at(1).layout
    link.begin("timing a few steps", slow=True)
    stages = backend.job.distinct_shapes()
    backend.prepare_for(backend.job.at(1))
    backend.load_state(dict.fromkeys((WEIGHT, FROZEN), _RandomWeights()), updates=0)
    module = Pretraining(backend, 0, link.beat)
    few, more = (count * layout.pp for count in _MICRO_BATCHES)
    counts = [layout.accumulation] if layout.accumulation <= few + more else [few, more]

    def seconds(count: int) -> float:
        batch = _random_batch(backend.job, count)
        backend.cpu_group.barrier()
        began = time.perf_counter()
        backend.read([module.training_step(batch, 0)["update"].report])
        return time.perf_counter() - began

    for _ in range(WARM_UP_STEPS):
        seconds(counts[0])
    rounds: list[list[float]] = []
    while backend.cpu_group.broadcast(len(rounds) < _ROUNDS or sum(map(sum, rounds)) < _SECONDS):
        rounds.append([seconds(count) for count in counts])
    best = [min(times) for times in zip(*rounds, strict=True)]
    step_s = best[-1] + max(0.0, best[-1] - best[0]) / (more - few) * (layout.accumulation - counts[-1])
    for job in stages:  # A later stage, or an evaluation, must not be the first to run out of memory.
        backend.prepare_for(job)
        seconds(few)
        module.held_out_loss([_random_batch(job, 1)])
    peak = max(backend.cpu_group.gather(backend.peak_memory() or 0))
    console.say(TRIAL_RESULT + json.dumps({"step_s": step_s, "peak_memory_bytes": peak or None}))
    return Status.DONE
