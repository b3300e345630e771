"""The scratch folder through which a node's entrypoint and its ranks talk.

Files rather than signals or sockets: a request made before a rank starts is not lost, and a lock shows who is alive.
"""

import contextlib
import faulthandler
import fcntl
import json
import os
import signal
import threading
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import IO, Any

from trainer.errors import Cause, DivergedError, InputError, OutOfMemoryError, Status, TrainerError
from trainer.storage.folder import LocalFolder

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGHUP)
DUMP_SIGNAL = signal.SIGUSR2
TRIAL_RESULT = "Timed: "  # It begins the line in which a trial of `trainer tune` gives its result, as JSON.
ROLLING_BACK = "rolling back"  # A rank's activity, until it has opened the run anew.
_HEARTBEAT_BYTES = 512  # Each is padded to this size, so that it covers the one before.


@dataclass(frozen=True, kw_only=True)
class Heartbeat:
    """What a rank last said of itself. Any change to it counts as progress."""

    pid: int
    beats: int  # Ranks beat at the same points of the program, so the one with the fewest is behind.
    activity: str
    slow: bool  # Whether the activity gets run.compile_timeout_s between beats.
    training: bool  # Whether the rank has got as far as its first step.
    attempts: dict[str, Any]  # The fields of the job's `Attempts` that the rank has learnt.
    status: int | None  # Set once the rank has ended in good order.
    after_step: int | None = None  # The last whole step, during an activity that could be given up.

    @property
    def has_nothing_to_save(self) -> bool:
        """Whether the run would lose no whole step if this rank were ended now."""
        if not self.training:
            return True
        return self.after_step is not None and self.after_step <= self.attempts.get("saved_step", 0)


class LostPeerError(TrainerError):
    """A failure that only follows from that of another rank or node."""


@dataclass(frozen=True)
class Outcome:
    """How a rank, an attempt or a node has ended. It is the form in which a failure passes between processes."""

    status: Status
    message: str = ""
    retry: bool = False  # Whether a restart may mend the failure.
    time: float = 0.0  # When a rank reported it.
    lost_peer: bool = False  # Whether the failure only follows from that of another rank or node.
    cause: Cause | None = None

    @classmethod
    def of_error(cls, error: TrainerError | OSError) -> "Outcome":
        if isinstance(error, OSError):
            return cls(Status.FAILED, str(error))
        return cls(error.status, str(error), lost_peer=isinstance(error, LostPeerError), cause=error.cause)

    @property
    def failed(self) -> bool:
        return self.status not in (Status.DONE, Status.STOPPED)

    def raise_if_failed(self) -> None:
        if self.status == Status.BAD_INPUT:
            raise InputError(self.message)
        if self.cause == Cause.DIVERGED:
            raise DivergedError(self.message)
        if self.cause == Cause.OUT_OF_MEMORY:
            raise OutOfMemoryError(self.message)
        if self.lost_peer:
            raise LostPeerError(self.message)
        if self.failed:
            raise TrainerError(self.message)


def on_stop_signal(handler: Callable[[int], None]) -> None:
    for number in STOP_SIGNALS:
        is_under_nohup = number == signal.SIGHUP and signal.getsignal(number) == signal.SIG_IGN
        if not is_under_nohup:
            signal.signal(number, lambda received, _frame: handler(received))


class NodeFolder:
    """The files of one attempt on one node: the job, a stop request, and each rank's heartbeat, stacks and outcome.

    It outlives a cleaner of temporary files: each end keeps open what it has found, and a write makes it anew.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.job = path / "job.json"
        self.key = path / "key"  # For the ranks' signatures. Only the entrypoint's user can enter its folder.
        self._stop = path / "stop"
        self._owner = path / "entrypoint"
        self._open: dict[Path, IO[bytes]] = {}
        self._outcomes: dict[int, Outcome] = {}
        self._supervised = False

    def request_stop(self) -> None:
        with contextlib.suppress(OSError):
            self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._stop.touch()

    @property
    def stop_requested(self) -> bool:
        return self._stop.exists()

    def claim(self) -> IO[bytes]:
        """Marks the folder as the entrypoint's. The ranks live only for as long as the returned file is open."""
        return locked(self._owner)

    @property
    def supervised(self) -> bool:
        """Whether an entrypoint watches the ranks. None does under the user's own torchrun."""
        self._supervised = self._supervised or self._owner.exists()
        return self._supervised

    def die_with_entrypoint(self) -> None:
        """Starts a thread that kills this process once the entrypoint has let go of its lock."""

        def watch() -> None:
            with contextlib.suppress(FileNotFoundError), self._owner.open("rb") as owner:
                fcntl.flock(owner, fcntl.LOCK_SH)
            os.kill(os.getpid(), signal.SIGKILL)

        threading.Thread(target=watch, name="entrypoint watch", daemon=True).start()

    def file(self, rank: int, kind: str) -> Path:
        return self.path / f"{rank}.{kind}"

    def heartbeats(self) -> dict[int, Heartbeat]:
        for path in (*self.path.glob("*.heartbeat"), *self.path.glob("*.stacks")):
            self._opened(path)
        heartbeats = {}
        for path in self._open:
            if path.suffix != ".heartbeat":
                continue
            with contextlib.suppress(ValueError):  # Read while it was being written.
                heartbeats[int(path.stem)] = Heartbeat(**json.loads(self._read(path)))
        return heartbeats

    def stacks(self, rank: int) -> str:
        return self._read(self.file(rank, "stacks")).decode(errors="replace")

    def is_alive(self, rank: int) -> bool:
        """Whether a rank still holds the lock on its heartbeat's file."""
        stream = self._opened(self.file(rank, "heartbeat"))
        if not stream:
            return False
        try:
            fcntl.flock(stream, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        fcntl.flock(stream, fcntl.LOCK_UN)
        return False

    def outcomes(self) -> dict[int, Outcome]:
        for path in self.path.glob("*.outcome"):
            with contextlib.suppress(FileNotFoundError):
                self._outcomes[int(path.stem)] = Outcome(**json.loads(path.read_bytes()))
        # A full disk takes no new file, so an outcome with no message is in the rank's heartbeat as well.
        ended = {
            rank: Outcome(Status(heartbeat.status))
            for rank, heartbeat in self.heartbeats().items()
            if heartbeat.status is not None
        }
        return ended | self._outcomes

    def report(self, rank: int, outcome: Outcome) -> None:
        """Records how a rank has ended, and when."""
        content = json.dumps(asdict(replace(outcome, time=time.time())))
        with contextlib.suppress(OSError):
            LocalFolder(str(self.path)).write(self.file(rank, "outcome").name, content.encode(), durable=False)

    def _opened(self, path: Path) -> IO[bytes] | None:
        with contextlib.suppress(FileNotFoundError):
            if path not in self._open:
                self._open[path] = path.open("rb")
        return self._open.get(path)

    def _read(self, path: Path) -> bytes:
        stream = self._opened(path)
        return os.pread(stream.fileno(), os.fstat(stream.fileno()).st_size, 0) if stream else b""

    def first_to_fail(self) -> bool:
        """Returns True to the first of the node's ranks that asks, and False to the others."""
        try:
            (self.path / "failed").touch(exist_ok=False)
        except OSError as error:
            return not isinstance(error, FileExistsError)
        return True


class RankLink:
    """A rank's end of the node folder. A signal only sets a flag, on which the ranks act together."""

    def __init__(self, folder: NodeFolder, rank: int) -> None:
        self.folder = folder
        self._signalled = False
        self._training = False
        self._beats = 0
        self._attempts: dict[str, Any] = {}
        self._status: Status | None = None
        self._writing = threading.Lock()
        on_stop_signal(self._note_signal)
        self._stacks = folder.file(rank, "stacks").open("w")
        faulthandler.register(DUMP_SIGNAL, self._stacks)
        faulthandler.enable(self._stacks)
        self._heartbeat = locked(folder.file(rank, "heartbeat"))
        if folder.supervised:
            folder.die_with_entrypoint()
        self.begin("starting", slow=True)

    @property
    def stop_requested(self) -> bool:
        """Whether it is time to stop: after a signal, at the entrypoint's request, or ahead of `run.stop_at`."""
        if self.folder.stop_requested:
            self._signalled = True
        return self._signalled

    @stop_requested.setter
    def stop_requested(self, is_requested: bool) -> None:
        self._signalled = is_requested

    def begin(self, activity: str, slow: bool, training: bool = False, after_step: int | None = None) -> None:
        """Tells the entrypoint what this rank does now. `slow` work gets `run.compile_timeout_s` between beats.

        With `after_step`, the entrypoint may cut the work short at a deadline, provided that this step is saved.
        """
        self._after_step = after_step
        self._activity = activity
        self._slow = slow
        if training:  # Counting starts afresh, because a rank that has fetched data has beaten more often.
            self._training = True
            self._beats = 0
        self.beat()

    def beat(self) -> None:
        self._beats += 1
        self._write()

    def report(self, **attempts: Any) -> None:
        """Tells the entrypoint fields of the job's `Attempts`. Any thread may call it."""
        self._attempts = self._attempts | attempts
        self._write()

    def end(self, status: Status) -> None:
        self._status = status
        self._write()

    def _write(self) -> None:
        with self._writing:
            heartbeat = Heartbeat(
                pid=os.getpid(),
                beats=self._beats,
                activity=self._activity,
                slow=self._slow,
                training=self._training,
                attempts=self._attempts,
                status=self._status,
                after_step=self._after_step,
            )
            content = json.dumps(vars(heartbeat)).encode()
            os.pwrite(self._heartbeat.fileno(), content.ljust(_HEARTBEAT_BYTES), 0)

    def _note_signal(self, _number: int) -> None:
        self._signalled = True


def locked(path: Path) -> IO[bytes]:
    """Makes a file and locks it, until the returned stream is closed or the process ends."""
    stream = path.open("wb")
    fcntl.flock(stream, fcntl.LOCK_EX)
    return stream
