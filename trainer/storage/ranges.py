"""Reads many ranges of a folder's files at once. One stream from S3 gives about 90 MB/s, whatever the network."""

from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple

from trainer.storage.folder import Folder, LocalFolder
from trainer.util.prefetch import prefetch

_DISK_STREAMS = 8


class Range(NamedTuple):
    """Some bytes of a file."""

    name: str
    start: int
    length: int


@dataclass(frozen=True)
class Reading:
    """How a process reads. It holds about `streams` requests of `request_bytes` in memory."""

    request_bytes: int
    streams: int

    def for_folder(self, folder: Folder) -> "Reading":
        """Returns this reading for S3, and a smaller one for a disk, because large requests save only S3's work."""
        if not isinstance(folder, LocalFolder):
            return self
        return Reading(min(self.request_bytes, ALONE.request_bytes), min(self.streams, _DISK_STREAMS))

    def split(self, sizes: Mapping[str, int]) -> Iterator[Range]:
        """Cuts whole files into requests. An empty file gets one too."""
        for name, size in sizes.items():
            for start in range(0, max(size, 1), self.request_bytes):
                yield Range(name, start, min(self.request_bytes, size - start))

    def read(self, folder: Folder, ranges: Iterable[Range]) -> Iterator[tuple[Range, bytes]]:
        """Yields the ranges in their order, with their content."""

        def read_one(wanted: Range) -> tuple[Range, bytes]:
            return wanted, folder.read_range(wanted.name, wanted.start, wanted.length)

        pool = ThreadPoolExecutor(self.streams, "read")
        try:
            yield from prefetch(lambda wanted: pool.submit(read_one, wanted), ranges, self.streams)
        finally:
            pool.shutdown(wait=False, cancel_futures=True)


ALONE = Reading(request_bytes=2**22, streams=64)  # One process does all the reading.
SMALL = Reading(request_bytes=2**23, streams=3)  # For little memory.


def reading_among(ranks: int) -> Reading:
    """Returns how each rank reads its share. Its requests are few, since S3 answers 5,500 a second for a prefix."""
    return Reading(request_bytes=2**28, streams=3 if ranks > 8 else 6)
