"""Applies an adapter to a rank's tiles: merged into the weights beneath it, or as a LoRA run's first factors."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import torch

from trainer.model.adapter import Adapter
from trainer.model.growth import Weights
from trainer.model.partition import Tile
from trainer.model.spec import factor_name


@dataclass(frozen=True)
class MergedWeights:
    """A base model's weights, with an adapter's changes applied."""

    base: Weights
    adapter: Adapter

    def fill(self, tiles: Iterable[Tile]) -> None:
        self.base.fill(self._unchanged(tiles))

    def _unchanged(self, tiles: Iterable[Tile]) -> Iterator[Tile]:
        """Fills the tiles that the adapter changes, and yields the others."""
        for tile in tiles:
            if tile.name in self.adapter.updates:
                self._fill_updated(tile)
            elif tile.name in self.adapter.replaced:
                self.adapter.tensors.fill([tile])
            else:
                yield tile

    def _fill_updated(self, tile: Tile) -> None:
        """Adds in fp32, so that the result is rounded once."""
        exact = replace(tile, values=torch.empty(tile.values.shape))
        source = self.adapter.tensors if tile.name in self.adapter.replaced else self.base
        source.fill([exact])

        update = self.adapter.updates[tile.name]
        first_row, first_column = tile.offsets
        rows, columns = tile.values.shape
        a = Tile(factor_name(tile.name, "A"), (0, first_column), torch.empty(update.rank, columns))
        b = Tile(factor_name(tile.name, "B"), (first_row, 0), torch.empty(rows, update.rank))
        self.adapter.tensors.fill([a, b])
        tile.values.copy_(exact.values.addmm_(b.values, a.values, alpha=update.scale))


@dataclass(frozen=True)
class ContinuedFactors:
    """First factors that give the same model as `adapter`, for a run whose rank is at least as high.

    The adapter's factors take the first rows of A and the first columns of B. The rest are `fresh`, and add nothing,
    since a fresh B is zero. B makes up for any difference between the adapter's scale and the run's.
    """

    adapter: Adapter
    fresh: Weights
    scale: float

    def fill(self, tiles: Iterable[Tile]) -> None:
        by_a = {factor_name(name, "A"): update for name, update in self.adapter.updates.items()}
        by_b = {factor_name(name, "B"): update for name, update in self.adapter.updates.items()}
        tiles = list(tiles)
        self.fresh.fill(tiles)

        stored_parts = []
        for tile in tiles:
            if tile.name in by_a and tile.offsets[0] < by_a[tile.name].rank:
                stored_parts.append(tile.rows(0, by_a[tile.name].rank - tile.offsets[0]))
            elif tile.name in by_b:  # No layout splits the columns of B.
                stored_parts.append(replace(tile, values=tile.values[:, : by_b[tile.name].rank]))
        self.adapter.tensors.fill(stored_parts)

        for part in stored_parts:
            if part.name in by_b:
                part.values.mul_(by_b[part.name].scale / self.scale)


@dataclass(frozen=True)
class LoraWeights:
    """All that a new LoRA run trains: its factors, and the whole weights of `lora.also_train`."""

    factors: Weights
    whole: Weights
    whole_names: tuple[str, ...]

    def fill(self, tiles: Iterable[Tile]) -> None:
        tiles = list(tiles)
        self.factors.fill(tile for tile in tiles if tile.name not in self.whole_names)
        self.whole.fill(tile for tile in tiles if tile.name in self.whole_names)
