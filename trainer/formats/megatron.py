"""Megatron's token files: `PREFIX.bin` holds the ids, and `PREFIX.idx` says where sequences and documents start.

The index has a header and three arrays: each sequence's length, each sequence's first byte in the .bin file, and each
document's first sequence. The last array ends with the number of sequences.

Examples have a third file, of our own. `PREFIX.mask` holds a byte for each id: 1 if it counts in the loss.
"""

import struct
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import numpy as np

from trainer.errors import InputError
from trainer.formats.data_file import DataFile, StoredNumbers, between
from trainer.storage.filekind import LFS_HEAD_BYTES, refuse_lfs_pointer
from trainer.storage.folder import Folder, LocalFolder

PAIR_SUFFIXES = (".bin", ".idx")
MASK_SUFFIX = ".mask"
_WINDOWS = 64
_SMALL_INDEX_BYTES = 2**16  # Such an index is opened with one read, and a larger one with three.
_MAGIC = b"MMIDIDX\x00\x00"
_VERSION = 1
_HEADER = struct.Struct("<9sQBQQ")  # Magic, version, type code, sequences, document boundaries.
_UINT8 = np.dtype("u1")
_UINT16 = np.dtype("<u2")
_INT32 = np.dtype("<i4")
_INT64 = np.dtype("<i8")
_TYPES: dict[int, np.dtype] = {1: _UINT8, 2: np.dtype("i1"), 3: np.dtype("<i2"), 4: _INT32, 5: _INT64, 8: _UINT16}
_TYPE_CODES = {dtype: code for code, dtype in _TYPES.items()}
_MISMATCH = "The file is truncated, or the two do not belong together."


def token_type(vocab_size: int) -> np.dtype:
    return _UINT16 if vocab_size <= 2**16 else _INT32


class TokenFile:
    """One pair of files as a `TokenPart`. Opening it reads a few bytes, whatever its size."""

    has_rows = False

    def __init__(self, folder: Folder, prefix: str) -> None:
        """Opens `prefix`.bin in a folder, with its index, and with its mask if it has one."""
        try:
            index = _read_index(DataFile.find(folder, f"{prefix}.idx"))
            self.file = DataFile.find(folder, f"{prefix}.bin")
        except OSError as error:
            if error.filename is None:  # The storage has failed, as in an outage of S3. That is no mistake of the user.
                raise
            raise InputError(f"Cannot read {error.filename}: {error.strerror}. A .bin needs its .idx.") from error
        if self.file.size != index.data_bytes:
            refuse_lfs_pointer(self.file.head(LFS_HEAD_BYTES), self.file.path)
            raise InputError(
                f"{self.file.path} has {self.file.size:,} bytes, but its index describes {index.data_bytes:,}. "
                f"{_MISMATCH}"
            )
        self.dtype = index.dtype
        self.length = self.file.size // self.dtype.itemsize
        self.documents = index.documents
        self.mask_file = _find_mask(folder, prefix, self.length)
        self._offsets = index.offsets
        self._first_sequences = index.first_sequences

    @classmethod
    def at(cls, prefix: str) -> "TokenFile":
        """Opens the files on a disk whose paths begin with `prefix`."""
        path = Path(prefix)
        return cls(LocalFolder(str(path.parent)), path.name)

    @property
    def has_masks(self) -> bool:
        return self.mask_file is not None

    def read(self, start: int, stop: int) -> np.ndarray:
        start, stop, _ = slice(start, stop).indices(self.length)
        return self.file.read(start * self.dtype.itemsize, self.dtype, max(0, stop - start))

    def counted(self, start: int, stop: int) -> np.ndarray:
        """Returns whether each of these tokens counts in the loss."""
        if not self.mask_file:
            return np.ones(stop - start, dtype=bool)
        return self.mask_file.read(start, _UINT8, stop - start) > 0

    def examples(self) -> tuple[np.ndarray, np.ndarray]:
        """Returns where each document begins, and its length."""
        offsets = self._offsets[:]
        starts = offsets[self._first_sequences[:]] // self.dtype.itemsize
        return starts, np.diff(starts, append=self.length)

    def sampled_lengths(self, limit: int) -> np.ndarray:
        """Returns the lengths of all documents, or of about `limit` of them, from evenly spaced windows."""
        if self.documents <= limit:
            _, all_lengths = self.examples()
            return all_lengths
        per_window = limit // _WINDOWS
        first_documents = np.linspace(0, self.documents - per_window - 1, _WINDOWS).astype(int)
        lengths = []
        for first in first_documents.tolist():
            sequences = self._first_sequences[first : first + per_window + 1]
            offsets = self._offsets[sequences[0] : sequences[-1] + 1]
            document_offsets = offsets[sequences - sequences[0]]
            lengths.append(np.diff(document_offsets) // self.dtype.itemsize)
        return np.concatenate(lengths)

    def starts(self, start: int, stop: int) -> np.ndarray:
        """Returns the positions from `start` to `stop` at which a document begins."""
        token_bytes = self.dtype.itemsize
        first, offsets = between(self._offsets, start * token_bytes, stop * token_bytes, end=self.file.size)
        if not len(offsets):
            return offsets
        _, beginning_documents = between(self._first_sequences, first, first + len(offsets), end=len(self._offsets))
        return offsets[beginning_documents - first] // token_bytes

    def use_version(self, file: DataFile) -> None:
        if file.path == self.file.path:
            self.file = file
        elif self.mask_file and file.path == self.mask_file.path:
            self.mask_file = file


@dataclass(frozen=True)
class _Index:
    """An .idx file. Its arrays stay in the file."""

    dtype: np.dtype  # Of the ids.
    documents: int
    offsets: StoredNumbers  # Each sequence's first byte.
    first_sequences: StoredNumbers  # Each document's first sequence.
    data_bytes: int  # The size that the .bin file must have.


def _read_index(file: DataFile) -> _Index:
    is_small = file.size <= _SMALL_INDEX_BYTES
    head = file.head(file.size if is_small else LFS_HEAD_BYTES)
    refuse_lfs_pointer(head[:LFS_HEAD_BYTES], file.path)
    if len(head) < _HEADER.size or not head.startswith(_MAGIC):
        raise InputError(f"{file.path} is not a Megatron index: it does not start with MMIDIDX.")
    _, version, code, sequences, boundaries = _HEADER.unpack_from(head)
    if version != _VERSION or code not in _TYPES:
        raise InputError(
            f"{file.path} has version {version} and type code {code}. Only version 1 with integers is read."
        )

    lengths_at = _HEADER.size
    offsets_at = lengths_at + sequences * _INT32.itemsize
    boundaries_at = offsets_at + sequences * _INT64.itemsize
    needed = boundaries_at + boundaries * _INT64.itemsize
    if file.size < needed:
        raise InputError(f"{file.path} is truncated: it has {file.size:,} of {needed:,} bytes.")

    dtype = _TYPES[code]
    documents = boundaries - 1 if sequences else 0
    offsets = StoredNumbers(file, offsets_at, _INT64, sequences)
    first_sequences = StoredNumbers(file, boundaries_at, _INT64, max(0, documents))

    def number_before(place: int, number_type: np.dtype) -> int:
        start = place - number_type.itemsize
        numbers = np.frombuffer(head, number_type, 1, start) if is_small else file.read(start, number_type, 1)
        return int(numbers[0])

    data_bytes = 0
    if sequences:
        last_length = number_before(offsets_at, _INT32)
        last_offset = number_before(boundaries_at, _INT64)
        data_bytes = last_offset + last_length * dtype.itemsize
    return _Index(dtype, documents, offsets, first_sequences, data_bytes)


def _find_mask(folder: Folder, prefix: str, tokens: int) -> DataFile | None:
    try:
        mask = DataFile.find(folder, prefix + MASK_SUFFIX)
    except FileNotFoundError:
        return None
    if mask.size != tokens:
        raise InputError(f"{mask.path} has {mask.size:,} bytes for {tokens:,} tokens. {_MISMATCH}")
    return mask


def write_index(stream: IO[bytes], dtype: np.dtype, sequences: Callable[[], Iterable[np.ndarray]]) -> None:
    """Writes an .idx file. Each call of `sequences` yields all blocks of rows (length, whether it ends a document)."""
    count = sum(len(block) for block in sequences())
    documents = sum(int(block[:, 1].sum()) for block in sequences())
    stream.write(_HEADER.pack(_MAGIC, _VERSION, _TYPE_CODES[dtype], count, documents + 1))

    for block in sequences():
        lengths = block[:, 0]
        stream.write(lengths.astype(_INT32).tobytes())

    bytes_before = 0
    for block in sequences():
        sizes = block[:, 0].astype(_INT64) * dtype.itemsize
        offsets = bytes_before + sizes.cumsum() - sizes
        stream.write(offsets.tobytes())
        bytes_before += int(sizes.sum())

    stream.write(struct.pack("<q", 0))  # The first document begins with the first sequence.
    sequences_before = 0
    for block in sequences():
        last_of_documents = sequences_before + np.flatnonzero(block[:, 1])
        stream.write((last_of_documents + 1).astype(_INT64).tobytes())
        sequences_before += len(block)
