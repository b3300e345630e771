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

    So a checkpoint gets the whole history whatever has happened to run.dir, and the copy there is made whole again.
    """

    def __init__(self, folder: LocalFolder, name: str, earlier: IO[bytes] | None) -> None:
        """Begins with the whole lines of `earlier`, since a kill can cut the last one short."""
        self._folder, self._name, self._path = folder, name, Path(folder.url, name)
        self._lock = threading.RLock()
        self._spool: IO[bytes] | None = None
        with contextlib.suppress(OSError):
            self._spool = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        self._spooled, self._in_memory = 0, bytearray()  # Memory holds what a full disk does not take.
        self._copy: IO[bytes] | None = None
        self._copied, self._behind = 0, False
        cut_off = b""
        while earlier and (block := earlier.read(_BLOCK_BYTES)):
            lines, newline, cut_off = (cut_off + block).rpartition(b"\n")
            self._keep(lines + newline)

    def append(self, line: bytes) -> None:
        with self._lock:
            self._keep(line)
            self.update_copy()

    def content(self) -> Iterator[bytes]:
        """Returns the content as it is now, to be read later."""
        with self._lock:
            return self._blocks(0, self._spooled + len(self._in_memory))

    def update_copy(self) -> None:
        """Brings the folder's file up to date. The run outlives a disk that is full or gone."""
        try:
            self._folder.require_writable()
            if self._copy and self._size_in_folder() == self._copied:
                self._fill(self._copy)
            else:
                self._copy, self._copied = None, 0
                with self._folder.draft(self._name) as path:
                    self._fill(copy := path.open("wb"))
                    os.fsync(copy.fileno())
                self._copy = copy
            self._behind = False
        except OSError as error:
            if not self._behind:
                console.warn(f"Cannot write to {self._path}: {error.strerror or error}. Will try again.")
            self._behind = True

    def _fill(self, copy: IO[bytes]) -> None:
        for block in self._blocks(self._copied, self._spooled + len(self._in_memory)):
            while block:
                written = os.pwrite(copy.fileno(), block, self._copied)
                self._copied, block = self._copied + written, block[written:]
        os.close(os.dup(copy.fileno()))  # NFS shows other hosts what was written before a close.

    def _size_in_folder(self) -> int | None:
        """Returns the size of the folder's file, if that is still the one that this journal has opened."""
        with contextlib.suppress(OSError):
            if self._copy and os.path.samestat(found := self._path.stat(), os.fstat(self._copy.fileno())):
                return found.st_size
        return None

    def _keep(self, data: bytes) -> None:
        self._in_memory += data
        with contextlib.suppress(OSError):
            written = os.pwrite(self._spool.fileno(), self._in_memory, self._spooled) if self._spool else 0
            self._spooled += written
            del self._in_memory[:written]

    def _blocks(self, start: int, stop: int) -> Iterator[bytes]:
        while start < stop:
            count = min(stop - start, _BLOCK_BYTES)
            with self._lock:
                if self._spool and start < self._spooled:
                    block = os.pread(self._spool.fileno(), count, start)
                else:
                    block = bytes(self._in_memory[start - self._spooled : start - self._spooled + count])
            yield block
            start += len(block)
