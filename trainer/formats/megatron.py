"""Megatron's token files: `PREFIX.bin` holds the ids, and `PREFIX.idx` says where sequences and documents start.

Examples have a third file, of our own. `PREFIX.mask` holds a byte for each id: 1 if it counts in the loss.
"""

import struct
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import IO

import numpy as np

from trainer.errors import InputError
from trainer.formats.data_file import DataFile, StoredNumbers, between
from trainer.storage.filekind import refuse_lfs_pointer

MASK_SUFFIX = ".mask"
_WINDOWS = 64
_MAGIC = b"MMIDIDX\x00\x00"
_HEADER = struct.Struct("<9sQBQQ")  # Magic, version, type code, sequences, document boundaries.
_TYPES = {code: np.dtype(name) for code, name in {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}.items()}


def token_type(vocab_size: int) -> np.dtype:
    return _TYPES[8 if vocab_size <= 2**16 else 4]


class TokenFile:
    """One pair of files as a stream of tokens. Opening it reads a few bytes, whatever its size."""

    def __init__(self, prefix: str) -> None:
        self.path, index = Path(f"{prefix}.bin"), Path(f"{prefix}.idx")
        try:
            with index.open("rb") as stream:
                self.dtype, sequences, self.documents, expected_bytes = _read_index(stream, index)
            self.file, index_file = DataFile.at(self.path), DataFile.at(index)
        except OSError as error:
            raise InputError(f"Cannot read {error.filename}: {error.strerror}. A .bin needs its .idx.") from error
        if (found_bytes := self.file.size) != expected_bytes:
            refuse_lfs_pointer(self.file.read(0, np.dtype("u1"), min(found_bytes, 200)).tobytes(), self.path)
            raise InputError(
                f"{self.path} has {found_bytes:,} bytes, but its index describes {expected_bytes:,}. "
                "The file is truncated, or the two do not belong together."
            )
        self.length = found_bytes // self.dtype.itemsize
        # Each sequence's first byte, and each document's first sequence.
        self._offsets = StoredNumbers(index_file, _HEADER.size + 4 * sequences, _TYPES[5], sequences)
        self._firsts = StoredNumbers(index_file, _HEADER.size + 12 * sequences, _TYPES[5], max(0, self.documents))
        mask = Path(f"{prefix}{MASK_SUFFIX}")
        self.mask_file = DataFile.at(mask) if mask.exists() else None
        if self.mask_file and self.mask_file.size != self.length:
            raise InputError(
                f"{mask} has {self.mask_file.size:,} bytes for {self.length:,} tokens. "
                "The file is truncated, or the two do not belong together."
            )

    def read(self, start: int, stop: int) -> np.ndarray:
        start, stop, _ = slice(start, stop).indices(self.length)
        return self.file.read(start * self.dtype.itemsize, self.dtype, max(0, stop - start))

    def counted(self, start: int, stop: int) -> np.ndarray:
        """Returns whether each of these tokens counts in the loss."""
        if not self.mask_file:
            return np.ones(stop - start, dtype=bool)
        return self.mask_file.read(start, _TYPES[1], stop - start) > 0

    def examples(self) -> tuple[np.ndarray, np.ndarray]:
        """Returns where each document begins, and its length."""
        starts = self._offsets[:][self._firsts[:]] // self.dtype.itemsize
        return starts, np.diff(starts, append=self.length)

    def sampled_lengths(self, limit: int) -> np.ndarray:
        """Returns the lengths of all documents, or of about `limit` of them, from evenly spaced windows."""
        if self.documents <= limit:
            return self.examples()[1]
        size = limit // _WINDOWS
        lengths = []
        for first in np.linspace(0, self.documents - size - 1, _WINDOWS).astype(int).tolist():
            sequences = self._firsts[first : first + size + 1]
            offsets = self._offsets[sequences[0] : sequences[-1] + 1]
            lengths.append(np.diff(offsets[sequences - sequences[0]]) // self.dtype.itemsize)
        return np.concatenate(lengths)

    def starts(self, start: int, stop: int) -> np.ndarray:
        """Returns the positions from `start` to `stop` at which a document begins."""
        first, offsets = between(self._offsets, start * self.dtype.itemsize, stop * self.dtype.itemsize)
        return offsets[between(self._firsts, first, first + len(offsets))[1] - first] // self.dtype.itemsize


def _read_index(stream: IO[bytes], path: Path) -> tuple[np.dtype, int, int, int]:
    """Returns the tokens' type, the numbers of sequences and documents, and the size that the .bin file must have."""
    refuse_lfs_pointer(header := stream.read(200), path)
    header = header[: _HEADER.size]
    if len(header) < _HEADER.size or not header.startswith(_MAGIC):
        raise InputError(f"{path} is not a Megatron index: it does not start with MMIDIDX.")
    _, version, code, sequences, boundaries = _HEADER.unpack(header)
    if version != 1 or code not in _TYPES:
        raise InputError(f"{path} has version {version} and type code {code}. Only version 1 with integers is read.")
    needed = _HEADER.size + 12 * sequences + 8 * boundaries
    if (size := path.stat().st_size) < needed:
        raise InputError(f"{path} is truncated: it has {size:,} of {needed:,} bytes.")
    if not sequences:
        return _TYPES[code], 0, 0, 0
    stream.seek(_HEADER.size + 4 * (sequences - 1))
    (last_length,) = struct.unpack("<i", stream.read(4))
    stream.seek(_HEADER.size + 4 * sequences + 8 * (sequences - 1))
    (last_offset,) = struct.unpack("<q", stream.read(8))
    return _TYPES[code], sequences, boundaries - 1, last_offset + last_length * _TYPES[code].itemsize


def write_index(stream: IO[bytes], dtype: np.dtype, sequences: Callable[[], Iterable[np.ndarray]]) -> None:
    """Writes an .idx file. Each call of `sequences` yields all blocks of rows (length, whether it ends a document)."""
    count = sum(len(block) for block in sequences())
    documents = sum(int(block[:, 1].sum()) for block in sequences())
    code = next(code for code, known in _TYPES.items() if known == dtype)
    stream.write(_HEADER.pack(_MAGIC, 1, code, count, documents + 1))
    for block in sequences():
        stream.write(block[:, 0].astype("<i4").tobytes())
    offset = 0
    for block in sequences():
        sizes = block[:, 0].astype("<i8") * dtype.itemsize
        stream.write((offset + sizes.cumsum() - sizes).tobytes())
        offset += int(sizes.sum())
    stream.write(struct.pack("<q", 0))
    seen = 0
    for block in sequences():
        stream.write((seen + 1 + np.flatnonzero(block[:, 1])).astype("<i8").tobytes())
        seen += len(block)
