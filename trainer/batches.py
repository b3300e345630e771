"""One data-parallel rank's share of each step, read ahead of time."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch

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

    @classmethod
    def from_rows(
        cls,
        rows: np.ndarray,
        micro_batch_size: int,
        starts: np.ndarray | None = None,
        counted: np.ndarray | None = None,
        sources: np.ndarray | None = None,
    ) -> "Batch":
        """Splits samples of seq_len + 1 tokens into inputs and labels. `counted` marks the tokens that are learned."""
        grouped = rows.reshape(-1, micro_batch_size, rows.shape[1])
        tokens = torch.from_numpy(grouped[..., :-1].copy())
        labels = torch.from_numpy(grouped[..., 1:].copy())
        if counted is not None:
            is_counted = counted[:, 1:].reshape(labels.shape)
            labels.numpy()[~is_counted] = IGNORED
        grouped_starts = None if starts is None else torch.from_numpy(starts).view_as(tokens)
        if sources is None:
            sources = np.zeros(len(rows), dtype=np.int32)
        grouped_sources = torch.from_numpy(sources).view(-1, micro_batch_size)
        return cls(tokens, labels, grouped_sources, starts=grouped_starts)

    @classmethod
    def of_zeros(cls, micro_batches: int, micro_batch_size: int, seq_len: int, masked: bool) -> "Batch":
        samples = micro_batches * micro_batch_size
        starts = np.zeros((samples, seq_len), dtype=np.int32) if masked else None
        return cls.from_rows(np.zeros((samples, seq_len + 1), dtype=np.int64), micro_batch_size, starts)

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
    sources: Callable[[range], np.ndarray] | None = None  # `Corpus.source_indices`, in a mix.
    read_ahead: int = 2

    def __len__(self) -> int:
        return self.steps

    def __iter__(self) -> Iterator[Batch]:
        with self._start_reader() as reader:
            yield from prefetch(lambda index: reader.submit(self._batch, index), range(self.steps), self.read_ahead)

    def _start_reader(self) -> ThreadPoolExecutor:
        if not self.pinned:
            return ThreadPoolExecutor(1, "data")
        # A new thread would pin through the first device, and leave a context on it.
        device_index = torch.accelerator.current_device_index()
        return ThreadPoolExecutor(1, "data", initializer=torch.accelerator.set_device_index, initargs=(device_index,))

    def _batch(self, index: int) -> Batch:
        share = self.global_batch_size // self.dp
        first = self.position + index * self.global_batch_size + self.dp_rank * share
        positions = range(first, first + share)
        try:
            rows = self.read(positions)
            starts = self.starts(positions, rows) if self.starts else None
            counted = self.counted(positions) if self.counted else None
            sources = self.sources(positions) if self.sources else None
            batch = Batch.from_rows(rows, self.micro_batch_size, starts, counted, sources)
        except (InputError, OSError) as error:
            micro_batches = share // self.micro_batch_size
            zeros = Batch.of_zeros(micro_batches, self.micro_batch_size, self.seq_len, masked=bool(self.starts))
            batch = replace(zeros, error=error)
        if self.pinned:
            batch.tokens = batch.tokens.pin_memory()
            batch.labels = batch.labels.pin_memory()
            batch.sources = batch.sources.pin_memory()
        return replace(batch, has_examples=self.has_examples)
