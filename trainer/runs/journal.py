"""A file of a run that only grows, such as metrics.jsonl."""

import contextlib
import os
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from trainer.storage.folder import LocalFolder
from trainer.util import console

_BLOCK_BYTES = 2**22


class Journal:
    """Keeps the content in a file with no name, which nobody can delete or cut short, and copies it into the folder.

    So a checkpoint gets all records whatever has happened to run.dir, and the copy there is made whole again.
    """

    def __init__(self, folder: LocalFolder, name: str, earlier: IO[bytes] | None) -> None:
        """Begins with the whole lines of `earlier`, since a kill can cut the last one short."""
        self._folder = folder
        self._name = name
        self._path = Path(folder.url, name)
        self._lock = threading.RLock()
        self._spool: IO[bytes] | None = None
        with contextlib.suppress(OSError):
            self._spool = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        self._spooled_bytes = 0
        self._in_memory = bytearray()  # The end of the content, if a full disk has not taken it.
        self._copy: IO[bytes] | None = None  # The file in the folder.
        self._copied_bytes = 0
        self._is_behind = False
        if earlier:
            self._keep_whole_lines(earlier)

    def append(self, line: bytes) -> None:
        with self._lock:
            self._keep(line)
            self.update_copy()

    def content(self) -> Iterator[bytes]:
        """Returns the content as it is now, to be read later."""
        with self._lock:
            return self._blocks(0, self._size)

    def update_copy(self) -> None:
        """Brings the folder's file up to date. The run outlives a disk that is full or gone."""
        try:
            self._folder.require_writable()
            if self._copy and self._size_in_folder() == self._copied_bytes:
                self._fill(self._copy)
            else:
                self._replace_copy()
            self._is_behind = False
        except OSError as error:
            if not self._is_behind:
                console.warn(f"Cannot write to {self._path}: {error.strerror or error}. Will try again.")
            self._is_behind = True

    @property
    def _size(self) -> int:
        return self._spooled_bytes + len(self._in_memory)

    def _replace_copy(self) -> None:
        self._copy = None
        self._copied_bytes = 0
        with self._folder.draft(self._name) as path:
            copy = path.open("wb")
            self._fill(copy)
            os.fsync(copy.fileno())
        self._copy = copy

    def _fill(self, copy: IO[bytes]) -> None:
        """Writes what the copy lacks. A write may take only a part of its block."""
        for block in self._blocks(self._copied_bytes, self._size):
            while block:
                written = os.pwrite(copy.fileno(), block, self._copied_bytes)
                self._copied_bytes += written
                block = block[written:]
        os.close(os.dup(copy.fileno()))  # NFS shows other hosts what was written before a close.

    def _size_in_folder(self) -> int | None:
        """Returns the size of the folder's file, if that is still the one that this journal has opened."""
        if not self._copy:
            return None
        with contextlib.suppress(OSError):
            found = self._path.stat()
            if os.path.samestat(found, os.fstat(self._copy.fileno())):
                return found.st_size
        return None

    def _keep_whole_lines(self, stream: IO[bytes]) -> None:
        cut_off = b""
        while block := stream.read(_BLOCK_BYTES):
            lines, newline, cut_off = (cut_off + block).rpartition(b"\n")
            self._keep(lines + newline)

    def _keep(self, data: bytes) -> None:
        """Adds to the content, and moves as much of it from memory to the spool as the disk takes."""
        self._in_memory += data
        with contextlib.suppress(OSError):
            written = os.pwrite(self._spool.fileno(), self._in_memory, self._spooled_bytes) if self._spool else 0
            self._spooled_bytes += written
            del self._in_memory[:written]

    def _blocks(self, start: int, stop: int) -> Iterator[bytes]:
        while start < stop:
            count = min(stop - start, _BLOCK_BYTES)
            with self._lock:
                if self._spool and start < self._spooled_bytes:
                    block = os.pread(self._spool.fileno(), count, start)
                else:
                    offset = start - self._spooled_bytes
                    block = bytes(self._in_memory[offset : offset + count])
            yield block
            start += len(block)
