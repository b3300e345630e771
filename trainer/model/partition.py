"""Which rectangles of the Hugging Face weights each rank holds.

Initialising, importing, saving and loading all go through this one map, so they agree on every layout and backend.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from trainer.model.shape import ModelShape
from trainer.model.spec import WeightSpec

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


@dataclass(frozen=True)
class _Share:
    """A rank's part of one weight. `shape` includes any padding beyond the weight's last row."""

    offsets: tuple[int, ...]
    shape: tuple[int, ...]
    copies: int
    copy_index: int


@dataclass(frozen=True)
class Partition:
    """One rank's place in its tensor-parallel group."""

    shape: ModelShape
    tp: int = 1
    rank: int = 0
    # Which share of the query heads the rank computes. It differs from `rank` where KV replicas are not neighbours.
    head_rank: int = 0

    @property
    def kv_copies(self) -> int:
        """How many ranks hold each KV head."""
        return max(1, self.tp // self.shape.num_key_value_heads)

    @property
    def query_width(self) -> int:
        return self.shape.num_attention_heads * self.shape.head_dim // self.tp

    @property
    def kv_width(self) -> int:
        return self.shape.num_key_value_heads * self.shape.head_dim * self.kv_copies // self.tp

    @property
    def vocab_rows(self) -> int:
        """The rows of each rank's embedding. Where tp does not divide the vocabulary, the last rows are padding."""
        return math.ceil(self.shape.vocab_size / self.tp)

    @property
    def vocab_ids(self) -> range:
        """The token ids whose rows this rank holds."""
        first = self.rank * self.vocab_rows
        return range(first, min(first + self.vocab_rows, self.shape.vocab_size))

    def local_shape(self, parameter: str) -> tuple[int, ...]:
        """Returns the shape that a parameter of `Llama` has on this rank."""
        shapes = [self._share(weight).shape for weight in self.shape.weights_in(parameter)]
        rows = sum(shape[0] for shape in shapes)
        return rows, *shapes[0][1:]

    def tiles(self, parameter: str, values: "torch.Tensor", first_row: int = 0) -> Iterator[Tile]:
        """Splits `values`, the rows from `first_row` on of a parameter of `Llama`. Padding belongs to no tile."""
        position = -first_row  # Where the weight starts in `values`.
        for weight in self.shape.weights_in(parameter):
            share = self._share(weight)
            rows = min(share.shape[0], weight.shape[0] - share.offsets[0])
            start = max(position, 0)
            stop = min(position + rows, len(values))
            if start < stop:
                offsets = (share.offsets[0] + start - position, *share.offsets[1:])
                yield Tile(weight.name, offsets, values[start:stop], share.copies, share.copy_index == 0)
            position += share.shape[0]

    def _share(self, weight: WeightSpec) -> _Share:
        offsets = [0] * len(weight.shape)
        shape = list(weight.shape)
        split = weight.split
        if split is None:
            return _Share(tuple(offsets), tuple(shape), copies=self.tp, copy_index=self.rank)

        copies = self.kv_copies if split.by == "KV heads" else 1  # How many ranks hold each part.
        # This rank's place in the order of the parts and their copies.
        place = self.head_rank if split.by in ("query heads", "KV heads") else self.rank
        part_index, copy_index = divmod(place, copies)
        part_size = math.ceil(weight.shape[split.dim] * copies / self.tp)
        offsets[split.dim] = part_index * part_size
        shape[split.dim] = part_size
        return _Share(tuple(offsets), tuple(shape), copies, copy_index)
