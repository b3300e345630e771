"""The first weights of a run: seeded, or from Hugging Face files. Either way a rank makes only its own tiles."""

import itertools
import math
import zlib
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np

from trainer.errors import InputError
from trainer.model.partition import Tile
from trainer.model.shape import ModelShape
from trainer.model.spec import EMBEDDING, HEAD, WeightSpec
from trainer.model.weight_files import StoredTensor, match_tensors, read_slices

_ROWS_COMPARED = 2**12
_CELL = 128


class SeededWeights:
    """Random weights that do not depend on the layout. Each is a grid of square cells, with a stream for each cell."""

    def __init__(self, shape: ModelShape, seed: int, *, scaled: bool) -> None:
        """With `scaled`, the weights that add to the residual stream are smaller, by the root of their number."""
        self.shape = shape
        self.seed = seed
        self.scaled = scaled

    def fill(self, tiles: Iterable[Tile]) -> None:
        table = self.shape.weights | self.shape.trained
        for tile in tiles:
            weight = table[tile.name]
            if weight.init == "ones":
                tile.values.fill_(1.0)
            elif weight.init == "zeros":
                tile.values.fill_(0.0)
            else:
                self._fill_at_random(tile, weight)

    def _fill_at_random(self, tile: Tile, weight: WeightSpec) -> None:
        rows, columns = tile.slices
        target = tile.values.numpy()
        for row, column in itertools.product(_cell_starts(rows), _cell_starts(columns)):
            from_rows, to_rows = _overlap(row, rows)
            from_columns, to_columns = _overlap(column, columns)
            target[to_rows, to_columns] = self._cell(weight, row, column)[from_rows, from_columns]

    def _cell(self, weight: WeightSpec, row: int, column: int) -> np.ndarray:
        """Draws the cell that begins at this row and column of a weight."""
        stream = np.random.default_rng([zlib.crc32(weight.name.encode()), row, column, self.seed])
        if weight.init == "uniform":
            bound = weight.shape[1] ** -0.5  # PEFT's bound, which is that of PyTorch's linear layers.
            return stream.uniform(-bound, bound, (_CELL, _CELL)).astype(np.float32)
        deviation = self.shape.initializer_range
        if self.scaled and weight.init == "residual":
            deviation /= math.sqrt(2 * self.shape.num_hidden_layers)
        return stream.standard_normal((_CELL, _CELL), dtype=np.float32) * np.float32(deviation)


def _cell_starts(span: slice) -> range:
    return range(span.start - span.start % _CELL, span.stop, _CELL)


def _overlap(cell_start: int, span: slice) -> tuple[slice, slice]:
    """Returns the shared indices, counted from the cell's start and from the span's."""
    start = max(cell_start, span.start)
    stop = min(cell_start + _CELL, span.stop)
    return slice(start - cell_start, stop - cell_start), slice(start - span.start, stop - span.start)


class PretrainedWeights:
    """A Hugging Face folder of safetensors files. Pickled `.bin` weights are not read: they can run code."""

    def __init__(
        self, shape: ModelShape, folder: Path, may_grow: bool = False, on_progress: Callable[[], None] = lambda: None
    ) -> None:
        """Accounts for every stored tensor. With `may_grow`, their `vocab_size` may be less than the model's."""
        copies = match_tensors(shape, folder, may_grow)
        self.folder = folder
        self.tensors = {name: of_weight[0] for name, of_weight in copies.items()}
        self.vocab_size = self.tensors[EMBEDDING].shape[0]
        for first, *others in copies.values():
            for other in others:
                _require_equal(first, other, on_progress)

    def fill(self, tiles: Iterable[Tile]) -> None:
        for tile in tiles:
            tile.values.copy_(read_slices(self.tensors[tile.name], tile.slices))


def _require_equal(first: StoredTensor, other: StoredTensor, on_progress: Callable[[], None]) -> None:
    """Compares two stored copies of a weight, some rows at a time."""
    for start in range(0, first.shape[0], _ROWS_COMPARED):
        stop = min(start + _ROWS_COMPARED, first.shape[0])
        rows = (slice(start, stop),)
        if not read_slices(first, rows).double().equal(read_slices(other, rows).double()):
            raise InputError(_why_copies_conflict(first, other))
        on_progress()


def _why_copies_conflict(first: StoredTensor, other: StoredTensor) -> str:
    difference = f"{other.name} in {other.file} differs from {first.name} in {first.file.name}"
    if other.name == HEAD and first.name != HEAD:
        return (
            f"{difference}, but tie_word_embeddings makes them one weight. "
            "To use both, set model.overrides.tie_word_embeddings=false."
        )
    return f"{difference}, but they are one weight. Remove one."
