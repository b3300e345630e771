"""Keeps a second job out of a run's folders.

S3 has no locks and network file systems have unreliable ones, so the owner keeps rewriting a small file instead.
"""

import contextlib
import json
import os
import socket
import threading
import time
import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import psutil

from trainer.errors import TrainerError
from trainer.util import console
from trainer.util.storage import Folder

OWNER = ".owner.json"
RENEW_EVERY_S = 2.0
EXPIRY_S = 12.0


class Lease:
    def __init__(self, folders: Sequence[Folder]) -> None:
        self.folders = folders
        self.token = uuid.uuid4().hex
        self._owner = {
            "token": self.token,
            "host": socket.gethostname(),
            "pid": os.getpid(),
            "pid_space": _pid_space(),
        }
        self._lost_to: dict[str, Any] | None = None
        self._released = threading.Event()
        self._renewer = threading.Thread(target=self._keep_renewing, name="lease", daemon=True)

    def acquire(self) -> str:
        """Waits out a dead owner and refuses a living one. Returns the token that now stands in the folders."""
        self._wait_until_free()
        for folder in self.folders:
            try:
                self._write(folder)
            except OSError as error:
                raise TrainerError(f"Cannot write to {folder}: {error}") from error
        self._renewer.start()
        return self.token

    def check(self) -> None:
        if self._lost_to:
            raise TrainerError(f"Another job ({_describe(self._lost_to)}) has taken over this run. Stopping unsaved.")

    def confirm(self) -> None:
        """Reads the folders now, and raises an error if another job has taken the run."""
        for folder in self.folders:
            if (owner := read_owner(folder)) and owner["token"] != self.token:
                self._lost_to = owner
        self.check()

    def release(self) -> None:
        self._released.set()
        if self._renewer.is_alive():
            self._renewer.join()
            with contextlib.suppress(OSError, TrainerError):
                self.confirm()
                for folder in self.folders:
                    folder.delete(OWNER)

    def _wait_until_free(self) -> None:
        deadline = time.monotonic() + EXPIRY_S
        renewals: dict[str, set[float]] = {}
        while held := [(folder, owner) for folder in self.folders if (owner := _owner_unless_dead(folder))]:
            if not renewals:
                console.say(f"Checking whether the last owner of {held[0][0]} is still alive.")
            expired = time.monotonic() > deadline
            for folder, owner in held:
                renewals.setdefault(folder.url, set()).add(owner["renewed_at"])
                # One renewal may be the last act of a job that has just been killed.
                if len(renewals[folder.url]) > 2 or (expired and _is_alive(owner)):
                    raise TrainerError(
                        f"{folder} is in use by another job ({_describe(owner)}). Stop it, or choose another folder."
                    )
            if expired:
                return
            time.sleep(0.2)

    def _write(self, folder: Folder) -> None:
        # Always of one length, because pyarrow asks S3 for the size first and then for that many bytes.
        folder.write(OWNER, json.dumps(self._owner | {"renewed_at": time.time()}).encode().ljust(512), durable=False)

    def _keep_renewing(self) -> None:
        while not self._released.wait(RENEW_EVERY_S) and not self._lost_to:
            with contextlib.suppress(OSError, TrainerError):  # An outage shows when a save fails.
                self.confirm()
                for folder in self.folders:
                    self._write(folder)


def read_owner(folder: Folder) -> dict[str, Any] | None:
    try:
        return json.loads(folder.read(OWNER) or b"")
    except ValueError:
        return None


def is_held(folder: Folder) -> bool:
    """Whether a job seems to own the folder. This is quick, because it trusts the clocks; `acquire` does not."""
    owner = _owner_unless_dead(folder)
    return bool(owner and (_is_alive(owner) or time.time() - owner["renewed_at"] < 5 * EXPIRY_S))


def sees_token(folder: Folder, token: str) -> bool:
    """Whether this node's `folder` is the owner's. A network file system may take a moment to show a new file."""
    deadline = time.monotonic() + EXPIRY_S
    while (read_owner(folder) or {}).get("token") != token:
        if time.monotonic() > deadline:
            return False
        time.sleep(0.5)
        folder.files()  # Listing makes NFS drop what it has cached of the folder.
    return True


def _owner_unless_dead(folder: Folder) -> dict[str, Any] | None:
    owner = read_owner(folder)
    return owner if owner and _is_alive(owner) is not False else None


def _is_alive(owner: dict[str, Any]) -> bool | None:
    """Whether the owner's process runs. Returns None where that process cannot be seen from here."""
    if owner["pid_space"] != _pid_space():
        return None
    try:
        process = psutil.Process(owner["pid"])
        reused_pid = process.create_time() > owner["renewed_at"] + 1
        return not reused_pid and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def _pid_space() -> str:
    """Names this process's space of ids. A host name would not do, since containers can share it but not their ids."""
    try:
        return f"{Path('/proc/sys/kernel/random/boot_id').read_text().strip()} {Path('/proc/self/ns/pid').readlink()}"
    except OSError:
        return socket.gethostname()


def _describe(owner: dict[str, Any]) -> str:
    return f"process {owner['pid']} on {owner['host']}"
