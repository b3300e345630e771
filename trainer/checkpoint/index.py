"""A checkpoint's index, `.metadata`: where each tile lies in its tensor, and in which file. DCP defines its form."""

import io
import math
import pickle
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.distributed.checkpoint.filesystem import CURRENT_DCP_VERSION, _StorageInfo
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    Metadata,
    MetadataIndex,
    StorageMeta,
    TensorProperties,
    TensorStorageMetadata,
)

from trainer.checkpoint.manifest import DamagedError
from trainer.storage.ranges import Range

METADATA = ".metadata"
Shape = tuple[int, ...]
Entry = tuple[str, Shape, Shape, int, int]  # A tile's tensor, offsets and sizes, and its start and length in a file.


def dump_index(entries: Mapping[str, Sequence[Entry]], shapes: Mapping[str, Shape], save_id: str) -> bytes:
    """Returns the index for these entries of each file. DCP's own planner takes minutes for it on 2,048 ranks."""
    tensors = {
        name: TensorStorageMetadata(TensorProperties(torch.float32), torch.Size(size), [])
        for name, size in shapes.items()
    }
    chunks: dict[tuple[Shape, Shape], ChunkStorageMetadata] = {}  # Most tensors are cut alike, and can share them.
    volumes = dict.fromkeys(shapes, 0)
    places = {}
    for file, tiles in entries.items():
        for name, offsets, sizes, start, length in tiles:
            chunk = chunks.get((offsets, sizes))
            if chunk is None:
                chunk = ChunkStorageMetadata(torch.Size(offsets), torch.Size(sizes))
                chunks[offsets, sizes] = chunk
            tensors[name].chunks.append(chunk)
            volumes[name] += math.prod(sizes)
            places[_Call(MetadataIndex, (name, offsets))] = _Call(_StorageInfo, (file, start, length))
    for name, tensor in tensors.items():
        distinct = len({chunk.offsets for chunk in tensor.chunks})
        if distinct < len(tensor.chunks) or volumes[name] != tensor.size.numel():
            raise ValueError(f"The ranks' tiles do not add up to {name}.")
    metadata = Metadata(dict(tensors), None, places, StorageMeta(save_id=save_id), CURRENT_DCP_VERSION)
    return pickle.dumps(metadata)


class _Call(tuple):
    """Is unpickled as `function(*arguments)`. That is several times as quick as making DCP's object and pickling it."""

    __slots__ = ()

    def __new__(cls, function: Any, arguments: tuple[Any, ...]) -> "_Call":
        return tuple.__new__(cls, (function, arguments))

    def __reduce_ex__(self, _protocol: Any) -> tuple[Any, ...]:
        return self[:]


class Overlap(NamedTuple):
    """The part of a stored tile that a wanted tile needs."""

    place: Range
    sizes: Shape  # Of the stored tile.
    in_stored: tuple[slice, ...]
    in_wanted: tuple[slice, ...]


@dataclass(frozen=True)
class TileIndex:
    """The index as arrays. They are small enough to send to every rank, and DCP's objects are not."""

    files: list[str]
    # For each tensor, a row for each tile: the file's number, the start and length in it, the offsets and the sizes.
    tiles: dict[str, np.ndarray]

    @classmethod
    def parse(cls, content: bytes) -> "TileIndex":
        metadata = load_metadata(content)
        places = {(index.fqn, index.offset): place for index, place in metadata.storage_data.items()}
        numbers: dict[str, int] = {}
        tiles = {}
        for name, tensor in metadata.state_dict_metadata.items():
            rows = []
            for chunk in tensor.chunks:
                place = places[name, chunk.offsets]
                number = numbers.setdefault(place.relative_path, len(numbers))
                rows.append((number, place.offset, place.length, *chunk.offsets, *chunk.sizes))
            tiles[name] = np.array(rows, dtype=np.int64)
        for file in numbers:
            if "/" in file:
                raise DamagedError(f"The checkpoint's {METADATA} names a file outside it: {file}.")
        return cls(list(numbers), tiles)

    def overlaps(self, name: str, offsets: Shape, sizes: Shape) -> list[Overlap]:
        """Returns the stored tiles that together hold a rectangle of a tensor."""
        rows = self.tiles.get(name, np.empty((0, 3 + 2 * len(sizes)), np.int64))
        starts, extents = np.hsplit(rows[:, 3:], 2)
        # The corners of what each stored tile shares with the rectangle.
        low = np.maximum(starts, offsets)
        high = np.minimum(starts + extents, np.add(offsets, sizes))
        found = np.flatnonzero((low < high).all(axis=1))
        if (high - low)[found].prod(axis=1).sum() != math.prod(sizes):
            raise DamagedError(f"The checkpoint does not hold all of {name}.")

        def window(row: int, origin: Any) -> tuple[slice, ...]:
            return tuple(map(slice, (low[row] - origin).tolist(), (high[row] - origin).tolist()))

        def overlap(row: int) -> Overlap:
            file_number, start, length = rows[row, :3].tolist()
            return Overlap(
                place=Range(self.files[file_number], start, length),
                sizes=tuple(extents[row].tolist()),
                in_stored=window(row, starts[row]),
                in_wanted=window(row, offsets),
            )

        return [overlap(row) for row in found.tolist()]


def load_metadata(content: bytes) -> Any:
    return _MetadataUnpickler(io.BytesIO(content)).load()


class _MetadataUnpickler(pickle.Unpickler):
    """Reads DCP's index, which is a pickle. It builds only DCP's own records, so a checkpoint cannot run code."""

    _ALLOWED = frozenset(
        {
            "torch.Size",
            "torch.float32",
            "torch.serialization._get_layout",
            "torch.distributed.checkpoint.filesystem._StorageInfo",
            "torch.distributed.checkpoint.metadata.ChunkStorageMetadata",
            "torch.distributed.checkpoint.metadata.Metadata",
            "torch.distributed.checkpoint.metadata.MetadataIndex",
            "torch.distributed.checkpoint.metadata.StorageMeta",
            "torch.distributed.checkpoint.metadata.TensorProperties",
            "torch.distributed.checkpoint.metadata.TensorStorageMetadata",
            "torch.distributed.checkpoint.metadata._MEM_FORMAT_ENCODING",
        }
    )

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("builtins", "getattr"):  # How early releases of Python 3.11 pickle an enum's member.
            return lambda enum, member: enum.__members__[member]
        if f"{module}.{name}" not in self._ALLOWED:
            raise DamagedError(f"The checkpoint's {METADATA} asks for {module}.{name}, and will not be loaded.")
        return super().find_class(module, name)
