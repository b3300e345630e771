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
from trainer.model.spec import EMBEDDING, HEAD
from trainer.model.weight_files import StoredTensor, match_tensors, read_slices

_ROWS_COMPARED = 2**12
_CELL = 128


class SeededWeights:
    """Random weights that do not depend on the layout. Each is a grid of square cells, with a stream for each cell."""

    def __init__(self, shape: ModelShape, seed: int, *, scaled: bool) -> None:
        self.deviation = shape.initializer_range
        residual = (name for name, weight in shape.weights.items() if scaled and weight.init == "residual")
        self.deviations = dict.fromkeys(residual, self.deviation / math.sqrt(2 * shape.num_hidden_layers))
        self.seed = seed
        self.ones, self.zeros = (
            {name for name in shape.trained if shape.trained[name].init == i} for i in ("ones", "zeros")
        )
        # PEFT's bounds, which are those of PyTorch's linear layers.
        self.bounds = {name: each.shape[1] ** -0.5 for name, each in shape.trained.items() if each.init == "uniform"}

    def fill(self, tiles: Iterable[Tile]) -> None:
        for tile in tiles:
            if tile.name in self.ones or tile.name in self.zeros:
                tile.values.fill_(float(tile.name in self.ones))
                continue
            rows, columns = tile.slices
            target, deviation = tile.values.numpy(), np.float32(self.deviations.get(tile.name, self.deviation))
            for row, column in itertools.product(_cell_starts(rows), _cell_starts(columns)):
                stream = np.random.default_rng([zlib.crc32(tile.name.encode()), row, column, self.seed])
                if bound := self.bounds.get(tile.name):
                    cell = stream.uniform(-bound, bound, (_CELL, _CELL)).astype(np.float32)
                else:
                    cell = stream.standard_normal((_CELL, _CELL), dtype=np.float32) * deviation
                (from_rows, to_rows), (from_columns, to_columns) = _overlap(row, rows), _overlap(column, columns)
                target[to_rows, to_columns] = cell[from_rows, from_columns]


def _cell_starts(span: slice) -> range:
    return range(span.start - span.start % _CELL, span.stop, _CELL)


def _overlap(cell_start: int, span: slice) -> tuple[slice, slice]:
    """Returns the shared indices, counted from the cell's start and from the span's."""
    start, stop = max(cell_start, span.start), min(cell_start + _CELL, span.stop)
    return slice(start - cell_start, stop - cell_start), slice(start - span.start, stop - span.start)


class PretrainedWeights:
    """A Hugging Face folder of safetensors files. Pickled `.bin` weights are not read: they can run code."""

    def __init__(
        self, shape: ModelShape, folder: Path, may_grow: bool = False, on_progress: Callable[[], None] = lambda: None
    ) -> None:
        """Accounts for every stored tensor. With `may_grow`, their `vocab_size` may be less than the model's."""
        copies = match_tensors(shape, folder, may_grow)
        self.folder, self.vocab_size = folder, copies[EMBEDDING][0].shape[0]
        self.tensors = {name: first for name, (first, *_) in copies.items()}
        for first, *others in copies.values():
            for other in others:
                _require_equal(first, other, on_progress)

    def fill(self, tiles: Iterable[Tile]) -> None:
        for tile in tiles:
            tile.values.copy_(read_slices(self.tensors[tile.name], tile.slices))


def _require_equal(first: StoredTensor, other: StoredTensor, on_progress: Callable[[], None]) -> None:
    for start in range(0, first.shape[0], _ROWS_COMPARED):
        rows = (slice(start, min(start + _ROWS_COMPARED, first.shape[0])),)
        if not read_slices(first, rows).double().equal(read_slices(other, rows).double()):
            tied = other.name == HEAD != first.name
            advice = "To use both, set model.overrides.tie_word_embeddings=false." if tied else "Remove one."
            raise InputError(
                f"{other.name} in {other.file} differs from {first.name} in {first.file.name}, but "
                f"{'tie_word_embeddings makes them' if tied else 'they are'} one weight. {advice}"
            )
        on_progress()
