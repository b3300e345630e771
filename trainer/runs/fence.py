"""Fences: once another job has taken a folder, the storage itself refuses the last owner's changes.

A check before each write would not do, because a job can be frozen between the check and the write.

On a disk, an owner makes each change by a rename into or out of a private folder, and its successor removes that
folder. On S3, an owner begins an upload, checks that it still owns the run, and only then finishes the upload; its
successor aborts all uploads. A deletion names the ETag that the owner has listed before the same check. Where the
successor could write the same content again, and so the same ETag, the owner first overwrites the file with its token.
"""

import contextlib
import errno
import os
import re
import shutil
import uuid
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import IO

from trainer.storage import s3
from trainer.storage.folder import Folder, LocalFolder, S3Folder

OWNER = ".owner.json"
_PRIVATE = ".owner-"
_OUR_KEYS = re.compile(r"step-\d{8,}/[^/]+|rollback-\d+\.\w+")

# The files of a checkpoint that two jobs can write alike: its mark, and those such as config.yaml and the tokenizer's.
# Shards and their hidden index hold an id of the start that wrote them, and the manifest has their checksums.
_ALIKE_IN_TWO_JOBS = re.compile(r"(^|/)step-\d{8,}/(unfinished|(?!manifest\.|__)[\w-]+\.\w+)$")


class FencedError(OSError):
    """A change was refused, because the job's claim on the folder is gone."""


class Fence(ABC):
    """One job's claim on a folder. The claim is a record in the file OWNER, which holds the job's token."""

    def __init__(self, root: Folder, token: str) -> None:
        self.root = root
        self.token = token

    @abstractmethod
    def look(self) -> bytes | None:
        """Reads the record, whoever's it is, in one try."""

    @abstractmethod
    def take(self, record: bytes, replacing: bytes | None) -> bool:
        """Writes the record if the folder still holds `replacing`, and then shuts out all earlier owners."""

    @abstractmethod
    def renew(self, record: bytes) -> bool:
        """Rewrites the record if it is this job's. That needs no free space."""

    @abstractmethod
    def drop(self) -> None:
        """Removes the record if it is this job's."""

    @abstractmethod
    def guard(self, url: str) -> Folder:
        """Opens the root, or a folder below it, so that changes succeed only while the claim stands."""

    def is_ours(self, record: bytes | None) -> bool:
        return self.token.encode() in (record or b"")

    def refusal(self) -> FencedError:
        return FencedError(f"this job no longer owns {self.root}")


def fence_for(root: Folder, token: str) -> Fence:
    return S3Fence(root, token) if isinstance(root, S3Folder) else LocalFence(root, token)


class LocalFence(Fence):
    """The fence on a disk. Every change passes through the job's private folder, which a successor removes."""

    def __init__(self, root: Folder, token: str) -> None:
        super().__init__(root, token)
        self._record = Path(root.url, OWNER)
        self._private = Path(root.url, _PRIVATE + token)

    def look(self) -> bytes | None:
        return self.root.read(OWNER)

    def take(self, record: bytes, replacing: bytes | None) -> bool:
        self._private.mkdir(parents=True, exist_ok=True)
        try:
            draft = self.new_private_name()
            draft.write_bytes(record)  # First, so that a full disk leaves the old record.
            if replacing is not None and not self._remove_record(expected=replacing):
                return False
            self._record.touch(exist_ok=False)  # Of several rivals, only one can make the file.
            draft.replace(self._record)
            self._shut_out_others()
        except (FileExistsError, FileNotFoundError):
            return False
        return self._private.exists()

    def _remove_record(self, expected: bytes) -> bool:
        """Removes the record if it is the expected one. It is moved aside first, so that it cannot change meanwhile."""
        old = self._record.rename(self.new_private_name())
        found = old.read_bytes()
        if found == expected:
            old.unlink()
            return True
        if found:
            old.rename(self._record)
        else:  # An empty one holds the place of a rival's record, which may have arrived by now.
            self._record.touch()
        return False

    def _shut_out_others(self) -> None:
        """Removes the other jobs' private folders. Renaming is not enough: an NFS client may still hold the handle."""
        for other in set(self._private.parent.glob(f"{_PRIVATE}*")) - {self._private}:
            with contextlib.suppress(FileNotFoundError):
                shutil.rmtree(other.rename(self.new_private_name()), ignore_errors=True)

    def renew(self, record: bytes) -> bool:
        # Looked at first. A successor replaces the record before it removes this folder, so only a cleaner of empty
        # folders can have removed it from beside our record.
        cleaned = not self._private.exists()
        try:
            with self._record.open("r+b", buffering=0) as stream:
                if not self.is_ours(stream.read()):
                    return False
                os.pwrite(stream.fileno(), record, 0)
        except (FileNotFoundError, NotADirectoryError):
            return False
        if cleaned:
            self._private.mkdir(exist_ok=True)
        return True

    def drop(self) -> None:
        try:
            if self.is_ours(self.look()):
                self._record.rename(self.new_private_name())
        finally:
            shutil.rmtree(self._private, ignore_errors=True)

    def guard(self, url: str) -> Folder:
        return FencedLocalFolder(url, self)

    def new_private_name(self) -> Path:
        return self._private / uuid.uuid4().hex

    @contextlib.contextmanager
    def changing(self) -> Iterator[Path]:
        """Gives a name in the private folder, and removes what is left under it."""
        path = self.new_private_name()
        try:
            yield path
        except FileNotFoundError as error:
            raise error if self.stands() else self.refusal() from None
        finally:
            if path.is_dir():
                path.rmdir()
            else:
                path.unlink(missing_ok=True)

    def stands(self) -> bool:
        """Whether the claim still holds."""
        return self._private.exists()


class FencedLocalFolder(LocalFolder):
    """A folder on a disk whose changes fail once the fence's private folder is gone."""

    def __init__(self, url: str, fence: LocalFence) -> None:
        super().__init__(url)
        self.fence = fence

    def __truediv__(self, name: str) -> Folder:
        return self.fence.guard(f"{self.url}/{name}")

    @contextlib.contextmanager
    def draft(self, name: str) -> Iterator[Path]:
        self._make(Path(self.url))
        with self.fence.changing() as path:
            yield path
            path.replace(Path(self.url, name))

    def open_new(self, name: str) -> IO[bytes]:
        """The stream leads to a new file, which a successor unlinks before it uses the name."""
        with self.draft(name) as path:
            return path.open("wb")

    def delete(self, name: str) -> None:
        with contextlib.suppress(FileNotFoundError), self.fence.changing() as path:
            Path(self.url, name).rename(path)

    def delete_if_empty(self) -> None:
        if self.fence.stands():
            super().delete_if_empty()

    def require_writable(self) -> None:
        if not self.fence.stands():
            raise self.fence.refusal()

    def _make(self, folder: Path) -> None:
        if folder.is_dir() or folder == Path(self.fence.root.url):
            return
        self._make(folder.parent)
        with self.fence.changing() as path:
            path.mkdir()
            try:
                path.rename(folder)
            except OSError as error:
                if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
                    raise


class S3Fence(Fence):
    """The fence on S3. The record is changed only by conditional requests, and a successor aborts all uploads."""

    root: S3Folder

    def __init__(self, root: S3Folder, token: str) -> None:
        super().__init__(root, token)
        # The lease tries again by itself, and sooner than a request's retries would.
        self._once = s3.Bucket(root.bucket.name, attempts=1)
        self._key = root.prefix + OWNER

    def look(self) -> bytes | None:
        return self._read(self._once)[0]

    def take(self, record: bytes, replacing: bytes | None) -> bool:
        found, etag = self._read(self.root.bucket)
        if found != replacing:
            return False
        # A retry fails the condition too, where the first try succeeded and only its answer was lost.
        if not (self._write(self.root.bucket, record, etag) or self.is_ours(self.root.read(OWNER))):
            return False
        with contextlib.suppress(PermissionError):  # The start has warned of that, in its rehearsal.
            self._abort_uploads()
        return True

    def renew(self, record: bytes) -> bool:
        found, etag = self._read(self._once)
        return self.is_ours(found) and self._write(self._once, record, etag)

    def drop(self) -> None:
        found, etag = self._read(self._once)
        if self.is_ours(found):
            self._once.delete([{"Key": self._key, "ETag": etag}])

    def guard(self, url: str) -> Folder:
        return FencedS3Folder(url, self)

    def confirm(self) -> None:
        if not self.is_ours(self.root.read(OWNER)):
            raise self.refusal()

    def _read(self, bucket: s3.Bucket) -> tuple[bytes | None, str]:
        try:
            answer = bucket.call("get_object", Key=self._key)
        except FileNotFoundError:
            return None, ""
        return answer["Body"], answer["ETag"]

    def _write(self, bucket: s3.Bucket, record: bytes, etag: str) -> bool:
        """Writes the record in place of the one with this ETag. With no ETag, there must be no record."""
        condition = {"IfMatch": etag} if etag else {"IfNoneMatch": "*"}
        try:
            bucket.call("put_object", Key=self._key, Body=record, **condition)
        except (s3.ConditionError, FileNotFoundError):
            return False
        return True

    def _abort_uploads(self) -> None:
        bucket = self.root.bucket
        prefix = self.root.prefix
        uploads = [upload for upload in bucket.uploads(prefix) if _OUR_KEYS.fullmatch(upload["Key"], len(prefix))]
        self.confirm()  # So none of them is a successor's.

        def abort(upload: dict[str, str]) -> None:
            with contextlib.suppress(FileNotFoundError):
                bucket.call("abort_multipart_upload", Key=upload["Key"], UploadId=upload["UploadId"])

        with ThreadPoolExecutor(32, "abort") as pool:
            list(pool.map(abort, uploads))


class FencedS3Folder(S3Folder):
    """It writes only files that do not exist yet, and deletes only what no successor can have written."""

    def __init__(self, url: str, fence: S3Fence) -> None:
        super().__init__(url)
        self.fence = fence

    def __truediv__(self, name: str) -> Folder:
        return self.fence.guard(f"{self.url}/{name}")

    def create(self, name: str) -> contextlib.AbstractContextManager[IO[bytes]]:
        return s3.Upload(self.bucket, self.prefix + name, self.fence.confirm)  # type: ignore[return-value]

    def delete(self, name: str) -> None:
        self.delete_all([name])

    def delete_all(self, names: Collection[str]) -> None:
        listed = self._listed(set(names))
        alike = [item for item in listed if _ALIKE_IN_TWO_JOBS.search(item["Key"])]
        if alike:
            with ThreadPoolExecutor(len(alike), "overwrite") as pool:
                list(pool.map(self._overwrite_with_token, alike))
            listed = self._listed(set(names))
        if listed:
            self.fence.confirm()
            self.bucket.delete(listed)

    def _listed(self, names: set[str]) -> list[dict[str, str]]:
        objects = self.objects() if names else {}
        return [{"Key": item["Key"], "ETag": item["ETag"]} for name, item in objects.items() if name in names]

    def _overwrite_with_token(self, item: dict[str, str]) -> None:
        upload = s3.Upload(self.bucket, item["Key"], self.fence.confirm, replacing=item["ETag"])
        # Another thread may have deleted the file. If a successor has aborted the upload, the next check says so.
        with contextlib.suppress(FileNotFoundError, s3.ConditionError), upload as stream:
            stream.write(self.fence.token.encode())
