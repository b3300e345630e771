"""A source as samples of one length: text is cut into them, and examples are packed."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from trainer.data.boundaries import Boundaries
from trainer.data.packing import Packing, Packs
from trainer.data.source import Source
from trainer.errors import InputError
from trainer.util.background import map_in_background

READER_THREADS = 64  # For each reader of samples from S3. With 150 ms a request, they make 400 requests a second.


class Sample(NamedTuple):
    """All that training needs of one sample."""

    ids: np.ndarray  # It has seq_len + 1.
    loss_mask: np.ndarray | None  # None where all of them count.
    starts: np.ndarray | None  # With a document mask: where in the sample each input's document begins.
    source_index: int = 0  # In the mix that it was drawn from.

    @classmethod
    def of_zeros(cls, seq_len: int, masked: bool) -> "Sample":
        ids = np.zeros(seq_len + 1, dtype=np.int64)
        starts = np.zeros(seq_len, dtype=np.int32) if masked else None
        return cls(ids, loss_mask=None, starts=starts)

    @property
    def counted(self) -> np.ndarray:
        """Whether each id counts in the loss, as the label of the one before."""
        return np.ones(len(self.ids), dtype=bool) if self.loss_mask is None else self.loss_mask


@dataclass(frozen=True)
class Samples:
    """A source cut into samples. Sample i is the seq_len + 1 tokens from i * seq_len."""

    source: Source
    indices: range
    seq_len: int
    vocab_size: int
    tokens: range  # The part of the source that they come from.
    boundaries: Boundaries | None = None  # With a document mask.
    given_name: str | None = None

    @classmethod
    def of(cls, source: Source, seq_len: int, vocab_size: int) -> "Samples":
        if source.length <= seq_len:
            raise InputError(f"{source.name} has {source.length} tokens, too few for data.seq_len={seq_len}.")
        source.check_vocabulary(vocab_size)
        count = (source.length - 1) // seq_len
        return cls(source, range(count), seq_len, vocab_size, tokens=range(source.length))

    @property
    def name(self) -> str:
        return self.given_name or self.source.name

    def __len__(self) -> int:
        return len(self.indices)

    def read(self, index: int, source_index: int = 0) -> Sample:
        ids = self[index]
        starts = self.document_starts(index, ids) if self.keeps_documents_apart else None
        loss_mask = self.counted(index) if self.source.has_masks else None
        return Sample(ids, loss_mask, starts, source_index)

    def read_all(self, indices: Iterable[int]) -> Iterator[Sample]:
        """Yields these samples in order. From S3, it reads ahead."""
        return map_in_background(self.read, indices, READER_THREADS if self.source.stream.is_in_s3 else 1)

    def __getitem__(self, index: int) -> np.ndarray:
        start = self.offset(index)
        tokens = self.source.read(start, start + self.seq_len + 1)
        # On an accelerator a bad id would be a crash with no explanation, or silently wrong.
        self.source.check_ids(tokens, self.vocab_size)
        return tokens

    def counted(self, index: int) -> np.ndarray:
        """Returns whether each of a sample's tokens counts in the loss, as the label of the one before."""
        if not self.source.has_masks:
            return np.ones(self.seq_len + 1, dtype=bool)
        start = self.offset(index)
        return self.source.counted(start, start + self.seq_len + 1)

    def offset(self, index: int) -> int:
        """Returns where a sample begins in the source."""
        return self.indices[index] * self.seq_len

    @property
    def keeps_documents_apart(self) -> bool:
        return self.boundaries is not None

    def document_starts(self, index: int, ids: np.ndarray) -> np.ndarray:
        """Returns where in this sample each token's document begins. `ids` are the sample's."""
        assert self.boundaries
        begins = self.boundaries.find(self.offset(index), ids[:-1])
        return np.maximum.accumulate(begins * np.arange(self.seq_len, dtype=np.int32))

    def part(self, start: int | None, stop: int | None) -> "Samples":
        return replace(self, indices=self.indices[start:stop])


@dataclass(frozen=True)
class PackedSamples(Samples):
    """Each sample holds whole examples, and then zeros that do not count."""

    packs: Packs = field(kw_only=True)
    document_mask: bool = False

    def __getitem__(self, index: int) -> np.ndarray:
        tokens = self._joined(index, self.source.read, np.int64)
        self.source.check_ids(tokens, self.vocab_size)
        return tokens

    def counted(self, index: int) -> np.ndarray:
        def counted(start: int, stop: int) -> np.ndarray:  # Nothing of an example comes before its first token.
            return np.append(False, self.source.counted(start, stop)[1:])

        return self._joined(index, counted, bool)

    def offset(self, index: int) -> int:
        first_start, _ = self.packs[self.indices[index]][0]
        return first_start

    @property
    def keeps_documents_apart(self) -> bool:
        return self.document_mask

    def document_starts(self, index: int, ids: np.ndarray) -> np.ndarray:
        ends = np.cumsum([stop - start for start, stop in self.packs[self.indices[index]]])
        starts = np.zeros(self.seq_len + 2, dtype=np.int32)
        starts[ends] = ends
        return np.maximum.accumulate(starts[: self.seq_len])

    def describe(self) -> str:
        room = len(self.packs) * (self.seq_len + 1)
        padding = 1 - self.packs.lengths.sum() / room
        packed = f"{len(self.packs.lengths):,} examples of {self.name} fill {len(self.packs):,} samples"
        return f"{packed}, with {padding:.1%} padding."

    def _joined(self, index: int, read: Callable[[int, int], np.ndarray], dtype: type) -> np.ndarray:
        """Joins what `read` gives for each example of a sample, and fills the rest with zeros."""
        examples = self.packs[self.indices[index]]
        values = np.concatenate(self.source.stream.read_each(lambda bounds: read(*bounds), examples))
        return np.pad(values.astype(dtype), (0, self.seq_len + 1 - len(values)))


def open_samples(source: Source, tokens: range, seq_len: int, vocab_size: int, packing: Packing) -> Samples:
    """Returns the samples in a part of a source: all of it, or what lies before or after its held-out cut."""
    use = _use_of(tokens, source)
    if source.has_examples:
        return _packed_samples(source, tokens, seq_len, vocab_size, packing, use)

    whole = Samples.of(source, seq_len, vocab_size)
    samples = whole.part(math.ceil(Fraction(tokens.start, seq_len)), tokens.stop // seq_len)
    if not samples:
        raise InputError(f"data.val_fraction leaves {source.name} no sample of {seq_len} tokens to {use}.")
    return replace(samples, tokens=tokens)


def _use_of(tokens: range, source: Source) -> str:
    """Returns the verb with which messages say what a part of a source is for."""
    if len(tokens) == source.length:
        return "read"
    return "hold out" if tokens.start else "train on"


def _packed_samples(
    source: Source, tokens: range, seq_len: int, vocab_size: int, packing: Packing, use: str
) -> Samples:
    source.check_vocabulary(vocab_size)
    starts, lengths = source.stream.examples()
    if not len(starts):
        raise InputError(f"{source.name}: Its masks count no token, which leaves no example to {use}.")
    first, stop = np.searchsorted(starts, [tokens.start, tokens.stop])
    part = slice(first, stop)
    if not len(starts[part]):
        raise InputError(f"{source.name}: data.val_fraction leaves no example to {use}.")
    packs = Packs.of(source, starts[part], lengths[part], seq_len + 1, packing)
    if not packs:
        raise InputError(
            f"The examples to {use} in {source.name} are all too long for data.seq_len={seq_len}. "
            f"The shortest has {lengths[part].min():,} tokens."
        )
    return PackedSamples(source, range(len(packs)), seq_len, vocab_size, tokens, packs=packs)
