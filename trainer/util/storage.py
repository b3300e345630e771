"""A folder on a disk or in S3, behind one interface. Every failure is an OSError."""

import contextlib
import functools
import os
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from trainer.errors import InputError


def open_folder(url: str | Path) -> "Folder":
    return S3Folder(str(url)) if str(url).startswith("s3://") else LocalFolder(str(url))


class Folder(ABC):
    def __init__(self, url: str) -> None:
        self.url = url.rstrip("/") or "/"

    def __str__(self) -> str:
        return self.url

    def __truediv__(self, name: str) -> "Folder":
        return type(self)(f"{self.url}/{name}")

    def read(self, name: str) -> bytes | None:
        try:
            with self.open(name) as stream:
                return stream.read()
        except (FileNotFoundError, NotADirectoryError):
            return None

    @abstractmethod
    def files(self, recursive: bool = False) -> dict[str, int]:
        """Returns the files' sizes, by relative name. A folder that does not exist is empty."""

    @abstractmethod
    def folders(self) -> list[str]: ...

    @abstractmethod
    def version(self, name: str) -> str:
        """Returns a text that changes when the file is written again."""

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
    def files(self, recursive: bool = False) -> dict[str, int]:
        sizes = {}
        for entry in self._entries():
            with contextlib.suppress(FileNotFoundError):  # Deleted since it was listed.
                if not entry.is_dir():
                    sizes[entry.name] = entry.stat().st_size
                elif recursive:
                    sizes |= {f"{entry.name}/{name}": size for name, size in (self / entry.name).files(True).items()}
        return sizes

    def folders(self) -> list[str]:
        return [entry.name for entry in self._entries() if entry.is_dir()]

    def version(self, name: str) -> str:
        return str(Path(self.url, name).stat().st_mtime_ns)

    def open(self, name: str) -> IO[bytes]:
        return Path(self.url, name).open("rb")

    @contextlib.contextmanager
    def create(self, name: str, durable: bool = True) -> Iterator[IO[bytes]]:
        Path(self.url).mkdir(parents=True, exist_ok=True)
        with Path(self.url, name).open("wb") as stream:
            yield stream
            if durable:
                stream.flush()
                os.fsync(stream.fileno())

    def write(self, name: str, content: bytes, durable: bool = True) -> None:
        draft = f".{name}.{uuid.uuid4().hex[:8]}.draft"
        try:
            with self.create(draft, durable) as stream:
                stream.write(content)
            Path(self.url, draft).replace(Path(self.url, name))
        finally:
            self.delete(draft)
        if durable:
            self._sync_names()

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


class S3Folder(Folder):
    def __init__(self, url: str) -> None:
        super().__init__(url)
        self._path = self.url.removeprefix("s3://")
        self._s3 = _connect(self._path.partition("/")[0])

    def files(self, recursive: bool = False) -> dict[str, int]:
        return {entry.path[len(self._path) + 1 :]: entry.size for entry in self._entries(recursive) if entry.is_file}

    def folders(self) -> list[str]:
        return [entry.base_name for entry in self._entries(False) if not entry.is_file]

    def version(self, name: str) -> str:
        return str(self._s3.get_file_info(f"{self._path}/{name}").mtime_ns)

    def open(self, name: str) -> IO[bytes]:
        return self._s3.open_input_file(f"{self._path}/{name}")

    def create(self, name: str) -> contextlib.AbstractContextManager[IO[bytes]]:
        return self._s3.open_output_stream(f"{self._path}/{name}", compression=None)

    def write(self, name: str, content: bytes, durable: bool = True) -> None:
        with self.create(name) as stream:
            stream.write(content)

    def delete(self, name: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            self._s3.delete_file(f"{self._path}/{name}")

    def delete_if_empty(self) -> None:
        # pyarrow leaves a marker object for a folder whose files it has deleted.
        if not self._entries(False):
            with contextlib.suppress(FileNotFoundError):
                self._s3.delete_dir(self._path)

    def _entries(self, recursive: bool) -> list[Any]:
        from pyarrow import fs

        return self._s3.get_file_info(fs.FileSelector(self._path, allow_not_found=True, recursive=recursive))


@functools.cache
def _connect(bucket: str) -> Any:
    from pyarrow import fs  # Slow to import, and most runs never need it.

    endpoint = os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL")
    region = os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION")
    if not endpoint:
        with contextlib.suppress(OSError):  # pyarrow does not follow a redirect to the bucket's own region.
            region = fs.resolve_s3_region(bucket)
    s3 = fs.S3FileSystem(
        region=region or "us-east-1",
        endpoint_override=endpoint,
        connect_timeout=10,
        request_timeout=120,
        allow_delayed_open=True,  # A small file is then one request.
        retry_strategy=fs.AwsStandardS3RetryStrategy(max_attempts=int(os.environ.get("AWS_MAX_ATTEMPTS", 6))),
    )
    with contextlib.suppress(OSError):  # A role that is limited to a prefix may not ask about the bucket.
        if s3.get_file_info(bucket).type == fs.FileType.NotFound:
            raise InputError(f"The S3 bucket {bucket} does not exist. Create it with: aws s3 mb s3://{bucket}")
    return s3
