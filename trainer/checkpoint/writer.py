"""Writes tiles as a PyTorch distributed checkpoint (DCP): a file for each rank, and one index."""

import hashlib
import io
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch

from trainer.checkpoint.index import METADATA, Entry, Shape, TileIndex, dump_index
from trainer.checkpoint.manifest import DamagedError, FileRecord
from trainer.checkpoint.tensors import StoredTensors
from trainer.distributed.cpu_group import CpuGroup
from trainer.errors import TrainerError
from trainer.model.partition import Tile
from trainer.storage.folder import Folder


class _Report(NamedTuple):
    """What a rank tells rank 0 of the file that it has written."""

    file: str
    record: FileRecord
    entries: list[Entry] | None  # None if they are the same as in the last save.


class TileWriter:
    """Writes the checkpoints of one start. The tiles lie at the same places in each, so rank 0 makes the index once."""

    def __init__(self, shapes: Mapping[str, Shape], cpu_group: CpuGroup) -> None:
        self._shapes = shapes
        self._cpu_group = cpu_group
        self._id = uuid.uuid4()
        self._reported: list[Entry] | None = None
        self._entries: dict[str, list[Entry]] = {}  # Rank 0 has these two.
        self._index: bytes | None = None

    def write(self, folder: Folder, tiles: Iterable[Tile]) -> dict[str, FileRecord]:
        """Writes tiles under their stored names. All ranks call it. Each gets its own file, and rank 0 gets all."""
        name = f"__{self._cpu_group.rank}_0.distcp"
        ordered = sorted(tiles, key=_file_order)
        entries: list[Entry] = []
        files: dict[str, FileRecord] = {}

        def write_own() -> _Report:
            files[name] = write_file(folder, name, self._archives(ordered, entries))
            if self._reported is None and self._cpu_group.rank == 0 and ordered:
                _require_readable(folder, name, entries[0], ordered[0])
            return _Report(name, files[name], None if entries == self._reported else entries)

        def write_index(reports: list[_Report]) -> None:
            for report in reports:
                files[report.file] = report.record
                if report.entries is not None:
                    self._entries[report.file] = report.entries
                    self._index = None
            self._index = self._index or dump_index(self._entries, self._shapes, self._id.hex)
            files[METADATA] = write_file(folder, METADATA, [self._index])

        self._cpu_group.collect(write_own, write_index)
        self._reported = entries
        return files

    def _archives(self, tiles: Sequence[Tile], entries: list[Entry]) -> Iterator[bytes]:
        """Yields the content of this rank's file, and adds to `entries` where each tile lies in it."""
        start = 0
        for tile in tiles:
            values = tile.values
            # torch.save writes a view's whole storage.
            if values.untyped_storage().nbytes() != values.nbytes or not values.is_contiguous():
                values = values.clone(memory_format=torch.contiguous_format)
            archive = io.BytesIO()
            torch.save(values, archive)
            entries.append((tile.name, tuple(tile.offsets), tuple(values.shape), start, archive.tell()))
            start += archive.tell()
            yield archive.getvalue()
        # Two jobs can write the same values. This gives their files different ETags, which S3's fence goes by.
        yield self._id.bytes


def write_file(folder: Folder, name: str, blocks: Iterable[bytes]) -> FileRecord:
    """Writes a file, and returns its size and checksum for the manifest."""
    digest = hashlib.sha256()
    size = 0
    with folder.create(name) as stream:
        for block in blocks:
            stream.write(block)
            digest.update(block)
            size += len(block)
    return {"size": size, "sha256": digest.hexdigest()}


def _file_order(tile: Tile) -> tuple[str, int]:
    """Keeps together what is read together: each kind of tensor, and within it the tiles that other ranks hold too."""
    kind = tile.name.split(".")[1] if tile.name.startswith("optimizer.") else ""
    return kind, -tile.copies


def _require_readable(folder: Folder, file: str, entry: Entry, tile: Tile) -> None:
    """Reads a tile back through an index of its own, to notice in time if torch's format has changed."""
    name, offsets, sizes, start, length = entry
    alone = replace(tile, offsets=(0,) * len(offsets), values=torch.empty_like(tile.values))
    try:
        index = dump_index({file: [(name, alone.offsets, sizes, start, length)]}, {name: sizes}, "")
        StoredTensors(folder, TileIndex.parse(index)).fill([alone])
        if not torch.equal(alone.values, tile.values):
            raise DamagedError(f"{name} has other values than were written.")
    except OSError:
        raise
    except Exception as error:
        raise TrainerError(
            f"The trainer cannot read back the checkpoint that torch {torch.__version__} wrote to {folder}, so the run "
            f"could not be resumed. Install the torch of requirements/default.txt. The cause: {error}"
        ) from error
