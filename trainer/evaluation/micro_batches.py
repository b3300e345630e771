"""One data-parallel rank's micro-batches for an evaluation. All ranks get as many, and rows to spare count nothing."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch

from trainer.batches import MicroBatch
from trainer.data.samples import Sample, Samples
from trainer.evaluation.scores import PARTS
from trainer.model.ops import IGNORED
from trainer.tasks.samples import RequestSamples
from trainer.tasks.task import Task


@dataclass(frozen=True)
class Share:
    """How the samples are dealt out. The default gives them all to one rank."""

    micro_batch_size: int
    dp_rank: int = 0
    dp: int = 1

    def indices(self, samples: int) -> Iterator[range]:
        """Yields the numbers of the samples in each of this rank's micro-batches. The last may have few, or none."""
        for first_of_all_ranks in range(0, samples, self.dp * self.micro_batch_size):
            first = first_of_all_ranks + self.dp_rank * self.micro_batch_size
            yield range(first, min(first + self.micro_batch_size, samples))


class BlankRows:
    """The arrays of one micro-batch, to be filled in. At first no label counts."""

    def __init__(self, rows: int, seq_len: int) -> None:
        self.tokens = np.zeros((rows, seq_len), dtype=np.int64)
        self.labels = np.full((rows, seq_len), IGNORED, dtype=np.int64)
        self.starts = np.zeros((rows, seq_len), dtype=np.int32)
        self.slots = np.zeros((rows, seq_len), dtype=np.int64)

    def micro_batch(self, masked: bool) -> MicroBatch:
        return MicroBatch(
            tokens=torch.from_numpy(self.tokens),
            labels=torch.from_numpy(self.labels),
            starts=self.starts if masked else None,
            slots=self.slots,
        )


def parts_of(samples: Samples, index: int) -> np.ndarray:
    """Returns the slot of each of a sample's labels. The slots cut a source into `PARTS` stretches of equal length."""
    positions = index * samples.seq_len + np.arange(samples.seq_len)
    return positions * PARTS // (len(samples) * samples.seq_len)


def held_out_micro_batches(samples: Samples, share: Share) -> Iterator[MicroBatch]:
    """Yields a source's samples."""
    read = samples.read_all(itertools.chain.from_iterable(share.indices(len(samples))))
    for indices in share.indices(len(samples)):
        yield held_out_micro_batch(samples, indices, read, share.micro_batch_size)


def held_out_micro_batch(samples: Samples, indices: range, read: Iterator[Sample], size: int) -> MicroBatch:
    """Makes a micro-batch of the samples with these numbers, which are the next that `read` gives."""
    rows = BlankRows(size, samples.seq_len)
    for row, index in enumerate(indices):
        sample = next(read)
        ids = sample.ids.astype(np.int64)
        rows.tokens[row] = ids[:-1]
        rows.labels[row] = np.where(sample.counted[1:], ids[1:], IGNORED)
        rows.slots[row] = parts_of(samples, index)
        if sample.starts is not None:
            rows.starts[row] = sample.starts
    return rows.micro_batch(masked=samples.keeps_documents_apart)


def task_micro_batches(task: Task, seq_len: int, packed: bool, share: Share) -> Iterator[MicroBatch]:
    """Yields a task's requests. Only the labels of the continuations count, and the slots are the requests' numbers."""
    samples = RequestSamples.of(task, seq_len, packed)
    for indices in share.indices(len(samples)):
        rows = BlankRows(share.micro_batch_size, seq_len)
        for row, index in enumerate(indices):
            start = 0
            for number in samples[index]:
                ids, scored = task.request(number, seq_len)
                stop = start + len(ids) - 1
                rows.tokens[row, start:stop] = ids[:-1]
                rows.labels[row, stop - scored : stop] = ids[-scored:]
                rows.starts[row, start:stop] = start
                rows.slots[row, start:stop] = number
                start = stop
            rows.starts[row, start:] = start  # The padding is a document of its own.
        yield rows.micro_batch(masked=packed)
