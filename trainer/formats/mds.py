"""MosaicML's MDS folders, as llm-foundry writes them: an index.json, and shards of rows. No pickle is ever loaded."""

import hashlib
import io
import itertools
import json
import struct
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import IO, Any

import numpy as np

from trainer.errors import InputError
from trainer.storage.compression import open_unpacked, read_at_most
from trainer.storage.filekind import LFS_HEAD_BYTES, refuse_lfs_pointer

INDEX = "index.json"
INDEX_HEAD_BYTES = 4096  # This much of an index.json shows whether it is that of an MDS folder.
_CODECS = {"zstd": "zstd", "gz": "gzip", "br": "brotli", "snappy": "snappy", "bz2": "bz2"}  # pyarrow's names.
_HASHES = ("sha1", "sha256", "md5")
_ARRAY_KINDS = "uif"  # By the last bits of an array's type code. The others are its number of bits.


@dataclass(frozen=True)
class Shard:
    """An entry of the index. The names are relative to its folder."""

    name: str
    size: int
    hashes: dict[str, str]
    compression: str | None
    compressed_name: str | None
    columns: dict[str, str]  # Each column's encoding.

    @classmethod
    def from_json(cls, entry: dict[str, Any]) -> "Shard":
        raw = entry["raw_data"]
        compressed = entry["zip_data"]
        return cls(
            name=str(raw["basename"]),
            size=int(raw["bytes"]),
            hashes=dict(raw["hashes"]),
            compression=entry["compression"],
            compressed_name=str(compressed["basename"]) if compressed else None,
            columns=dict(zip(entry["column_names"], entry["column_encodings"], strict=True)),
        )

    def stored_name(self, present: Any, folder: object) -> str:
        """Returns whichever of its two names is `present`. MosaicML's reader unpacks a shard in its folder."""
        for name in (self.compressed_name, self.name):
            if name in present:
                return str(name)
        raise InputError(f"{folder}/{self.compressed_name or self.name} is missing, though {INDEX} lists it.")

    def unpack(self, name: str, content: bytes, folder: object) -> bytes:
        """Turns the content of a file that `stored_name` has named into the shard, and checks that."""
        place = f"{folder}/{name}"
        refuse_lfs_pointer(content[:LFS_HEAD_BYTES], place)
        if name != self.name:
            content = self._decompressed(content, place)
        if len(content) != self.size:
            raise InputError(f"{place} holds {len(content):,} bytes, but {INDEX} says {self.size:,}.")
        algorithm = next((known for known in _HASHES if known in self.hashes), None)
        if algorithm and hashlib.new(algorithm, content).hexdigest() != self.hashes[algorithm]:
            raise InputError(f"{place} is damaged: it does not have the {algorithm} that {INDEX} gives.")
        return content

    def _decompressed(self, packed: bytes, place: str) -> bytes:
        import pyarrow

        kind, _, _level = str(self.compression).partition(":")
        if kind not in _CODECS:
            raise InputError(f"{place} is compressed with {kind}, which cannot be read.")
        try:
            content = _decompress(packed, _CODECS[kind], limit=self.size + 1)
        except (OSError, EOFError, ValueError, MemoryError, pyarrow.ArrowException) as error:
            raise InputError(f"{place} is truncated or damaged: {error}") from error
        if len(content) > self.size:
            raise InputError(f"{place} holds more than the {self.size:,} bytes that {INDEX} says.")
        return content


def _decompress(packed: bytes, codec: str, limit: int) -> bytes:
    """Returns no more than `limit` bytes of the content, since a few kilobytes can unpack to gigabytes."""
    import pyarrow

    if codec == "snappy":  # It has no stream. pyarrow would fill a larger size with whatever lay in memory.
        return pyarrow.decompress(packed, min(_snappy_size(packed), limit), codec, asbytes=True)
    if codec == "bz2":
        return read_at_most(open_unpacked(io.BytesIO(packed), codec), limit)
    return read_at_most(pyarrow.CompressedInputStream(pyarrow.BufferReader(packed), codec), limit)


def _snappy_size(packed: bytes) -> int:
    """Snappy begins with the size of its content, in 7 bits of each byte. The eighth says that another follows."""
    size = 0
    for index, byte in enumerate(packed[:5]):
        size |= (byte & 0x7F) << (7 * index)
        if byte < 0x80:
            break
    return size


def is_index(head: bytes) -> bool:
    """Tells MDS's index.json from other files of that name, by its first bytes."""
    return b'"shards"' in head[:INDEX_HEAD_BYTES].replace(b"\0", b"")


def read_index(content: bytes, folder: object) -> list[Shard]:
    """Returns the shards that an index lists, without those that have no rows."""
    try:
        entries = json.loads(content)["shards"]
        other_formats = {entry["format"] for entry in entries} - {"mds"}
        if other_formats:
            raise InputError(f"{folder}/{INDEX} lists shards in the {min(other_formats)} format. Only mds is read.")
        shards = [Shard.from_json(entry) for entry in entries if entry["samples"]]
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{folder}/{INDEX} is truncated, or is not the index of an MDS folder.") from error
    if not shards:
        raise InputError(f"{folder} is an MDS folder with no rows.")
    return shards


def refuse_splits(folder: str, names: Iterable[str]) -> None:
    """Refuses a folder that has MDS shards, but no index of them at its top."""
    paths = [PurePosixPath(name) for name in names]
    if any(".mds" in path.suffixes for path in paths):
        below = sorted(str(path.parent) for path in paths if path.name == INDEX and path.parent.name)
        if not below:
            raise InputError(f"{folder} holds MDS shards, but no whole {INDEX}. Was its writer stopped early?")
        raise InputError(f"{folder} holds MDS folders: {', '.join(below[:8])}. Name each one that you want.")


def read_shard(stream: IO[bytes], place: str) -> bytes:
    """Reads a shard as far as its own table of offsets goes. No index may be there to limit a compressed one."""
    head = stream.read(4)
    count = int.from_bytes(head, "little")
    head += read_at_most(stream, 4 * (count + 1))
    size = int.from_bytes(head[-4:], "little")
    shard = head + read_at_most(stream, size - len(head))
    if stream.read(1):
        raise InputError(f"{place} is damaged, or is no MDS shard: it goes on after its last row.")
    return shard


def rows(shard: bytes, place: str) -> Iterator[dict[str, tuple[str, bytes]]]:
    """Yields each row's cells by column, as their encoding and their bytes."""
    try:
        (count,) = struct.unpack_from("<I", shard)
        offsets = struct.unpack_from(f"<{count + 1}I", shard, 4)
        header = json.loads(shard[4 * count + 8 : offsets[0]])
        sizes = header["column_sizes"]  # None stands for a size that varies. Each row begins with those.
        columns = list(zip(header["column_names"], header["column_encodings"], sizes, strict=True))
        varying = struct.Struct(f"<{sum(size is None for size in sizes)}I")
        for start, stop in itertools.pairwise(offsets):
            varying_sizes = iter(varying.unpack_from(shard, start))
            position = start + varying.size
            row = {}
            for name, encoding, fixed_size in columns:
                size = next(varying_sizes) if fixed_size is None else fixed_size
                row[name] = (encoding, shard[position : position + size])
                position += size
            if position != stop or stop > len(shard):
                raise ValueError("a row has the wrong length")
            yield row
    except (struct.error, ValueError, KeyError, TypeError) as error:
        raise InputError(f"{place} is damaged, or is no MDS shard: {error}.") from error


def decode(column: str, encoding: str, cell: bytes, place: str) -> Any:
    """Returns a cell's text, JSON value or flat array. llm-foundry's `bytes` are token ids, as int64."""
    kind, *details = encoding.split(":")
    if kind not in ("str", "json", "bytes", "ndarray"):
        why = "Loading a pickle can run code" if kind == "pkl" else "It holds neither text nor tokens"
        raise InputError(f"{place} has its column {column} as {encoding}. {why}, so it is not read.")
    try:
        if kind in ("str", "json"):
            text = cell.decode(errors="surrogateescape")
            return json.loads(text) if kind == "json" else text
        return np.frombuffer(cell, "<i8") if kind == "bytes" else _array(details, cell)
    except (ValueError, TypeError, IndexError) as error:
        meant = "int64 ids, as llm-foundry writes them" if kind == "bytes" else encoding
        raise InputError(f"{place}: its column {column} does not hold {meant}.") from error


def _array(details: list[str], cell: bytes) -> np.ndarray:
    """Decodes an ndarray. Whichever of the type and the shape the encoding leaves out stands before the values."""
    if details:
        dtype = np.dtype(details[0])
        position = 0
    else:
        type_code = cell[0]
        dtype = np.dtype(f"<{_ARRAY_KINDS[type_code & 3]}{type_code // 8}")
        position = 1
    has_fixed_shape = len(details) >= 2
    if not has_fixed_shape:
        dimensions, width_code = divmod(cell[position], 4)
        position += 1 + dimensions * 2**width_code
    return np.frombuffer(cell, dtype, offset=position)
