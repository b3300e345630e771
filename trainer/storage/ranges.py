"""Reads many ranges of a folder's files at once. One stream from S3 gives about 90 MB/s, whatever the network."""

from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple

from trainer.storage.folder import Folder, LocalFolder
from trainer.util.prefetch import prefetch


class Range(NamedTuple):
    name: str
    start: int
    length: int


@dataclass(frozen=True)
class Reading:
    """How a process reads. It holds about `streams` requests of `request_bytes` in memory."""

    request_bytes: int
    streams: int

    def for_folder(self, folder: Folder) -> "Reading":
        """Large requests save only S3's work, so a disk is read in small ones."""
        small = min(self.request_bytes, ALONE.request_bytes)
        return Reading(small, min(self.streams, 8)) if isinstance(folder, LocalFolder) else self

    def split(self, sizes: Mapping[str, int]) -> Iterator[Range]:
        """Cuts whole files into requests. An empty file gets one too."""
        for name, size in sizes.items():
            for start in range(0, max(size, 1), self.request_bytes):
                yield Range(name, start, min(self.request_bytes, size - start))

    def read(self, folder: Folder, ranges: Iterable[Range]) -> Iterator[tuple[Range, bytes]]:
        """Yields the ranges in their order, with their content."""
        pool = ThreadPoolExecutor(self.streams, "read")
        try:
            yield from prefetch(
                lambda wanted: pool.submit(lambda: (wanted, folder.read_range(*wanted))), ranges, self.streams
            )
        finally:
            pool.shutdown(wait=False, cancel_futures=True)


ALONE = Reading(2**22, 64)  # One process does all the reading.
SMALL = Reading(2**23, 3)  # For little memory.


def reading_among(ranks: int) -> Reading:
    """Returns how each rank reads its share. Its requests are few, since S3 answers 5,500 a second for a prefix."""
    return Reading(2**28, 3 if ranks > 8 else 6)
