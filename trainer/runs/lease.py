"""Gives a run's folders one owner.

Locks cannot tell a frozen job from a living one, so the owner keeps rewriting a small record instead. Another job takes
over only a record that has stood still, and `fence` then shuts the last owner out.
"""

import contextlib
import errno
import json
import os
import socket
import threading
import time
import uuid
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from trainer.errors import OutageError, TrainerError
from trainer.runs.fence import OWNER, Fence, fence_for
from trainer.storage.folder import Folder, open_folder
from trainer.util import console

STANDBY = ".standby.json"  # Beside the checkpoints. `standby` explains it.
RENEW_EVERY_S = 2.0
EXPIRY_S = 12.0
_SLOW_STORAGE_FACTOR = 5  # A record may stand still for this many of the slowest requests.
_LONGEST_EXPIRY_S = 600.0
_RENEWALS_AT_ONCE = 4  # So a request that hangs does not silence the owner.
_S_PER_RANK = 0.05  # On 2,048 ranks, a record may stand still for about two minutes.
_RECORD_BYTES = 1024


class Lease:
    """One job's ownership of a run's folders. From `acquire` to `release`, threads keep renewing it."""

    def __init__(self, folders: Sequence[Folder], job_id: str = "", ranks: int = 1, restores: bool = True) -> None:
        """The last folder is the one that holds the checkpoints. `job_id` is the same in all attempts of a job.

        Many `ranks` can crowd the owner's own requests out, so their record may stand still for longer. Without
        `restores`, a record that is gone counts as lost.
        """
        self.folders = list({folder.url: folder for folder in folders}.values())
        self.token = uuid.uuid4().hex
        self.has_changed_the_run = False
        self._owner = {"token": self.token, "job": job_id or self.token} | this_process()
        self._extra_s = _S_PER_RANK * ranks
        self._restores = restores
        self._claims: list[_Claim] = []
        self._lost_to: dict[str, Any] | None = None  # The successor's record, which is empty if it is not known.
        self._released = threading.Event()

    def acquire(self, restarting: bool = False, make_room: Callable[[], None] = lambda: None) -> str:
        """Waits out a dead owner and refuses a living one. Returns the token that now stands in the folders.

        With `restarting`, this job has owned the run before, and goes on only if no other has had it since.
        `make_room` is called where a disk is too full even for the record.
        """
        if restarting:
            self._require_no_successor(self.folders[-1])
        for folder, found in zip(self.folders, self._wait_until_free(), strict=True):
            claim = _Claim(fence_for(folder, self.token), self._owner, found, self._extra_s)
            self._claims.append(claim)
            try:
                taken = claim.take_making_room(make_room) or claim.take_from_own_job()
            except OSError as error:
                raise OutageError(f"Cannot write to {folder}: {error}") from error
            if not taken:
                raise _in_use(folder, read_owner(folder))
            threading.Thread(target=self._keep_renewing, args=[claim], name="lease", daemon=True).start()
        self._remove_foreign_standby()
        return self.token

    def guard(self, url: str) -> Folder:
        """Opens a folder. If it lies in one of the lease's, changes to it succeed only while the lease is held."""
        above = [folder for folder in self.folders if f"{url}/".startswith(f"{folder.url}/")]
        root = max(above, key=lambda folder: len(folder.url), default=None)
        return fence_for(root, self.token).guard(url) if root else open_folder(url)

    def check(self) -> None:
        """Raises an error if a renewal has found that another job has taken the run. It makes no request."""
        if self._lost_to is not None:
            raise TrainerError(f"Another job{_describe(self._lost_to)} has taken over this run. Stopping unsaved.")

    def confirm(self) -> None:
        """Asks the storage now, and raises an error if another job has taken the run."""
        for claim in self._claims:
            with contextlib.suppress(OSError):  # The fence decides what cannot be asked.
                self._renew(claim)
        self.check()

    def release(self, for_restart: bool = False, puts_back: bool = False) -> None:
        """Frees the folders.

        `for_restart` leaves a record, which tells the next attempt that no job came between. `puts_back` restores the
        last owner's record, unless this job has changed the run, because that owner may be between two attempts.
        """
        self._released.set()
        for claim in self._claims:
            with contextlib.suppress(OSError):
                claim.end(
                    leave_record=for_restart and self._lost_to is None,
                    put_back=puts_back and not self.has_changed_the_run,
                )

    def _require_no_successor(self, folder: Folder) -> None:
        record = folder.read(OWNER)
        if record is None:  # A successor has come and left, unless the whole folder was lost.
            self._lost_to = {} if _holds_anything(folder) else None
        else:
            owner = _parse(record)
            if owner and owner.get("job") != self._owner["job"]:
                self._lost_to = owner
        self.check()

    def _remove_foreign_standby(self) -> None:
        folder = self.folders[-1]
        with contextlib.suppress(OSError):
            if job_of(folder.read(STANDBY)) not in (None, self._owner["job"]):
                folder.delete(STANDBY)

    def _wait_until_free(self) -> list[bytes | None]:
        """Returns each folder's record, once all of them, and that of a standby, have stood still for long enough."""
        places = [*self.folders, self.folders[-1]]
        last: list[bytes | None] = []
        changes = [0] * len(places)
        slowest_s = 0.0
        still_since = 0.0
        while True:
            asked_at = time.monotonic()
            leases = [folder.read(OWNER) for folder in self.folders]
            records = [*leases, _standby_for(leases[-1], self.folders[-1])]
            slowest_s = max(slowest_s, time.monotonic() - asked_at)
            owners = {index: _parse(record) for index, record in enumerate(records) if record is not None}
            held = {index: owner for index, owner in owners.items() if self._may_live(owner)}
            if not held:
                return leases
            if not last:
                console.say(f"Checking whether the last owner of {places[min(held)]} is still alive.")
            if records != last:
                still_since = time.monotonic()
            expiry_s = max(_expiry_s(slowest_s), *(owner.get("expiry_s", 0) for owner in held.values()))
            expired = asked_at - still_since > expiry_s
            for index, owner in held.items():
                if last and records[index] != last[index]:
                    changes[index] += 1
                # One renewal may be the last act of a job that has just been killed.
                if changes[index] > 1 or (expired and _is_alive(owner)):
                    raise _in_use(places[index], owner)
            if expired:
                return leases
            last = records
            time.sleep(0.2)

    def _may_live(self, owner: dict[str, Any]) -> bool:
        """Whether a record can be a running job's. An earlier attempt of this job has been ended."""
        return owner.get("job") != self._owner["job"] and not owner.get("ended") and _is_alive(owner) is not False

    def _keep_renewing(self, claim: "_Claim") -> None:
        def renew() -> None:
            try:
                with contextlib.suppress(OSError, TrainerError):  # An outage shows when a save fails.
                    self._renew(claim)
            finally:
                claim.renewals.release()

        while not self._released.wait(RENEW_EVERY_S) and self._lost_to is None:
            if claim.renewals.acquire(blocking=False):
                threading.Thread(target=renew, name="lease renewal", daemon=True).start()

    def _renew(self, claim: "_Claim") -> None:
        if self._released.is_set() or self._lost_to is not None or claim.renew():
            return
        with claim.mending:
            record = claim.fence.look()
            if record is None:
                if not (self._released.is_set() or (self._restores and claim.restore())):
                    self._lost_to = read_owner(claim.fence.root) or {}
            elif not claim.fence.is_ours(record):
                self._lost_to = _parse(record)


class _Moment(NamedTuple):
    """A time by two clocks. The first stands still while the host is suspended, and the second can be set back."""

    monotonic_s: float
    wall_s: float

    @classmethod
    def now(cls) -> "_Moment":
        return cls(time.monotonic(), time.time())

    def age_s(self) -> float:
        return max(time.monotonic() - self.monotonic_s, time.time() - self.wall_s)


class _Claim:
    """The lease on one folder. Each is renewed on its own, so one that is full or slow does not cost the other."""

    def __init__(self, fence: Fence, owner: dict[str, Any], replaced: bytes | None, extra_s: float) -> None:
        """`replaced` is the last owner's record, if the folder had one."""
        self.fence = fence
        self.renewals = threading.Semaphore(_RENEWALS_AT_ONCE)
        self.mending = threading.Lock()  # Held while a failed renewal is looked into.
        self._owner = owner
        self._replaced = replaced
        self._extra_s = extra_s
        self._taken = False
        self._slowest_s = 0.0
        self._renewed_at = _Moment.now()

    def take(self, replacing: bytes | None) -> bool:
        return self._timed(lambda record: self.fence.take(record, replacing))

    def take_making_room(self, make_room: Callable[[], None]) -> bool:
        try:
            self._taken = self.take(self._replaced)
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise
            make_room()
            self._taken = self.take(self._replaced)
        return self._taken

    def take_from_own_job(self) -> bool:
        """Tries again where this job's entrypoint, which holds the lease between attempts, has just renewed it."""
        deadline = time.monotonic() + 5 * EXPIRY_S  # On slow storage, most tries meet another renewal.
        while not self._taken and time.monotonic() < deadline:
            found = self.fence.root.read(OWNER)
            if job_of(found) != self._owner["job"]:
                break
            self._taken = self.take(found)
        return self._taken

    def renew(self) -> bool:
        return self._timed(self.fence.renew)

    def restore(self) -> bool:
        """Writes a record that is gone anew, unless a successor can have come and left in the meantime."""
        renewed_at = self._renewed_at
        emptied = not _holds_anything(self.fence.root)

        def none_came() -> bool:
            return emptied or renewed_at.age_s() < EXPIRY_S

        if none_came() and self.take(None) and none_came():
            return True
        self.fence.drop()
        return False

    def end(self, leave_record: bool, put_back: bool) -> None:
        deadline = time.monotonic() + 1  # A renewal that is under way would make the removal miss.
        for _ in range(_RENEWALS_AT_ONCE):
            self.renewals.acquire(timeout=max(0, deadline - time.monotonic()))
        if self._taken and leave_record:
            self.fence.renew(self._record(ended=True))  # If that misses, the record that stays is this job's too.
            return
        if self._taken and put_back and self._replaced and job_of(self._replaced) != self._owner["job"]:
            self.fence.renew(self._replaced.ljust(_RECORD_BYTES))
        self.fence.drop()

    def _timed(self, write: Callable[[bytes], bool]) -> bool:
        """Writes a fresh record, and notes how slow the storage is. One slow request is forgotten by degrees."""
        began = _Moment.now()
        written = write(self._record())
        if written:
            self._renewed_at = began
            self._slowest_s = max(time.monotonic() - began.monotonic_s, 0.95 * self._slowest_s)
        return written

    def _record(self, **more: Any) -> bytes:
        """Returns the record, always of one length, so that it can be rewritten in place."""
        times = {"renewed_at": time.time(), "expiry_s": _expiry_s(self._slowest_s) + self._extra_s}
        return json.dumps(self._owner | times | more).encode().ljust(_RECORD_BYTES)


def read_owner(folder: Folder) -> dict[str, Any] | None:
    return _parse(folder.read(OWNER) or b"") or None


def job_of(record: bytes | None) -> str | None:
    return _parse(record or b"").get("job")


def _standby_for(owner: bytes | None, folder: Folder) -> bytes | None:
    """Returns the standby's record, unless its job has lost the run to the one that `owner` names."""
    standby = folder.read(STANDBY)
    return standby if owner is None or job_of(owner) == job_of(standby) else None


def is_held(folder: Folder) -> bool:
    """Whether a job seems to own the folder. This is quick, because it trusts the clocks; `acquire` does not."""
    owner = read_owner(folder)
    return bool(owner and not owner.get("ended") and seems_alive(owner, 5 * EXPIRY_S))


def sees_token(folder: Folder, token: str) -> bool:
    """Whether this node's `folder` is the owner's. A network file system may take a moment to show a new file."""
    deadline = time.monotonic() + EXPIRY_S
    while (read_owner(folder) or {}).get("token") != token:
        if time.monotonic() > deadline:
            return False
        time.sleep(0.5)
        folder.files()  # Listing makes NFS drop what it has cached of the folder.
    return True


def this_process() -> dict[str, Any]:
    return {"host": socket.gethostname(), "pid": os.getpid(), "pid_space": _pid_space()}


def seems_alive(record: dict[str, Any], expiry_s: float) -> bool:
    """Whether the process that renews a record runs. Where it cannot be seen from here, the clocks decide."""
    alive = _is_alive(record)
    return time.time() - record.get("renewed_at", 0) < expiry_s if alive is None else alive


def _parse(record: bytes) -> dict[str, Any]:
    """Reads a record. One that is caught while it is written says nothing."""
    try:
        return dict(json.loads(record))
    except (ValueError, TypeError):
        return {}


def _is_alive(owner: dict[str, Any]) -> bool | None:
    """Whether the owner's process runs. Returns None where that process cannot be seen from here."""
    if owner.get("pid_space") != _pid_space():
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


def _expiry_s(slowest_request_s: float) -> float:
    return min(EXPIRY_S + _SLOW_STORAGE_FACTOR * slowest_request_s, _LONGEST_EXPIRY_S)


def _holds_anything(folder: Folder) -> bool:
    return any(not name.startswith(".") for name in (*folder.files(), *folder.folders()))


def _in_use(folder: Folder, owner: dict[str, Any] | None) -> TrainerError:
    return TrainerError(
        f"{folder} is in use by another job{_describe(owner or {})}. Stop it, or choose another folder."
    )


def _describe(owner: dict[str, Any]) -> str:
    return f" (process {owner['pid']} on {owner['host']})" if "pid" in owner else ""
