"""One data-parallel rank's share of each step, read ahead of time."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch

from trainer.data.samples import Samples
from trainer.errors import InputError
from trainer.model.ops import IGNORED
from trainer.util.prefetch import prefetch


class MicroBatch(NamedTuple):
    tokens: torch.Tensor
    labels: torch.Tensor
    starts: torch.Tensor | None


@dataclass
class Batch:
    """One rank's share of a step. The tensors are [micro-batches, micro_batch_size, seq_len], on the host."""

    tokens: torch.Tensor
    labels: torch.Tensor
    error: Exception | None = None  # Why it could not be read. It then holds zeros.
    starts: torch.Tensor | None = None  # With a document mask: where in its sample each token's document begins.
    has_examples: bool = False  # Whether its stage has any, on whichever rank. Then each step counts other labels.

    @classmethod
    def from_rows(
        cls,
        rows: np.ndarray,
        micro_batch_size: int,
        starts: np.ndarray | None = None,
        counted: np.ndarray | None = None,
    ) -> "Batch":
        grouped = rows.reshape(-1, micro_batch_size, rows.shape[1])
        tokens, labels = torch.from_numpy(grouped[..., :-1].copy()), torch.from_numpy(grouped[..., 1:].copy())
        if counted is not None:
            labels.numpy()[~counted[:, 1:].reshape(labels.shape)] = IGNORED
        return cls(tokens, labels, starts=None if starts is None else torch.from_numpy(starts).view_as(tokens))

    @classmethod
    def of_zeros(cls, micro_batches: int, micro_batch_size: int, seq_len: int, masked: bool) -> "Batch":
        samples = micro_batches * micro_batch_size
        starts = np.zeros((samples, seq_len), dtype=np.int32) if masked else None
        return cls.from_rows(np.zeros((samples, seq_len + 1), dtype=np.int64), micro_batch_size, starts)

    def __getitem__(self, number: int) -> MicroBatch:
        return MicroBatch(
            self.tokens[number], self.labels[number], None if self.starts is None else self.starts[number]
        )

    @property
    def attended(self) -> float:
        """The share of the earlier tokens in its sample that a token attends to, over all tokens."""
        if self.starts is None:
            return 1.0
        return 1 - float(self.starts.numpy().mean()) / ((self.starts.shape[-1] + 1) / 2)

    @property
    def counted_tokens(self) -> int:
        return int(np.count_nonzero(self.labels.numpy() != IGNORED))


@dataclass(kw_only=True)
class TrainingBatches:
    """A batch that cannot be read carries its error and does not raise it, so that all ranks can stop together."""

    read: Callable[[range], np.ndarray]
    position: int
    steps: int
    global_batch_size: int
    micro_batch_size: int
    dp_rank: int
    dp: int
    seq_len: int
    starts: Callable[[range, np.ndarray], np.ndarray] | None  # `Corpus.document_starts`, with a document mask.
    counted: Callable[[range], np.ndarray] | None  # `Corpus.counted`, where a source has masks.
    has_examples: bool
    pinned: bool  # The reader's thread then puts each batch into pinned memory.
    read_ahead: int = 2

    def __len__(self) -> int:
        return self.steps

    def __iter__(self) -> Iterator[Batch]:
        # A new thread would pin through the first device, and leave a context on it.
        choose = (
            (torch.accelerator.set_device_index, (torch.accelerator.current_device_index(),)) if self.pinned else ()
        )
        with ThreadPoolExecutor(1, "data", *choose) as reader:
            yield from prefetch(lambda index: reader.submit(self._batch, index), range(self.steps), self.read_ahead)

    def _batch(self, index: int) -> Batch:
        share = self.global_batch_size // self.dp
        first = self.position + index * self.global_batch_size + self.dp_rank * share
        positions, size = range(first, first + share), self.micro_batch_size
        try:
            rows = self.read(positions)
            starts = self.starts(positions, rows) if self.starts else None
            batch = Batch.from_rows(rows, size, starts, self.counted(positions) if self.counted else None)
        except (InputError, OSError) as error:
            batch = replace(Batch.of_zeros(share // size, size, self.seq_len, bool(self.starts)), error=error)
        if self.pinned:
            batch = replace(batch, tokens=batch.tokens.pin_memory(), labels=batch.labels.pin_memory())
        return replace(batch, has_examples=self.has_examples)


def held_out_batches(samples: Samples, micro_batch_size: int, dp_rank: int, dp: int) -> Iterator[Batch]:
    """Yields this rank's share of the samples.

    All ranks get as many batches of one shape, padded with ignored labels.
    """
    for first in range(dp_rank * micro_batch_size, len(samples) + dp_rank * micro_batch_size, dp * micro_batch_size):
        rows = np.zeros((micro_batch_size, samples.seq_len + 1), dtype=np.int64)
        counted, masked = np.zeros(rows.shape, dtype=bool), samples.keeps_documents_apart
        starts = np.zeros((micro_batch_size, samples.seq_len), dtype=np.int32) if masked else None
        for row, index in enumerate(range(first, min(first + micro_batch_size, len(samples)))):
            rows[row], counted[row] = samples[index], samples.counted(index)
            if starts is not None:
                starts[row] = samples.document_starts(index, rows[row])
        yield Batch.from_rows(rows, micro_batch_size, starts, counted)
