"""A file of token ids, read by position. Unlike a memory map, that turns a lost or shortened file into an error."""

import bisect
import functools
import io
import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from trainer.errors import InputError

_SEARCH_BLOCK = 2**10  # A read of this many numbers costs no more than a read of one.


@dataclass(frozen=True)
class DataFile:
    """A file as it was when it was found. Once it has been written to, `now` returns one that is not equal."""

    path: Path
    size: int
    modified_ns: int

    @classmethod
    def at(cls, path: Path) -> "DataFile":
        found = path.stat()
        return cls(path, found.st_size, found.st_mtime_ns)

    def now(self) -> "DataFile":
        try:
            return self.at(self.path)
        except FileNotFoundError as error:
            raise OSError(f"{self.path} is gone. Is its folder still mounted?") from error

    def read(self, offset: int, dtype: np.dtype, count: int) -> np.ndarray:
        ids = np.empty(count, dtype)
        unread, stream = ids.view(np.uint8).data, _opened(self)  # Held, since another thread may evict it meanwhile.
        while unread and (done := os.preadv(stream.fileno(), [unread], offset + ids.nbytes - len(unread))):
            unread = unread[done:]
        if unread:
            raise InputError(f"{self.path} has been cut short. Restore it, and run the same command.")
        return ids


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


def between(rising: StoredNumbers | np.ndarray, low: int, high: int) -> tuple[int, np.ndarray]:
    """Returns the numbers from `low` to below `high`, and before them the index of the first."""
    blocks = range(0, len(rising), _SEARCH_BLOCK)
    start = max(0, bisect.bisect_left(blocks, low, key=lambda at: rising[at : at + 1][0]) - 1) * _SEARCH_BLOCK
    size = 2 * _SEARCH_BLOCK
    while len(near := rising[start : start + size].astype(np.int64)) == size and near[-1] < high:
        size *= 4
    first, last = np.searchsorted(near, [low, high])
    return start + int(first), near[first:last]


@functools.lru_cache(maxsize=256)  # A corpus may have thousands of files.
def _opened(file: DataFile) -> io.FileIO:
    return io.FileIO(file.path)
