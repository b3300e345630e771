"""The loss on held-out samples, during a run."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from trainer.batches import Batch, held_out_batches
from trainer.data.corpus import loss_fields
from trainer.data.samples import Samples
from trainer.loop.step import Pretraining
from trainer.tokens.text_sizes import count_bytes


def evaluate(
    module: Pretraining, sources: Sequence[Samples], stopping: Callable[[], bool], *, text_sizes: np.ndarray | None
) -> dict[str, Any]:
    """Measures the held-out loss on all ranks, and in bits per byte too if the tokens' `text_sizes` are known.

    Returns the step's new fields, or none if a stop has cut it short. `stopping` is asked before each micro-batch. Once
    it is true it must stay so.
    """
    backend, layout = module.backend, module.backend.job.layout
    share = backend.job.config.train.micro_batch_size, backend.dp_rank, layout.dp
    sizes = [0] * len(sources)

    def batches(index: int) -> Iterator[Batch]:
        # After a signal the save comes first: the platform may be counting seconds.
        for batch in itertools.takewhile(lambda _: not stopping(), held_out_batches(sources[index], *share)):
            sizes[index] += 0 if text_sizes is None else count_bytes(text_sizes, batch.labels.numpy())
            yield batch

    sums = [module.held_out_loss(batches(index)) for index in range(len(sources))]
    stopped, *totals = backend.cpu_group.sum([stopping(), *sizes])
    if stopped:
        return {}
    # All ranks of one copy of the model have counted the same batches.
    text_bytes = [total * layout.dp / layout.world_size for total in totals]
    return loss_fields(sources, sums, sizes=text_bytes)


def check_ids(sources: Sequence[Samples], rank: int, ranks: int) -> None:
    """Reads this rank's share of the held-out samples at the start, which refuses ids beyond the vocabulary.

    If the first evaluation were to find one, it would cost all the steps that are not yet saved.
    """
    for samples in sources:
        for index in range(rank, len(samples), ranks):
            _ = samples[index]  # Reading a sample checks its ids.
