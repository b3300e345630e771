"""Which rectangles of the Hugging Face weights each rank holds.

Initialising, importing, saving and loading all go through this one map, so they agree on every layout and backend.
"""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple

from trainer.model.shape import ModelShape
from trainer.model.spec import COLUMNS, EMBEDDING, ROWS, WeightSpec

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True)
class Tile:
    """A rectangle of one whole weight. `values` is a view of the rank's own memory."""

    name: str
    offsets: tuple[int, ...]
    values: "torch.Tensor"
    copies: int = 1  # How many ranks hold this rectangle.
    first_copy: bool = True  # Whether this rank is the first of them, which saves it.

    @property
    def slices(self) -> tuple[slice, ...]:
        """The tile's place in the whole weight."""
        return tuple(slice(start, start + size) for start, size in zip(self.offsets, self.values.shape, strict=True))

    def rows(self, start: int, stop: int) -> "Tile":
        """Returns a part of the tile. The rows are counted from the tile's first."""
        offsets = (self.offsets[0] + start, *self.offsets[1:])
        return replace(self, offsets=offsets, values=self.values[start:stop])


class Stretch(NamedTuple):
    """A rank's part of the heads, features, token ids or rows that several ranks share out."""

    held: range  # Those of the model that the rank has. It may be empty.
    size: int  # How many the rank has room for, which is the same on all ranks. Padding follows those that are held.


@dataclass(frozen=True)
class _Share:
    """A rank's part of one weight."""

    offsets: tuple[int, ...]
    shape: tuple[int, ...]  # Without padding.
    padded_shape: tuple[int, ...]
    copies: int
    copy_index: int


@dataclass(frozen=True)
class Partition:
    """One rank's place in its tensor-parallel group, and in its pipeline.

    Where `tp` does not divide the heads, the features or the vocabulary, ranks fill up their parts with padding. That
    is zero, gets no gradient, and belongs to no tile.
    """

    shape: ModelShape
    tp: int = 1
    rank: int = 0
    # Which share of the query heads the rank computes. It differs from `rank` where KV replicas are not neighbours.
    head_rank: int = 0
    pp: int = 1
    pp_rank: int = 0

    @functools.cached_property
    def kv_copies(self) -> int:
        """How many ranks hold each KV head, and share out the query heads that attend to it."""
        most = self.tp // self.shape.num_key_value_heads
        return max((copies for copies in range(1, most + 1) if self.tp % copies == 0), default=1)

    @property
    def kv_part(self) -> int:
        """The number of this rank's part of the KV heads. Ranks with the same number hold copies."""
        return self.head_rank // self.kv_copies

    @property
    def query_heads(self) -> int:
        """The query heads that each rank computes, with padding."""
        return self._query_heads.size

    @property
    def real_query_heads(self) -> int:
        """How many of this rank's query heads are the model's. They come first."""
        return len(self._query_heads.held)

    @property
    def padded_heads(self) -> int:
        """How many query heads all ranks together compute beyond the model's."""
        return self.query_heads * self.tp - self.shape.num_attention_heads

    @property
    def query_width(self) -> int:
        return self.query_heads * self.shape.head_dim

    @property
    def kv_width(self) -> int:
        return self._kv_heads.size * self.shape.head_dim

    @property
    def vocab_rows(self) -> int:
        """The rows of each rank's embedding, with padding."""
        return self._vocabulary.size

    @property
    def vocab_ids(self) -> range:
        """The token ids whose rows this rank holds."""
        return self._vocabulary.held

    @property
    def copies_embedding(self) -> bool:
        """Whether the pipeline's last rank has a copy of the first one's embedding, because the head is tied to it."""
        return self.pp > 1 and self.shape.tie_word_embeddings

    def local_shape(self, parameter: str) -> tuple[int, ...]:
        """Returns the shape that a parameter of `Llama` has on this rank."""
        shapes = [self._share(weight).padded_shape for weight in self.shape.weights_in(parameter)]
        rows = sum(shape[0] for shape in shapes)
        return rows, *shapes[0][1:]

    def stretch(self, weight: WeightSpec) -> Stretch:
        """Returns this rank's rows or columns of a weight that tensor parallelism splits."""
        assert weight.split
        if weight.split.by in ("vocabulary", "features"):
            return part_of(weight.split_size, self.tp, self.rank)
        heads = self._query_heads if weight.split.by == "query heads" else self._kv_heads
        width = self.shape.head_dim
        return Stretch(range(heads.held.start * width, heads.held.stop * width), heads.size * width)

    def first_copied_row(self, parameter: str) -> int | None:
        """Returns the row of a parameter from which on it holds KV heads that other ranks hold too, if it has any."""
        if self.kv_copies == 1:
            return None
        row = 0
        for weight in self.shape.weights_in(parameter):
            if weight.split and weight.split.by == "KV heads":
                return row
            row += self._share(weight).padded_shape[0]
        return None

    def tiles(self, parameter: str, values: "torch.Tensor", first_row: int = 0) -> Iterator[Tile]:
        """Splits `values`, the rows from `first_row` on of a parameter of `Llama`. Padding belongs to no tile.

        `values` may also be a vector with one number for each of those rows.
        """
        position = -first_row  # Where the weight starts in `values`.
        for weight in self.shape.weights_in(parameter):
            share = self._share(weight)
            start = max(position, 0)
            stop = min(position + share.shape[ROWS], len(values))
            if start < stop and all(share.shape):
                part = values[start:stop]
                if values.ndim == 2 and share.shape[COLUMNS] < share.padded_shape[COLUMNS]:
                    part = part[:, : share.shape[COLUMNS]]
                offsets = (share.offsets[0] + start - position, *share.offsets[1:])
                yield Tile(weight.name, offsets, part, share.copies, share.copy_index == 0)
            position += share.padded_shape[ROWS]

    @functools.cached_property
    def _vocabulary(self) -> Stretch:
        return part_of(self.shape.vocab_size, self.tp, self.rank)

    @functools.cached_property
    def _kv_heads(self) -> Stretch:
        return part_of(self.shape.num_key_value_heads, self.tp // self.kv_copies, self.kv_part)

    @functools.cached_property
    def _query_heads(self) -> Stretch:
        """The ranks that hold the same KV heads share out the query heads that attend to those."""
        group = self.shape.num_attention_heads // self.shape.num_key_value_heads
        kv_heads = self._kv_heads
        size = math.ceil(kv_heads.size * group / self.kv_copies)
        first = kv_heads.held.start * group + self.head_rank % self.kv_copies * size
        stop = min(first + size, kv_heads.held.stop * group)
        return Stretch(range(first, stop), size)

    def _share(self, weight: WeightSpec) -> _Share:
        offsets = [0] * len(weight.shape)
        split = weight.split
        if split is None:
            return _Share(tuple(offsets), weight.shape, weight.shape, copies=self.tp, copy_index=self.rank)

        stretch = self.stretch(weight)
        shape = list(weight.shape)
        padded_shape = list(weight.shape)
        offsets[split.dim] = stretch.held.start
        shape[split.dim] = len(stretch.held)
        padded_shape[split.dim] = stretch.size
        return _Share(tuple(offsets), tuple(shape), tuple(padded_shape), *self._copies_of(weight))

    def _copies_of(self, weight: WeightSpec) -> tuple[int, int]:
        """Returns how many ranks hold this rank's part of a weight that is split, and this rank's place among them."""
        if weight.split and weight.split.by == "KV heads":
            return self.kv_copies, self.head_rank % self.kv_copies
        if weight.name == EMBEDDING and self.copies_embedding:
            return 2, 0 if self.pp_rank == 0 else 1
        return 1, 0


def part_of(count: int, parts: int, number: int) -> Stretch:
    """Cuts `count` things into parts of one size, and returns one part. The last parts may be short or empty."""
    size = math.ceil(count / parts)
    first = number * size
    return Stretch(range(first, min(first + size, count)), size)
