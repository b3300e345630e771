"""A larger vocabulary than the first weights have, for people who add a language's tokens."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Protocol

import torch

from trainer.model.partition import Tile
from trainer.model.shape import ModelShape
from trainer.model.spec import EMBEDDING, HEAD

_ROWS_AT_ONCE = 2**13


class Weights(Protocol):
    """A source of values for any rectangles of a model's weights."""

    def fill(self, tiles: Iterable[Tile]) -> None: ...


def mean_rows(weights: Weights, shape: ModelShape, rows: int) -> dict[str, torch.Tensor]:
    """Returns the mean of the stored rows of the embedding, and of the head."""
    means = {}
    whole = torch.empty(rows, shape.hidden_size)  # In parts, a checkpoint's tiles would be read many times.
    for name in shape.weights.keys() & {EMBEDDING, HEAD}:
        weights.fill([Tile(name, (0, 0), whole)])
        sums = [block.double().sum(0) for block in whole.split(_ROWS_AT_ONCE)]
        means[name] = torch.stack(sums).sum(0) / rows
    return means


@dataclass(frozen=True)
class GrownWeights:
    """Each new row is the mean of the stored ones, so no new token begins likelier than the old ones' average.

    transformers' resize_token_embeddings adds noise of 0.00003 standard deviations to that. We leave it out.
    """

    stored: Weights
    rows: int
    means: dict[str, torch.Tensor]

    def fill(self, tiles: Iterable[Tile]) -> None:
        self.stored.fill(self._stored_parts(tiles))

    def _stored_parts(self, tiles: Iterable[Tile]) -> Iterator[Tile]:
        """Fills the tiles' new rows, and yields what is left for the stored weights to fill."""
        for tile in tiles:
            if tile.name not in self.means:
                yield tile
                continue
            stored_rows = max(0, self.rows - tile.offsets[0])
            columns = tile.slices[1]
            tile.values[stored_rows:] = self.means[tile.name][columns]
            if stored_rows:
                yield tile.rows(0, stored_rows)
