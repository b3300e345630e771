"""Writes one pair of token files, in a way that can be continued after a kill."""

import contextlib
import fcntl
import json
import os
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np

from trainer.errors import TrainerError
from trainer.formats import megatron
from trainer.formats.token_manifest import PREFIX, SKIPPED
from trainer.prepare.chunks import EncodedChunk, Position
from trainer.prepare.counts import Counts, count_records, count_tokens, skipped_lines
from trainer.storage.folder import LocalFolder
from trainer.util import console

# Unfinished work lies in these hidden files.
_TOKENS = f".{PREFIX}.partial"
_MASK = ".mask.partial"  # It has one byte for each token of an example.
_SEQUENCES = ".sequences.partial"  # The index is made from it at the end.
_SKIPPED = f".{SKIPPED}.partial"
_BOOKMARK = ".bookmark.json"

_SEQUENCE_BYTES = 8  # A sequence has two int32: its length, and whether it ends a document.
_SEQUENCES_IN_A_BLOCK = 2**17


@dataclass
class Bookmark(Counts):
    """How far the work has come, in the inputs and in the unfinished files. It is stored under these names."""

    request: str  # It identifies the inputs and the options.
    input_index: int = 0
    passages_of_input: int = 0


class TokenWriter(contextlib.AbstractContextManager):
    """Continues from the bookmark that the same request left in the folder, if there is one."""

    def __init__(self, folder: Path, dtype: np.dtype, request: str) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.folder = folder
        self.dtype = dtype
        self._tokens = (folder / _TOKENS).open("a+b")
        self._sequences = (folder / _SEQUENCES).open("a+b")
        self._skipped = (folder / _SKIPPED).open("a+b")
        self._mask = (folder / _MASK).open("a+b")
        self._streams = [self._tokens, self._sequences, self._skipped, self._mask]
        self._lock()
        self.bookmark = self._find_bookmark(request)
        self._cut_back_to_bookmark()

    def _lock(self) -> None:
        try:
            fcntl.flock(self._sequences, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError as error:
            raise TrainerError(f"Another prepare is writing to {self.folder}.") from error
        except OSError:
            pass  # This file system has no locks.

    def _find_bookmark(self, request: str) -> Bookmark:
        """Returns the saved bookmark if it is this request's and its tokens are all there, or else a new one."""
        saved = LocalFolder(str(self.folder)).read(_BOOKMARK)
        if not saved:
            return Bookmark(request)
        stored = json.loads(saved)
        if stored["request"] == request:
            bookmark = Bookmark(**stored)
            written_bytes = self._tokens.tell()
            if written_bytes >= bookmark.tokens * self.dtype.itemsize:
                return bookmark
        console.warn(
            f"Starting again, because the unfinished work in {self.folder} has other inputs, options or rules."
        )
        (self.folder / _BOOKMARK).unlink()
        return Bookmark(request)

    def _cut_back_to_bookmark(self) -> None:
        """Drops whatever was written after the bookmark was saved."""
        bookmark = self.bookmark
        has_mask = bookmark.counted_tokens is not None
        self._tokens.truncate(bookmark.tokens * self.dtype.itemsize)
        self._sequences.truncate(bookmark.sequences * _SEQUENCE_BYTES)
        self._skipped.truncate(bookmark.skipped_bytes)
        self._mask.truncate(bookmark.tokens if has_mask else 0)

    def __exit__(self, *_: object) -> None:
        for stream in self._streams:
            stream.close()

    @property
    def position(self) -> Position:
        """The place in the inputs up to which everything has been written."""
        return Position(self.bookmark.input_index, self.bookmark.passages_of_input)

    @position.setter
    def position(self, position: Position) -> None:
        self.bookmark.input_index = position.input_index
        self.bookmark.passages_of_input = position.records_done

    def write(self, chunk: EncodedChunk) -> None:
        self.append(chunk.ids, chunk.sequences, chunk.counted)
        self._skipped.write(skipped_lines(chunk))
        self.bookmark.add(count_records(chunk))
        self.position = chunk.end

    def append(self, ids: np.ndarray, sequences: Sequence[tuple[int, bool]], counted: np.ndarray | None = None) -> None:
        """Adds tokens. `sequences` gives the length of each sequence in `ids`, and whether it ends a document."""
        if counted is not None:
            self._mask.write(counted.astype(np.uint8).tobytes())
        self._tokens.write(ids.astype(self.dtype).tobytes())
        self._sequences.write(np.array(sequences, dtype="<i4").tobytes())
        self.bookmark.add(count_tokens(ids, sequences, counted))

    def first_skipped(self) -> str:
        self._skipped.seek(0)
        return self._skipped.readline().decode().rstrip()

    def save_bookmark(self) -> None:
        """Syncs the files first, so that a bookmark never counts what a crash could lose."""
        for stream in self._streams:
            stream.flush()
            os.fsync(stream.fileno())
        LocalFolder(str(self.folder)).write(_BOOKMARK, json.dumps(asdict(self.bookmark)).encode())

    def publish(self) -> None:
        """Writes the index, and gives the files their final names."""
        self.save_bookmark()
        with LocalFolder(str(self.folder)).create(f"{PREFIX}.idx") as stream:
            megatron.write_index(stream, self.dtype, self._sequence_blocks)
        (self.folder / _TOKENS).replace(self.folder / f"{PREFIX}.bin")
        if self.bookmark.counted_tokens is not None:
            (self.folder / _MASK).replace(self.folder / f"{PREFIX}{megatron.MASK_SUFFIX}")
        self.publish_skipped()

    def publish_skipped(self) -> None:
        if self.bookmark.skipped_records:
            (self.folder / _SKIPPED).replace(self.folder / SKIPPED)

    def clean_up(self) -> None:
        """Removes what is left of the unfinished work."""
        for name in (_BOOKMARK, _TOKENS, _SKIPPED, _MASK, _SEQUENCES):
            (self.folder / name).unlink(missing_ok=True)

    @staticmethod
    def left_unfinished(folder: Path) -> bool:
        return (folder / _SEQUENCES).exists()

    @staticmethod
    def request_left_in(folder: Path) -> str | None:
        """Returns the request of a folder's bookmark, if it has one."""
        saved = LocalFolder(str(folder)).read(_BOOKMARK)
        return json.loads(saved)["request"] if saved else None

    def _sequence_blocks(self) -> Iterator[np.ndarray]:
        self._sequences.seek(0)
        while block := self._sequences.read(_SEQUENCES_IN_A_BLOCK * _SEQUENCE_BYTES):
            yield np.frombuffer(block, dtype="<i4").reshape(-1, 2)
