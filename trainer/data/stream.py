"""The parts of a source as one stream of tokens. Positions count from the first token of the first part."""

import bisect
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from trainer.data.source_files import DISK_THREADS, S3_THREADS
from trainer.formats.token_part import TokenPart
from trainer.util.background import map_in_background

Item = TypeVar("Item")
Result = TypeVar("Result")

_THREADS_FOR_A_SAMPLE = 4  # In S3, for a sample that takes several requests. Many samples are read at once.


class Piece(NamedTuple):
    """A part's share of a stretch of the stream, in the part's own positions."""

    part: TokenPart
    start: int
    stop: int

    def read(self) -> np.ndarray:
        return self.part.read(self.start, self.stop)

    def counted(self) -> np.ndarray:
        return self.part.counted(self.start, self.stop)


class TokenStream:
    """Reads across the parts. It does not ask whether a file on a disk has changed; `Source` does."""

    def __init__(self, parts: Sequence[TokenPart], is_in_s3: bool) -> None:
        self.parts = parts
        self.is_in_s3 = is_in_s3
        self.scan_threads = S3_THREADS if is_in_s3 else DISK_THREADS
        self._ends = list(itertools.accumulate(part.length for part in parts))
        self.length = self._ends[-1]

    def read(self, start: int, stop: int) -> np.ndarray:
        ids = self.read_each(Piece.read, self.pieces(start, stop))
        return ids[0] if len(ids) == 1 else np.concatenate(ids)

    def counted(self, start: int, stop: int) -> np.ndarray:
        """Returns whether each of these tokens counts in the loss."""
        return np.concatenate(self.read_each(Piece.counted, self.pieces(start, stop)))

    def examples(self) -> tuple[np.ndarray, np.ndarray]:
        """Returns where each example begins, and its length."""
        all_starts = []
        all_lengths = []
        of_parts = map_in_background(lambda part: part.examples(), self.parts, DISK_THREADS)
        for (starts, lengths), (_, span) in zip(of_parts, self.spans(), strict=True):
            all_starts.append(span.start + starts.astype(np.int64))
            all_lengths.append(lengths)
        return np.concatenate(all_starts), np.concatenate(all_lengths)

    def stored_starts(self, start: int, stop: int) -> np.ndarray:
        """Returns the positions from `start` to `stop` at which the files begin a document, or a row."""
        pieces = self.pieces(start, stop)
        of_pieces = self.read_each(lambda piece: piece.part.starts(piece.start, piece.stop), pieces)
        found = [np.empty(0, np.int64)]
        position = start
        for piece, starts in zip(pieces, of_pieces, strict=True):
            found.append(position + (starts - piece.start))
            position += piece.stop - piece.start
        return np.concatenate(found)

    def read_each(self, read: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
        """Makes the several reads of one sample. Those from S3 overlap."""
        if not self.is_in_s3 or len(items) == 1:
            return [read(item) for item in items]
        return list(map_in_background(read, items, _THREADS_FOR_A_SAMPLE))

    def pieces(self, start: int, stop: int) -> list[Piece]:
        """Returns the pieces that make up a stretch of the stream."""
        pieces = []
        index = bisect.bisect_right(self._ends, start)
        stop = min(stop, self.length)
        while start < stop:
            part = self.parts[index]
            end = self._ends[index]
            offset = end - part.length
            if part.length:
                pieces.append(Piece(part, start - offset, min(stop, end) - offset))
            start = end
            index += 1
        return pieces

    def spans(self) -> Iterator[tuple[TokenPart, range]]:
        """Yields each part with its place in the stream."""
        for part, end in zip(self.parts, self._ends, strict=True):
            yield part, range(end - part.length, end)
