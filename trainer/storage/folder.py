"""A folder on a disk or in S3, behind one interface. Every failure is an OSError."""

import contextlib
import functools
import io
import os
import tempfile
import uuid
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import IO, Any, NamedTuple

from trainer.storage import s3
from trainer.storage.s3_errors import ConditionError

_FILES_KEPT_OPEN = 256  # A corpus may have thousands of files.
_DOWNLOAD_BUFFER_BYTES = 2**23


class FileVersion(NamedTuple):
    """What tells one state of a file from another, without reading it."""

    size: int
    modified_ns: int
    etag: str = ""  # Only S3 has one. Its times are whole seconds, so they may not show a change.


def open_folder(url: str | Path) -> "Folder":
    return S3Folder(str(url)) if str(url).startswith("s3://") else LocalFolder(str(url))


def as_folder(place: "Path | Folder") -> "Folder":
    return LocalFolder(str(place)) if isinstance(place, Path) else place


@contextlib.contextmanager
def on_a_disk(folder: "Folder", names: Collection[str]) -> Iterator[Path]:
    """Gives a folder's absolute path. For S3, that is a temporary folder with those of the small files that it has."""
    if isinstance(folder, LocalFolder):
        yield Path(folder.url).absolute()
        return
    with tempfile.TemporaryDirectory() as scratch:
        for name in folder.files().keys() & names:
            Path(scratch, name).write_bytes(folder.read(name) or b"")
        yield Path(scratch)


class Folder(ABC):
    """Files under one path or S3 prefix. Their names are relative to it."""

    def __init__(self, url: str) -> None:
        self.url = url.rstrip("/") or "/"

    def __str__(self) -> str:
        return self.url

    def __truediv__(self, name: str) -> "Folder":
        return type(self)(f"{self.url}/{name}")

    def path_of(self, name: str) -> str:
        """Returns the path or the address of a file, as a user would write it."""
        if self.url == ".":
            return name
        return f"{self.url.rstrip('/')}/{name}"

    def read(self, name: str) -> bytes | None:
        """Returns a file's content, or None if there is no such file."""
        try:
            with self.open(name) as stream:
                return stream.read()
        except (FileNotFoundError, NotADirectoryError):
            return None

    def read_range(self, name: str, start: int, length: int) -> bytes:
        """Returns that many bytes of a file, or fewer where it ends before."""
        with self.open(name) as stream:
            stream.seek(start)
            return stream.read(length)

    def has(self, name: str) -> bool:
        try:
            self.stat(name)
        except (FileNotFoundError, NotADirectoryError):
            return False
        return True

    def version(self, name: str) -> str:
        """Returns a text that changes when the file is written again. The manifests of token files depend on it."""
        return str(self.stat(name).modified_ns)

    def delete_all(self, names: Collection[str]) -> None:
        for name in names:
            self.delete(name)

    @abstractmethod
    def files(self, recursive: bool = False) -> dict[str, int]:
        """Returns the files' sizes, by relative name. A folder that does not exist is empty."""

    @abstractmethod
    def folders(self) -> list[str]: ...

    @abstractmethod
    def stat(self, name: str) -> FileVersion:
        """Returns the version that a file has now, or raises FileNotFoundError."""

    @abstractmethod
    def read_into(self, name: str, version: FileVersion, start: int, buffer: memoryview) -> int:
        """Fills a buffer from a file's byte `start` on. Returns how many bytes it got: fewer if the file ends before.

        This is `read_range` for a file that is read again and again, and whose `version` the caller has from `stat`.
        S3 refuses the read if the object has other content by now. A disk does not, so the caller compares versions.
        """

    @abstractmethod
    def open(self, name: str) -> IO[bytes]: ...

    @abstractmethod
    def create(self, name: str) -> contextlib.AbstractContextManager[IO[bytes]]:
        """Opens a new file for writing. Its content is durable once the block ends."""

    @abstractmethod
    def write(self, name: str, content: bytes, durable: bool = True) -> None:
        """Replaces a file in one step: readers see the old content or the new, never a part."""

    @abstractmethod
    def delete(self, name: str) -> None:
        """Deletes a file, if it exists."""

    @abstractmethod
    def delete_if_empty(self) -> None: ...


class LocalFolder(Folder):
    """A folder on a disk, or on a mounted file system."""

    def files(self, recursive: bool = False) -> dict[str, int]:
        sizes = {}
        for entry in self._entries():
            with contextlib.suppress(FileNotFoundError):  # Deleted since it was listed.
                if not entry.is_dir():
                    sizes[entry.name] = entry.stat().st_size
                elif recursive:
                    below = (self / entry.name).files(recursive=True)
                    sizes |= {f"{entry.name}/{name}": size for name, size in below.items()}
        return sizes

    def folders(self) -> list[str]:
        return [entry.name for entry in self._entries() if entry.is_dir()]

    def stat(self, name: str) -> FileVersion:
        # This runs for each sample, and making a Path would take longer than the call itself.
        found = os.stat(self.path_of(name))  # noqa: PTH116
        return FileVersion(found.st_size, found.st_mtime_ns)

    def read_into(self, name: str, version: FileVersion, start: int, buffer: memoryview) -> int:
        stream = _kept_open(self.path_of(name), version)  # The name keeps it open if another thread evicts it.
        filled = 0
        while filled < len(buffer):
            count = os.preadv(stream.fileno(), [buffer[filled:]], start + filled)
            if not count:
                break
            filled += count
        return filled

    def open(self, name: str) -> IO[bytes]:
        return Path(self.url, name).open("rb")

    def open_new(self, name: str) -> IO[bytes]:
        Path(self.url).mkdir(parents=True, exist_ok=True)
        return Path(self.url, name).open("wb")

    @contextlib.contextmanager
    def create(self, name: str, durable: bool = True) -> Iterator[IO[bytes]]:
        with self.open_new(name) as stream:
            yield stream
            if durable:
                _sync(stream)

    @contextlib.contextmanager
    def draft(self, name: str) -> Iterator[Path]:
        """Gives a path to write to. That file takes the name when the block ends."""
        Path(self.url).mkdir(parents=True, exist_ok=True)
        path = Path(self.url, f".{name}.{uuid.uuid4().hex[:8]}.draft")
        try:
            yield path
            path.replace(Path(self.url, name))
        finally:
            path.unlink(missing_ok=True)

    def write(self, name: str, content: bytes, durable: bool = True) -> None:
        with self.draft(name) as path, path.open("wb") as stream:
            stream.write(content)
            if durable:
                _sync(stream)
        if durable:
            self._sync_names()

    def require_writable(self) -> None:
        """Raises an error if this process may no longer add to a file that it has open here."""

    def delete(self, name: str) -> None:
        Path(self.url, name).unlink(missing_ok=True)

    def delete_if_empty(self) -> None:
        with contextlib.suppress(OSError):
            Path(self.url).rmdir()

    def _entries(self) -> list[os.DirEntry[str]]:
        try:
            with os.scandir(self.url) as entries:
                return list(entries)
        except (FileNotFoundError, NotADirectoryError):
            return []

    def _sync_names(self) -> None:
        with contextlib.suppress(OSError):  # Some network file systems cannot sync a folder.
            descriptor = os.open(self.url, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)


@functools.lru_cache(maxsize=_FILES_KEPT_OPEN)
def _kept_open(path: str, _version: FileVersion) -> io.FileIO:
    """Opens a file once for each version, because a new version may be another file under the same name."""
    return io.FileIO(path)


def _sync(stream: IO[bytes]) -> None:
    stream.flush()
    os.fsync(stream.fileno())


class S3Folder(Folder):
    """The objects under a prefix, with an address of the form s3://bucket/prefix."""

    def __init__(self, url: str) -> None:
        super().__init__(url)
        bucket, _, path = self.url.removeprefix("s3://").partition("/")
        self.bucket = s3.Bucket(bucket)
        self.prefix = f"{path}/" if path else ""

    def objects(self, recursive: bool = False) -> dict[str, dict[str, Any]]:
        """Returns what S3 lists of each file, by relative name. Other tools mark folders with keys that end in /."""
        listed = self._list("Contents", recursive)
        return {item["Key"].removeprefix(self.prefix): item for item in listed if not item["Key"].endswith("/")}

    def files(self, recursive: bool = False) -> dict[str, int]:
        return {name: item["Size"] for name, item in self.objects(recursive).items()}

    def folders(self) -> list[str]:
        listed = self._list("CommonPrefixes", recursive=False)
        return [item["Prefix"].removeprefix(self.prefix).rstrip("/") for item in listed]

    def stat(self, name: str) -> FileVersion:
        head = self.bucket.call("head_object", Key=self.prefix + name)
        return FileVersion(head["ContentLength"], modified_ns(head), head["ETag"])

    def read(self, name: str) -> bytes | None:
        try:
            return self.bucket.call("get_object", Key=self.prefix + name)["Body"]
        except FileNotFoundError:
            return None

    def read_range(self, name: str, start: int, length: int) -> bytes:
        return self._get_range(name, start, length)["Body"] if length else b""

    def read_into(self, name: str, version: FileVersion, start: int, buffer: memoryview) -> int:
        available = max(0, version.size - start)  # S3 refuses a range that begins after the end.
        content = self.read_version(name, version, start, min(len(buffer), available))
        buffer[: len(content)] = content
        return len(content)

    def read_version(self, name: str, version: FileVersion, start: int, length: int) -> bytes:
        """Does what `read_range` does, but raises a ConditionError if the object has other content by now."""
        if not length:
            return b""
        answer = self._get_range(name, start, length, IfMatch=version.etag)
        if answer.get("ETag", version.etag).strip('"') != version.etag.strip('"'):  # Not every server heeds If-Match.
            raise ConditionError(f"{self.path_of(name)} has been replaced")
        return answer["Body"]

    def open(self, name: str) -> IO[bytes]:
        return io.BufferedReader(s3.Download(self.bucket, self.prefix + name), _DOWNLOAD_BUFFER_BYTES)

    def create(self, name: str) -> contextlib.AbstractContextManager[IO[bytes]]:
        return s3.Upload(self.bucket, self.prefix + name)  # type: ignore[return-value]

    def write(self, name: str, content: bytes, durable: bool = True) -> None:
        with self.create(name) as stream:
            stream.write(content)

    def delete(self, name: str) -> None:
        self.bucket.call("delete_object", Key=self.prefix + name)

    def delete_all(self, names: Collection[str]) -> None:
        self.bucket.delete([{"Key": self.prefix + name} for name in names])

    def delete_if_empty(self) -> None:
        self.bucket.call("delete_object", Key=self.prefix)  # A folder is only a prefix, but may have a marker.

    def _list(self, field: str, recursive: bool) -> Iterator[dict[str, Any]]:
        """Yields the entries in one field of all pages of the listing."""
        for page in self.bucket.pages(self.prefix, recursive):
            yield from page.get(field, [])

    def _get_range(self, name: str, start: int, length: int, **conditions: str) -> dict[str, Any]:
        wanted = f"bytes={start}-{start + length - 1}"
        return self.bucket.call("get_object", Key=self.prefix + name, Range=wanted, **conditions)


def modified_ns(s3_object: Mapping[str, Any]) -> int:
    """Returns when an object was written, in whole seconds: a listing may be more exact than a HEAD request."""
    return int(s3_object["LastModified"].timestamp()) * 10**9
