"""A folder in S3 as one listing has shown it, for files that are read in place again and again."""

import functools
import os
from collections.abc import Mapping

from trainer.errors import InputError
from trainer.storage.folder import FileVersion, Folder, S3Folder
from trainer.storage.hedging import Hedger
from trainer.storage.s3_errors import ConditionError, not_found

_LARGEST_HEDGED_BYTES = 2**20  # A larger read is slow because of its size.


class ListedFolder(S3Folder):
    """The objects that lie directly in a folder, each in the version that was listed.

    Questions about them take no request. Each read names the version, so S3 itself tells of a change.
    """

    def __init__(self, url: str, versions: Mapping[str, FileVersion]) -> None:
        super().__init__(url)
        self._versions = versions

    def __truediv__(self, name: str) -> Folder:
        return S3Folder(self.path_of(name))

    def files(self, recursive: bool = False) -> dict[str, int]:
        return {name: version.size for name, version in self._versions.items()}

    def stat(self, name: str) -> FileVersion:
        if name not in self._versions:
            raise not_found(self.path_of(name))
        return self._versions[name]

    def read(self, name: str) -> bytes | None:
        if name not in self._versions:
            return None
        version = self._versions[name]
        return self.read_version(name, version, 0, version.size)

    def read_version(self, name: str, version: FileVersion, start: int, length: int) -> bytes:
        request = functools.partial(super().read_version, name, version, start, length)
        try:
            return _hedger(os.getpid()).run(request) if length <= _LARGEST_HEDGED_BYTES else request()
        except ConditionError as error:
            raise InputError(
                f"{self.path_of(name)} has changed while it was in use. Restore it, unless it was only uploaded "
                "again, and run the same command."
            ) from error
        except FileNotFoundError as error:
            raise OSError(f"{self.path_of(name)} is gone. Restore it, and run the same command.") from error


@functools.cache
def _hedger(_process_id: int) -> Hedger:
    """Makes one for each process, because a fork has none of its parent's threads."""
    return Hedger()
