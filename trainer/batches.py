"""One data-parallel rank's share of each step, read ahead of time."""

import functools
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch

from trainer.data.samples import Sample
from trainer.errors import InputError
from trainer.model.ops import IGNORED
from trainer.util.prefetch import prefetch


class MicroBatch(NamedTuple):
    """The samples of one forward pass. `Batch` describes the fields, which here lack its first dimension."""

    tokens: torch.Tensor
    labels: torch.Tensor
    starts: np.ndarray | None
    sources: torch.Tensor | None = None  # Only training needs them.
    slots: np.ndarray | None = None  # In an evaluation: for each label, the number of the sum that takes its loss.


@dataclass
class Batch:
    """One rank's share of a step. The tensors are [micro-batches, micro_batch_size, seq_len], on the host."""

    tokens: torch.Tensor
    labels: torch.Tensor
    sources: torch.Tensor  # [micro-batches, micro_batch_size]: the index of each sample's source in the mix.
    error: Exception | None = None  # Why it could not be read. It then holds zeros.
    starts: torch.Tensor | None = None  # With a document mask: where in its sample each token's document begins.
    has_examples: bool = False  # Whether its phase has any, on whichever rank. Then each step counts other labels.
    is_given_up: bool = False  # A stop has ended the wait for it. That holds on all ranks, and none may train on it.

    @classmethod
    def of(cls, samples: Sequence[Sample], micro_batch_size: int) -> "Batch":
        """Splits samples of seq_len + 1 tokens into inputs and labels."""
        rows = np.array([sample.ids for sample in samples], dtype=np.int64)
        tokens = rows[:, :-1].copy()
        labels = rows[:, 1:].copy()
        for row, sample in zip(labels, samples, strict=True):
            if sample.loss_mask is not None:
                row[~sample.loss_mask[1:]] = IGNORED
        sources = np.array([sample.source_index for sample in samples], dtype=np.int32)
        all_starts = [sample.starts for sample in samples if sample.starts is not None]

        def grouped(by_sample: np.ndarray) -> torch.Tensor:
            return torch.from_numpy(by_sample).unflatten(0, (-1, micro_batch_size))

        starts = grouped(np.array(all_starts, dtype=np.int32)) if all_starts else None
        return cls(grouped(tokens), grouped(labels), grouped(sources), starts=starts)

    @classmethod
    def of_zeros(cls, micro_batches: int, micro_batch_size: int, seq_len: int, masked: bool) -> "Batch":
        sample = Sample.of_zeros(seq_len, masked)
        count = micro_batches * micro_batch_size
        return cls.of([sample] * count, micro_batch_size)

    def __getitem__(self, number: int) -> MicroBatch:
        starts = None if self.starts is None else self.starts[number].numpy()
        return MicroBatch(self.tokens[number], self.labels[number], starts, self.sources[number])

    @property
    def attended(self) -> float:
        """The share of the earlier tokens in its sample that a token attends to, over all tokens."""
        if self.starts is None:
            return 1.0
        mean_keys = (self.starts.shape[-1] + 1) / 2  # With no mask.
        mean_hidden_keys = float(self.starts.numpy().mean())
        return 1 - mean_hidden_keys / mean_keys

    @property
    def counted_tokens(self) -> int:
        return int(np.count_nonzero(self.labels.numpy() != IGNORED))


@dataclass(kw_only=True)
class TrainingBatches:
    """This rank's batches for `steps` steps, from the sample at `position` on. A thread reads ahead.

    A batch that cannot be read carries its error and does not raise it, so that all ranks can stop together.
    """

    read: Callable[[int], Sample]  # It takes a position.
    position: int
    steps: int
    global_batch_size: int
    micro_batch_size: int
    dp_rank: int
    dp: int
    seq_len: int
    masked: bool  # Whether the samples have a document mask.
    has_examples: bool
    pinned: bool  # Whether each batch is put into pinned memory.
    read_ahead: int = 2

    def __len__(self) -> int:
        return self.steps

    def __iter__(self) -> Iterator[Batch]:
        with self._start_reader() as reader:
            indices = range(self.steps)
            yield from prefetch(lambda index: reader.submit(self._read_batch, index), indices, self.read_ahead)

    def _start_reader(self) -> ThreadPoolExecutor:
        if not self.pinned:
            return ThreadPoolExecutor(1, "data")
        # A new thread would pin through the first device, and leave a context on it.
        device_index = torch.accelerator.current_device_index()
        return ThreadPoolExecutor(1, "data", initializer=torch.accelerator.set_device_index, initargs=(device_index,))

    def _read_batch(self, index: int) -> Batch:
        try:
            return self.batch_of([read() for read in self.reads_of(index)])
        except (InputError, OSError) as error:
            return self.batch_of(error)

    def reads_of(self, index: int) -> list[Callable[[], Sample]]:
        """Returns a function for each sample of a batch, which reads it."""
        first = self.position + index * self.global_batch_size + self.dp_rank * self._share
        return [functools.partial(self.read, position) for position in range(first, first + self._share)]

    def batch_of(self, outcome: Sequence[Sample] | Exception) -> Batch:
        """Makes the batch from its samples, or from the error that has kept them from being read."""
        if isinstance(outcome, Exception):
            micro_batches = self._share // self.micro_batch_size
            batch = Batch.of_zeros(micro_batches, self.micro_batch_size, self.seq_len, self.masked)
            batch.error = outcome
        else:
            batch = Batch.of(outcome, self.micro_batch_size)
        if self.pinned:
            batch.tokens = batch.tokens.pin_memory()
            batch.labels = batch.labels.pin_memory()
            batch.sources = batch.sources.pin_memory()
        return replace(batch, has_examples=self.has_examples)

    @property
    def _share(self) -> int:
        return self.global_batch_size // self.dp
