"""The loss on held-out samples, during a run."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

from trainer.data.batches import held_out_batches
from trainer.data.corpus import Samples, loss_fields
from trainer.loop.step import Pretraining


def evaluate(module: Pretraining, sources: Sequence[Samples], stopping: Callable[[], bool]) -> dict[str, Any]:
    """Measures the held-out loss on all ranks.

    Returns the step's new fields, or none if a stop has cut it short. `stopping` is asked before each micro-batch. Once
    it is true it must stay so.
    """
    backend = module.backend
    share = backend.job.config.train.micro_batch_size, backend.dp_rank, backend.job.layout.dp
    sums = []
    for samples in sources:
        # After a signal the save comes first: the platform may be counting seconds.
        sums.append(
            module.held_out_loss(itertools.takewhile(lambda _: not stopping(), held_out_batches(samples, *share)))
        )
    return {} if backend.cpu_group.sum([stopping()])[0] else loss_fields(sources, sums)


def check_ids(sources: Sequence[Samples], rank: int, ranks: int) -> None:
    """Reads this rank's share of the held-out samples at the start, which refuses ids beyond the vocabulary.

    If the first evaluation were to find one, it would cost all the steps that are not yet saved.
    """
    for samples in sources:
        for index in range(rank, len(samples), ranks):
            _ = samples[index]  # Reading a sample checks its ids.
