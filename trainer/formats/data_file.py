"""A file of token ids, read by position. Unlike a memory map, that turns a lost or shortened file into an error."""

import itertools
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from trainer.errors import InputError
from trainer.storage.folder import FileVersion, Folder, LocalFolder

_SEARCH_BLOCK = 2**12  # A read of this many numbers costs little more than a read of one.


@dataclass(frozen=True, eq=False)
class DataFile:
    """A file of a folder, on a disk or in S3, as it was when it was found."""

    folder: Folder
    name: str
    version: FileVersion

    @classmethod
    def find(cls, folder: Folder, name: str) -> "DataFile":
        """Raises FileNotFoundError if the folder has no such file."""
        return cls(folder, name, folder.stat(name))

    @classmethod
    def at(cls, path: Path) -> "DataFile":
        """Finds a file on a disk."""
        return cls.find(LocalFolder(str(path.parent)), path.name)

    @property
    def path(self) -> str:
        return self.folder.path_of(self.name)

    @property
    def size(self) -> int:
        return self.version.size

    def has_changed(self) -> bool:
        """Whether the file has been written to, replaced or touched since it was found."""
        return self._current_version() != self.version

    def now(self) -> "DataFile":
        """Returns the file as it is now."""
        return DataFile(self.folder, self.name, self._current_version())

    def read(self, offset: int, dtype: np.dtype, count: int) -> np.ndarray:
        """Reads `count` numbers, of which the first begins `offset` bytes into the file."""
        numbers = np.empty(count, dtype)
        bytes_read = self.folder.read_into(self.name, self.version, offset, numbers.view(np.uint8).data)
        if bytes_read < numbers.nbytes:
            raise InputError(f"{self.path} has been cut short. Restore it, and run the same command.")
        return numbers

    def head(self, limit: int) -> bytes:
        """Returns the first `limit` bytes, or the whole file if it is shorter."""
        return self.read(0, np.dtype(np.uint8), min(limit, self.size)).tobytes()

    def _current_version(self) -> FileVersion:
        try:
            return self.folder.stat(self.name)
        except FileNotFoundError as error:
            raise OSError(f"{self.path} is gone. Is its folder still mounted?") from error


@dataclass(frozen=True)
class StoredNumbers:
    """An array in a file, such as an index of a billion documents. Only the part that is asked for is read."""

    file: DataFile
    offset: int
    dtype: np.dtype
    length: int

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, part: slice) -> np.ndarray:
        start, stop, _ = part.indices(self.length)
        return self.file.read(self.offset + start * self.dtype.itemsize, self.dtype, max(0, stop - start))


Numbers = StoredNumbers | np.ndarray  # Both have a length, and a slice of either is an array.


def between(rising: Numbers, low: int, high: int, end: int) -> tuple[int, np.ndarray]:
    """Finds the numbers from `low` to below `high`. Returns the index of the first, and the numbers.

    The numbers rise from 0 towards `end`. Where they do so about evenly, one read finds them, even among a million.
    """
    start, nearby = _block_around(rising, low, end)
    while start + len(nearby) < len(rising) and nearby[-1] < high:
        following = rising[start + len(nearby) : start + 4 * len(nearby)]
        nearby = np.concatenate([nearby, following])
    first, stop = np.searchsorted(nearby, [low, high])
    return start + int(first), nearby[first:stop]


def _block_around(rising: Numbers, wanted: int, end: int) -> tuple[int, np.ndarray]:
    """Returns a block of the numbers in which `wanted` belongs, after its index. This is an interpolation search."""
    # All numbers before the index `left` are below `wanted`, and none from `right` on is.
    left, left_value = 0, 0
    right, right_value = len(rising), end
    for attempt in itertools.count(1):
        # Each third guess halves the range, which bounds the search where the numbers rise unevenly.
        share = 0.5 if attempt % 3 == 0 else (wanted - left_value) / max(1, right_value - left_value)
        guess = left + int(share * (right - left))
        start = max(left, min(guess - _SEARCH_BLOCK // 2, right - _SEARCH_BLOCK))
        block = rising[start : start + _SEARCH_BLOCK].astype(np.int64)
        if start > left and block[0] >= wanted:
            right, right_value = start, int(block[0])
        elif start + len(block) < right and block[-1] < wanted:
            left, left_value = start + len(block), int(block[-1])
        else:
            break
    return start, block
