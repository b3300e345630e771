"""Copies files from S3 into a node's cache, over many streams. Nodes that share the cache share the work."""

import collections
import contextlib
import fcntl
import os
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any

from trainer.storage.folder import S3Folder, modified_ns
from trainer.storage.ranges import ALONE, Range

_SILENCE_S = 600  # Another process that holds a file's lock and writes nothing for this long has hung.
_POLL_S = 0.5


def fetch_files(remote: S3Folder, objects: Mapping[str, Any], local: Path, on_progress: Callable[[], None]) -> None:
    """Copies the objects that `local` lacks. A file gets its name only once it is whole, and a cut-off copy goes on."""
    last_sizes = None
    last_progress = time.monotonic()
    while True:
        missing = {name: item for name, item in objects.items() if not (local / name).exists()}
        if not missing:
            return
        _copy_unlocked(remote, missing, local, on_progress)

        # Other processes hold what is still missing. They are waited for as long as their copies grow.
        their_sizes = {name: _size(_partial(local / name)) for name in missing if not (local / name).exists()}
        if their_sizes != last_sizes:
            last_sizes = their_sizes
            last_progress = time.monotonic()
            on_progress()
        elif time.monotonic() - last_progress > _SILENCE_S:
            raise OSError(f"Another process holds {_partial(local / min(their_sizes))}, and has stopped fetching it.")
        if their_sizes:
            time.sleep(_POLL_S)


def bytes_missing(objects: Mapping[str, Any], local: Path) -> int:
    """Returns how much of the objects is yet to be copied. A cut-off copy counts with what it has."""
    missing = 0
    for name, item in objects.items():
        if not (local / name).exists():
            missing += item["Size"] - _size(_partial(local / name))
    return missing


def _copy_unlocked(remote: S3Folder, objects: Mapping[str, Any], local: Path, on_progress: Callable[[], None]) -> None:
    """Copies those of the objects that no other process is copying. Each is locked only when its turn comes."""
    copies: collections.deque[IO[bytes]] = collections.deque()  # The next block belongs to the first of these.

    def requests() -> Iterator[Range]:
        for name, item in objects.items():
            copy = _lock(local / name)
            if not copy:
                continue
            copies.append(copy)
            done = copy.seek(0, os.SEEK_END)
            for request in ALONE.split({name: item["Size"] - done}):
                yield Range(name, done + request.start, request.length)

    try:
        for (name, start, length), block in ALONE.read(remote, requests()):
            copies[0].write(block)
            on_progress()
            if start + length == objects[name]["Size"]:
                _finish(remote, name, objects[name], copies[0], local / name)
                copies.popleft().close()
    finally:
        for copy in copies:
            with contextlib.suppress(OSError):
                copy.close()


def _lock(target: Path) -> IO[bytes] | None:
    """Opens and locks the partial copy of a file. Returns None if another process holds it, or has finished it."""
    target.parent.mkdir(parents=True, exist_ok=True)
    if target.exists():
        return None
    copy = os.fdopen(os.open(_partial(target), os.O_WRONLY | os.O_CREAT, 0o666), "wb")
    try:
        fcntl.flock(copy, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        copy.close()
        return None
    except OSError:
        pass  # This file system has no locks. Two processes then write the same bytes at the same places.
    if target.exists():
        copy.close()
        _partial(target).unlink(missing_ok=True)
        return None
    return copy


def _finish(remote: S3Folder, name: str, listed: Mapping[str, Any], copy: IO[bytes], target: Path) -> None:
    """Gives a whole copy its name, unless the object was replaced while it was being copied."""
    copy.flush()
    os.fsync(copy.fileno())
    # An object of one request cannot be a mix of two versions.
    if listed["Size"] > ALONE.request_bytes and remote.version(name) != str(modified_ns(listed)):
        _partial(target).unlink(missing_ok=True)
        raise OSError(f"{remote}/{name} was replaced while it was being fetched.")
    with contextlib.suppress(FileNotFoundError, PermissionError):
        # With the object's own time, the copies on all nodes look alike, and only one node has to scan them.
        os.utime(_partial(target), ns=(time.time_ns(), modified_ns(listed)))
    with contextlib.suppress(FileNotFoundError):
        _partial(target).replace(target)


def _partial(target: Path) -> Path:
    return target.with_name(f".{target.name}.partial")


def _size(path: Path) -> int:
    try:
        return path.stat().st_size
    except FileNotFoundError:
        return 0
