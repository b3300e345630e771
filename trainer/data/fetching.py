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
    sizes, moved_at = None, time.monotonic()
    while missing := [name for name in objects if not (local / name).exists()]:
        _copy_unlocked(remote, {name: objects[name] for name in missing}, local, on_progress)
        theirs = {name: _size(_partial(local / name)) for name in missing if not (local / name).exists()}
        if theirs != sizes:
            sizes, moved_at = theirs, time.monotonic()
            on_progress()
        elif time.monotonic() - moved_at > _SILENCE_S:
            raise OSError(f"Another process holds {_partial(local / min(theirs))}, and has stopped fetching it.")
        if theirs:
            time.sleep(_POLL_S)


def bytes_missing(objects: Mapping[str, Any], local: Path) -> int:
    wanted = {local / name: item["Size"] for name, item in objects.items()}
    return sum(size - _size(_partial(path)) for path, size in wanted.items() if not path.exists())


def _copy_unlocked(remote: S3Folder, objects: Mapping[str, Any], local: Path, on_progress: Callable[[], None]) -> None:
    """Copies those of the objects that no other process is copying. Each is locked only when its turn comes."""
    copies: collections.deque[IO[bytes]] = collections.deque()

    def requests() -> Iterator[Range]:
        for name, item in objects.items():
            if copy := _lock(local / name):
                copies.append(copy)
                done = copy.seek(0, os.SEEK_END)
                yield from (
                    Range(name, done + start, length) for _, start, length in ALONE.split({name: item["Size"] - done})
                )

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
