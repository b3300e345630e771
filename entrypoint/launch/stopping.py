"""A request to save and stop: from a signal, from `trainer stop`, from the clock, or from Ray's driver."""

import contextlib
import fcntl
import shutil
import signal
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import wait
from pathlib import Path
from typing import TypeVar

from trainer.config.schema import Config
from trainer.distributed.control import locked, on_stop_signal
from trainer.job.deadline import DEADLINE_IS_NEAR, EXIT_S, LAST_MOMENT_S, seconds_left
from trainer.util.background import in_background

_PREFIX = "trainer-running-"
_LOCK = "lock"
_STOP = "stop"
_DRAIN = "drain"
_POLL_S = 0.1
_WORK_AFTER_STOP_S = 2  # For this long after a stop, `StopRequest.run` still waits for its work.
_REPEATED_SIGNAL_S = 1  # A second SIGINT within this time is no second Ctrl-C.
T = TypeVar("T")


def make_scratch(prefix: str) -> str:
    """Makes a temporary folder, also where a cleaner has removed the folder for those."""
    Path(tempfile.gettempdir()).mkdir(parents=True, exist_ok=True)
    return tempfile.mkdtemp(prefix=prefix)


class StopRequest(contextlib.AbstractContextManager):
    """A flag that is true once a stop is wanted. While it is open, `stop_all` can find it."""

    def __init__(self) -> None:
        self.reason: str | None = None
        self.forced = False  # After a second Ctrl-C, which gives up the save.
        self._requested_at = 0.0
        self._config = Config()  # Until the job's is known, there is no deadline.
        self._folder = Path(make_scratch(_PREFIX))
        self._lock = locked(self._folder / _LOCK)

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)
        self._lock.close()

    def __bool__(self) -> bool:
        """Whether a stop is wanted. It also looks for the file that `trainer stop` writes, and at the clock."""
        if seconds_left(self._config) <= EXIT_S:
            self.request(DEADLINE_IS_NEAR)
        if self.reason is None and (self._folder / _STOP).exists():
            self.request("trainer stop")
        if not (self._lock.closed or (self._folder / _LOCK).exists()):  # A cleaner of temporary files has been here.
            with contextlib.suppress(OSError):
                self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
                self._lock = locked(self._folder / _LOCK)
        return self.reason is not None

    def heed_deadline(self, config: Config) -> None:
        """Makes `run.stop_at` a reason to stop. Ranks that train stop sooner by themselves, to have time to save."""
        self._config = config

    @property
    def is_out_of_time(self) -> bool:
        """Whether the job has to end now in order to be gone by its deadline."""
        return seconds_left(self._config) <= LAST_MOMENT_S

    def sleep(self, seconds: float) -> None:
        """Waits, but not beyond a stop."""
        deadline = time.monotonic() + seconds
        while not self and time.monotonic() < deadline:
            time.sleep(_POLL_S)

    def run_unless_stopped(self, work: Callable[[], T]) -> T | None:
        """Does work that may wait for a server or a disk. If it outlasts a stop, it is left behind, and gives None."""
        result = in_background(work)
        while not wait([result], _POLL_S).done:
            if self and time.monotonic() - self._requested_at > _WORK_AFTER_STOP_S:
                return None
        return result.result()

    @property
    def draining(self) -> bool:
        """Whether this node is going away while the job is meant to go on."""
        return (self._folder / _DRAIN).exists()

    def listen(self) -> None:
        """Turns the stop signals into this request. Only the main thread may install signal handlers."""
        on_stop_signal(self._note_signal)

    def request(self, reason: str) -> None:
        if self.reason is None:
            # The time comes first, because another thread may read it as soon as there is a reason.
            self._requested_at = time.monotonic()
            self.reason = reason

    def _note_signal(self, number: int) -> None:
        # Only a person's second Ctrl-C gives up the save. Platforms and shells repeat signals on their own.
        if self.reason and number == signal.SIGINT and time.monotonic() - self._requested_at > _REPEATED_SIGNAL_S:
            self.forced = True
        self.request(signal.Signals(number).name)


def stop_all(drain: bool) -> int:
    """Asks this user's trainers on this host, or in this container, to stop, and waits. Returns how many there were."""
    with contextlib.ExitStack() as files:
        running = []
        for folder in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*"):
            with contextlib.suppress(OSError):  # It has just ended, or is another user's.
                lock = files.enter_context((folder / _LOCK).open("rb"))
                try:
                    fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
                except BlockingIOError:  # A trainer holds its lock for as long as it runs.
                    if drain:
                        (folder / _DRAIN).touch()
                    (folder / _STOP).touch()
                    running.append(lock)
        for lock in running:
            fcntl.flock(lock, fcntl.LOCK_SH)
    return len(running)
