"""The rows of new tokens in the embedding and the head, for people who add a language's tokens."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import torch

from trainer.model.partition import Tile
from trainer.model.shape import ModelShape
from trainer.model.spec import EMBEDDING, HEAD, VOCABULARY_WEIGHTS

_ROWS_AT_ONCE = 2**13
# What a piece weighs, as a multiple of the piece before. With 1 a row is the mean of the pieces, and with 0 it is the
# first piece. A tied weight lies between the two. docs/new-language.md compares these with other rules.
_PIECE_RATIOS = {EMBEDDING: 1.0, HEAD: 0.0}
_TIED_PIECE_RATIO = 0.5


class Weights(Protocol):
    """A source of values for any rectangles of a model's weights."""

    def fill(self, tiles: Iterable[Tile]) -> None: ...


def mean_rows(weights: Weights, shape: ModelShape, rows: int) -> dict[str, torch.Tensor]:
    """Returns the mean of the stored rows of the embedding, and of the head."""
    means = {}
    whole = torch.empty(rows, shape.hidden_size)  # In parts, a checkpoint's tiles would be read many times.
    for name in shape.weights.keys() & set(VOCABULARY_WEIGHTS):
        weights.fill([Tile(name, (0, 0), whole)])
        sums = [block.double().sum(0) for block in whole.split(_ROWS_AT_ONCE)]
        means[name] = torch.stack(sums).sum(0) / rows
    return means


@dataclass(frozen=True)
class GrownWeights:
    """A new token's row is a weighted mean of its old pieces' rows.

    Any other row beyond the stored ones is the mean of all, as in transformers' resize_token_embeddings. So it begins
    no likelier than the old tokens' average.
    """

    stored: Weights
    rows: int
    means: dict[str, torch.Tensor]
    pieces: Mapping[int, Sequence[int]] = field(default_factory=dict)  # By the id of each new token.

    def fill(self, tiles: Iterable[Tile]) -> None:
        tiles = list(tiles)
        self.stored.fill(self._stored_parts(tiles))
        for tile in tiles:
            if tile.name in self.means:
                self._fill_from_pieces(tile)

    def _stored_parts(self, tiles: Iterable[Tile]) -> Iterator[Tile]:
        """Fills the rows beyond the stored ones with the mean, and yields what is left for the stored weights."""
        for tile in tiles:
            if tile.name not in self.means:
                yield tile
                continue
            stored_rows = max(0, self.rows - tile.offsets[0])
            columns = tile.slices[1]
            tile.values[stored_rows:] = self.means[tile.name][columns]
            if stored_rows:
                yield tile.rows(0, stored_rows)

    def _fill_from_pieces(self, tile: Tile) -> None:
        first_row, first_column = tile.offsets
        rows, columns = tile.values.shape
        ids_of_tile = range(first_row, first_row + rows)
        own = {index: pieces for index, pieces in self.pieces.items() if pieces and index in ids_of_tile}
        needed = {piece for pieces in own.values() for piece in pieces}
        old_rows = self._stored_rows(tile.name, needed, first_column, columns)
        is_tied = HEAD not in self.means
        ratio = _TIED_PIECE_RATIO if is_tied else _PIECE_RATIOS[tile.name]
        for index, pieces in own.items():
            shares = ratio ** torch.arange(len(pieces))
            of_pieces = torch.stack([old_rows[piece] for piece in pieces])
            tile.values[index - first_row] = (shares[:, None] * of_pieces).sum(0) / shares.sum()

    def _stored_rows(self, name: str, ids: set[int], first_column: int, columns: int) -> dict[int, torch.Tensor]:
        """Reads some rows, a block at a time. Many ranks of a host may do so at once, so none holds them all."""
        found: dict[int, torch.Tensor] = {}
        for start in range(0, self.rows, _ROWS_AT_ONCE):
            stop = min(start + _ROWS_AT_ONCE, self.rows)
            wanted = ids.intersection(range(start, stop))
            if wanted:
                block = torch.empty(stop - start, columns)
                self.stored.fill([Tile(name, (start, first_column), block)])
                found |= {index: block[index - start].clone() for index in wanted}
        return found
