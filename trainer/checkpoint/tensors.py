"""Reads tiles from a PyTorch distributed checkpoint (DCP), in few requests and with nothing gathered."""

import collections
import copy
import io
import zipfile
from collections.abc import Iterable, Iterator

import torch

from trainer.checkpoint.index import METADATA, Overlap, TileIndex
from trainer.model.partition import Tile
from trainer.storage.folder import Folder
from trainer.storage.ranges import ALONE, Range, Reading

WEIGHT = "weight"
_GAP_BYTES = 2**21  # Reading through a gap up to this size is quicker than another request.


def stored_name(kind: str, weight_name: str) -> str:
    return weight_name if kind == WEIGHT else f"optimizer.{kind}.{weight_name}"


def read_index(folder: Folder) -> TileIndex:
    return TileIndex.parse(folder.read(METADATA) or b"")


class StoredTensors:
    """A checkpoint's weights, or another kind of its tensors. It serves any tile, whatever the layout that wrote it."""

    def __init__(self, folder: Folder, index: TileIndex | None = None, reading: Reading = ALONE) -> None:
        """Ranks pass the `index` that one of them has read."""
        self.folder = folder
        self.kind = WEIGHT
        self._index = index or read_index(folder)
        self._reading = reading.for_folder(folder)

    def of_kind(self, kind: str) -> "StoredTensors":
        other = copy.copy(self)
        other.kind = kind
        return other

    def fill(self, tiles: Iterable[Tile]) -> None:
        """Fills the tiles. Give many at once, so that neighbours in a file share a request."""
        uses: dict[Range, list[tuple[Tile, Overlap]]] = collections.defaultdict(list)
        for tile in tiles:
            for overlap in self._index.overlaps(stored_name(self.kind, tile.name), tile.offsets, tile.values.shape):
                uses[overlap.place].append((tile, overlap))
        for place, archive in self._read(sorted(uses)):
            values = _values(archive)
            for tile, overlap in uses[place]:
                tile.values[overlap.in_wanted].copy_(values.view(overlap.sizes)[overlap.in_stored])

    def _read(self, places: list[Range]) -> Iterator[tuple[Range, bytearray]]:
        """Yields the content of each place. They must be in order, and a request may hold several or a part of one."""
        requests = self._reading.read(self.folder, _requests(places, self._reading.request_bytes))
        request = Range("", 0, 0)
        block = b""
        for place in places:
            content = bytearray()
            while len(content) < place.length:
                missing = place.length - len(content)
                at = place.start + len(content) - request.start
                if request.name != place.name or at >= request.length:
                    request, block = next(requests)
                    if len(block) < request.length:
                        raise OSError(f"{self.folder}/{request.name} has become shorter.")
                else:
                    content += memoryview(block)[at : at + missing]
            yield place, content


def _requests(places: list[Range], request_bytes: int) -> Iterator[Range]:
    """Joins neighbouring places into stretches, and cuts those into requests."""
    stretches: list[Range] = []
    for place in places:
        last = stretches[-1] if stretches else None
        if last and last.name == place.name and place.start - last.start - last.length <= _GAP_BYTES:
            stretches[-1] = last._replace(length=place.start + place.length - last.start)
        else:
            stretches.append(place)
    for name, start, length in stretches:
        for done in range(0, length, request_bytes):
            yield Range(name, start + done, min(request_bytes, length - done))


def _values(archive: bytearray) -> torch.Tensor:
    """Reads a tile straight from torch.save's archive. DCP would call torch.load, which is unsafe before 2.10."""
    storage = zipfile.ZipFile(io.BytesIO(archive)).read("archive/data/0")
    return torch.frombuffer(bytearray(storage), dtype=torch.float32)
