"""Writes and reads tiles as a PyTorch distributed checkpoint (DCP), with nothing gathered."""

import contextlib
import copy
import hashlib
import io
import math
import pickle
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import IO, Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.default_planner import create_default_global_save_plan
from torch.distributed.checkpoint.filesystem import FileSystem
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, Metadata, MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import SavePlan, TensorWriteData, WriteItem, WriteItemType
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

from trainer.checkpoint.manifest import DamagedError, FileRecord
from trainer.distributed.cpu_group import CpuGroup
from trainer.errors import TrainerError
from trainer.model.partition import Tile
from trainer.util.storage import Folder

WEIGHT = "weight"
_METADATA = ".metadata"


def stored_name(kind: str, weight_name: str) -> str:
    return weight_name if kind == WEIGHT else f"optimizer.{kind}.{weight_name}"


def write_tiles(
    folder: Folder, tiles: Iterable[Tile], shapes: Mapping[str, tuple[int, ...]], cpu_group: CpuGroup
) -> dict[str, FileRecord]:
    """Writes tiles that have their stored names. All ranks call it, and each gets the files that it wrote."""
    # The stream syncs and the tiles are on the host already, so DCP has to do neither.
    writer = dcp.FileSystemWriter(".", sync_files=False, per_thread_copy_ahead=0)
    writer.fs, writer.path = (files := _FolderFiles(folder)), "."
    with _plain_errors():
        dcp.save({}, storage_writer=writer, planner=_SaveTiles(tiles, shapes), process_group=cpu_group.group)
    return files.written


class StoredTensors:
    """A checkpoint's weights, or another kind of its tensors. It serves any tile, whatever the layout that wrote it."""

    def __init__(self, folder: Folder) -> None:
        self.folder, self.kind = folder, WEIGHT
        self.metadata = _MetadataUnpickler(io.BytesIO(folder.read(_METADATA) or b"")).load()

    def of_kind(self, kind: str) -> "StoredTensors":
        other = copy.copy(self)
        other.kind = kind
        return other

    def fill(self, tiles: Iterable[Tile]) -> None:
        for tile in tiles:
            name = stored_name(self.kind, tile.name)
            stored = self.metadata.state_dict_metadata[name]
            reads = create_read_items_for_chunk_list(name, stored, [_chunk(tile)])
            if sum(read.lengths.numel() for read in reads) != tile.values.numel():
                raise DamagedError(f"The checkpoint does not hold all of {name}.")
            for read in reads:
                values = self._values(read.storage_index).view(stored.chunks[read.storage_index.index].sizes)
                part = values[_window(read.storage_offsets, read.lengths)]
                tile.values[_window(read.dest_offsets, read.lengths)].copy_(part)

    def _values(self, index: MetadataIndex) -> torch.Tensor:
        """Reads a tile straight from torch.save's archive. DCP would call torch.load, which is unsafe before 2.10."""
        place = self.metadata.storage_data[index]
        if "/" in place.relative_path:
            raise DamagedError(f"The checkpoint's {_METADATA} names a file outside it: {place.relative_path}.")
        with self.folder.open(place.relative_path) as stream:
            stream.seek(place.offset)
            archive = zipfile.ZipFile(io.BytesIO(stream.read(place.length)))
        return torch.frombuffer(bytearray(archive.read("archive/data/0")), dtype=torch.float32)


def require_readable(folder: Folder, tiles: Iterable[Tile]) -> None:
    """Reads the index and these tiles back as a resume would, to notice in time if torch's format has changed."""
    try:
        stored = StoredTensors(folder)
        for tile in tiles:
            stored.fill([read := replace(tile, values=torch.empty_like(tile.values))])
            if not torch.equal(read.values, tile.values):
                raise DamagedError(f"{tile.name} has other values than were written.")
    except OSError:
        raise
    except Exception as error:
        raise TrainerError(
            f"The trainer cannot read back the checkpoint that torch {torch.__version__} wrote to {folder}, so the run "
            f"could not be resumed. Install the torch of requirements/default.txt. The cause: {error}"
        ) from error


class _SaveTiles(dcp.DefaultSavePlanner):
    def __init__(self, tiles: Iterable[Tile], shapes: Mapping[str, tuple[int, ...]]) -> None:
        super().__init__(flatten_state_dict=False)
        self.tiles = {MetadataIndex(tile.name, tile.offsets): tile for tile in tiles}
        self.shapes = shapes

    def create_local_plan(self) -> SavePlan:
        def describe(tile: Tile) -> TensorWriteData:
            return TensorWriteData(
                _chunk(tile), TensorProperties(tile.values.dtype), torch.Size(self.shapes[tile.name])
            )

        return SavePlan(
            [WriteItem(index, WriteItemType.SHARD, tensor_data=describe(tile)) for index, tile in self.tiles.items()]
        )

    def create_global_plan(self, all_plans: list[SavePlan]) -> tuple[list[SavePlan], Metadata]:
        """Checks the tiles by their volume. torch 2.9 compares every pair, which takes minutes on 1,024 ranks."""
        plans, metadata = create_default_global_save_plan(all_plans)
        for name, shape in self.shapes.items():
            chunks = getattr(metadata.state_dict_metadata.get(name), "chunks", [])
            distinct = {chunk.offsets: chunk.sizes.numel() for chunk in chunks}
            if len(distinct) < len(chunks) or sum(distinct.values()) != math.prod(shape):
                raise ValueError(f"The ranks' tiles do not add up to {name}.")
        return plans, metadata

    def resolve_data(self, write_item: WriteItem) -> torch.Tensor:
        return self.tiles[write_item.index].values.contiguous()


def _window(offsets: torch.Size, lengths: torch.Size) -> tuple[slice, ...]:
    return tuple(slice(start, start + length) for start, length in zip(offsets, lengths, strict=True))


def _chunk(tile: Tile) -> ChunkStorageMetadata:
    return ChunkStorageMetadata(torch.Size(tile.offsets), tile.values.shape)


@contextlib.contextmanager
def _plain_errors() -> Iterator[None]:
    """Raises the first rank's own error. DCP hands every rank all ranks' errors, wrapped in a BaseException."""
    try:
        yield
    except CheckpointException as failure:
        raise next(iter(failure.failures.values()))[0] from None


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
            raise DamagedError(f"The checkpoint's {_METADATA} asks for {module}.{name}, and will not be loaded.")
        return super().find_class(module, name)


class _FolderFiles(FileSystem):
    """Lets DCP write to a `Folder`, and checksums the files. The manifest commits, so DCP's own rename is dropped."""

    def __init__(self, folder: Folder) -> None:
        self.folder = folder
        self.written: dict[str, FileRecord] = {}

    @contextlib.contextmanager
    def create_stream(self, path: Any, mode: str) -> Iterator[Any]:
        name = path.removesuffix(".tmp")
        with self.folder.create(name) as stream:
            summing = _SummingStream(stream)
            try:
                yield summing
            except RuntimeError as error:  # torch.save hides the stream's error behind one of its own.
                raise summing.failure or error from None
        self.written[name] = {"size": summing.size, "sha256": summing.digest.hexdigest()}

    def concat_path(self, path: Any, suffix: str) -> str:
        return suffix

    def exists(self, path: Any) -> bool:
        return False

    def mkdir(self, path: Any) -> None:
        pass

    def rename(self, path: Any, new_path: Any) -> None:
        pass


class _SummingStream(io.RawIOBase):
    def __init__(self, target: IO[bytes]) -> None:
        self.target = target
        self.digest = hashlib.sha256()
        self.size = 0
        self.failure: OSError | None = None

    def writable(self) -> bool:
        return True

    def tell(self) -> int:
        return self.size

    def write(self, data: Any) -> int:
        try:
            self.target.write(bytes(data))  # S3 uploads later, and the caller will have reused its buffer by then.
        except OSError as error:
            self.failure = error
            raise
        self.digest.update(data)
        self.size += len(data)
        return len(data)
