"""The secret by which a job's nodes tell each other from strangers.

Either every node is given it, or node 0 makes one up and leaves it for a moment in storage that all nodes can read.
It never travels over the job's sockets.
"""

import contextlib
import errno
import hmac
import os
import secrets
from collections.abc import Callable, Sequence
from pathlib import Path

from trainer.errors import InputError
from trainer.storage.folder import Folder, LocalFolder

VARIABLE = "TRAINER_JOB_TOKEN"
NAME_BYTES = 16
VISIBLE_AFTER_S = 15.0  # A network file system may take this long to show a new file on another node.
_FILE_PREFIX = ".job-token-"


class JobToken:
    """A token that every node was given."""

    name = bytes(NAME_BYTES)  # It tells the other nodes which token is meant, and is no secret.

    def __init__(self, secret: str) -> None:
        self._secret = os.fsencode(secret)

    def sign(self, purpose: str, message: bytes = b"") -> bytes:
        """Returns what only a holder of the token can work out. A signature is of no use for another `purpose`."""
        return hmac.digest(self._secret, purpose.encode() + b"\0" + message, "sha256")

    def ranks_key(self) -> bytes:
        """Returns the key with which the ranks sign the objects that they send."""
        return self.sign("ranks")

    def publish(self) -> None:
        """On node 0, makes sure that the other nodes can `fetch` the token."""

    def withdraw(self) -> None:
        """Undoes `publish`."""

    def fetch(self, name: bytes) -> bool:
        """On another node, takes on node 0's token of that name. Returns False if it is not to be found."""
        return name == self.name

    def advice(self) -> str:
        """Says what to do about nodes whose tokens differ."""
        return f"Give {VARIABLE} the same value on every node, and give each job its own MASTER_PORT."


class StoredToken(JobToken):
    """A random token in a file. Each node 0 makes its own, under a new name, so two jobs on one run never share one."""

    def __init__(self, folders: Sequence[Folder], *, make_room: Callable[[], None] = lambda: None) -> None:
        """It is enough that the nodes share one of the `folders`. `make_room` is called where a disk is full."""
        super().__init__(secrets.token_hex(32))
        self.name = secrets.token_bytes(NAME_BYTES)
        self._folders = folders
        self._make_room = make_room
        self._made_folders: list[Path] = []

    def publish(self) -> None:
        errors: list[Exception] = []
        for folder in self._folders:
            try:
                self._write_into(folder)
            except (OSError, InputError) as error:
                errors.append(error)
        if len(errors) == len(self._folders):
            raise OSError(f"The job's token cannot be written to {self._folders[-1]}: {errors[-1]}")

    def withdraw(self) -> None:
        for folder in self._folders:
            with contextlib.suppress(OSError, InputError):
                folder.delete(_file_name(self.name))
        for path in sorted(self._made_folders, reverse=True):  # The innermost first.
            LocalFolder(str(path)).delete_if_empty()
        self._made_folders = []

    def fetch(self, name: bytes) -> bool:
        """Raises an OSError if the storage is out, since the file may then well be there."""
        outage = None
        for folder in self._folders:
            try:
                secret = _read_afresh(folder, _file_name(name))
            except (PermissionError, InputError):
                continue
            except OSError as error:
                outage = error
                continue
            if secret:
                self._secret = secret
                self.name = name
                return True
        if outage:
            raise outage
        return False

    def advice(self) -> str:
        places = " or ".join(map(str, self._folders))
        return (
            f"The token goes by way of {places}. Either the nodes do not share that folder, or they run as different "
            f"users, or only some have {VARIABLE}. Use a file system that all nodes mount, or an s3:// address. "
            f"Where the nodes share no folder or no user, set {VARIABLE} to one secret on all of them."
        )

    def _write_into(self, folder: Folder) -> None:
        own_file = _file_name(self.name)
        present = [name for name in folder.files() if name.startswith(_FILE_PREFIX)]
        if own_file in present:
            return
        # A node 0 that was killed has left these. One that still waits for its nodes writes its own again.
        for name in present:
            with contextlib.suppress(OSError):
                folder.delete(name)
        if not isinstance(folder, LocalFolder):
            folder.write(own_file, self._secret)
            return
        self._made_folders += _missing_folders(Path(folder.url))
        try:
            _write_privately(folder, own_file, self._secret)
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise
            self._make_room()
            _write_privately(folder, own_file, self._secret)


def _file_name(token_name: bytes) -> str:
    return _FILE_PREFIX + token_name.hex()


def _write_privately(folder: LocalFolder, name: str, content: bytes) -> None:
    with folder.draft(name) as draft:
        draft.touch(mode=0o600)  # Before it has any content.
        draft.write_bytes(content)


def _missing_folders(path: Path) -> list[Path]:
    return [folder for folder in (path, *path.parents) if not folder.exists()]


def _read_afresh(folder: Folder, name: str) -> bytes | None:
    """NFS remembers that a file or folder was missing, until the folder above it is listed."""
    if isinstance(folder, LocalFolder):
        missing = _missing_folders(Path(folder.url))
        deepest = missing[-1].parent if missing else Path(folder.url)
        LocalFolder(str(deepest)).folders()
    return folder.read(name)
