"""The first weights of a run: seeded, or from Hugging Face files. Either way a rank makes only its own tiles."""

import itertools
import zlib
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from safetensors import SafetensorError, safe_open

from trainer.errors import InputError
from trainer.model.partition import Tile
from trainer.model.shape import INDEX_FILE, ModelShape
from trainer.util.textfile import read_json_object

_CELL = 128


class SeededWeights:
    """Random weights that do not depend on the layout. Each is a grid of square cells, with a stream for each cell."""

    def __init__(self, shape: ModelShape, seed: int) -> None:
        self.deviation = shape.initializer_range
        self.seed = seed
        self.ones = {name for name, weight in shape.weights.items() if weight.init == "ones"}

    def fill(self, tiles: Iterable[Tile]) -> None:
        for tile in tiles:
            if tile.name in self.ones:
                tile.values.fill_(1.0)
                continue
            rows, columns = tile.slices
            target = tile.values.numpy()
            for row, column in itertools.product(_cell_starts(rows), _cell_starts(columns)):
                stream = np.random.default_rng([zlib.crc32(tile.name.encode()), row, column, self.seed])
                cell = stream.standard_normal((_CELL, _CELL), dtype=np.float32) * np.float32(self.deviation)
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

    def __init__(self, shape: ModelShape, folder: Path) -> None:
        self.files: dict[str, Path] = {}
        found: dict[str, tuple[int, ...]] = {}
        for path in _weight_files(folder):
            try:
                with safe_open(path, "pt") as weights:
                    for name in weights.keys():  # noqa: SIM118
                        self.files[name], found[name] = path, tuple(weights.get_slice(name).get_shape())
            except (SafetensorError, OSError) as error:
                raise InputError(f"Cannot read {path}: {error}. Was its download cut short?") from error
        for name, size in shape.weight_shapes().items():
            if found.get(name) != size:
                has = f"has the shape {list(found[name])}" if name in found else "is missing"
                raise InputError(f"{name} {has} in {folder}, but the model needs it as {list(size)}.")

    def fill(self, tiles: Iterable[Tile]) -> None:
        for tile in tiles:
            with safe_open(self.files[tile.name], "pt") as weights:
                tile.values.copy_(weights.get_slice(tile.name)[tile.slices])


def _weight_files(folder: Path) -> list[Path]:
    if (folder / INDEX_FILE).exists():
        return [folder / name for name in sorted(set(read_json_object(folder / INDEX_FILE)["weight_map"].values()))]
    if files := sorted(folder.glob("*.safetensors")):
        return files
    raise InputError(f"{folder} holds no .safetensors weights. transformers' save_pretrained converts other formats.")
