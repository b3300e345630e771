"""Runs a node's ranks once, and says how that ended: passes on a stop, and notices a rank that dies or hangs."""

import contextlib
import os
import signal
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

import psutil

from entrypoint.launch.stopping import StopRequest
from trainer.distributed.control import DUMP_SIGNAL, NodeFolder, Outcome, Pulse
from trainer.errors import Status
from trainer.job import Job
from trainer.util import console

_POLL_S = 0.1
_EXIT_WAIT_S = 60


@dataclass(frozen=True)
class Result:
    outcome: Outcome
    trained: bool  # Whether the ranks got as far as their first step.
    slow: bool  # Whether they ended in work that has run.compile_timeout_s.


def run_attempt(
    job: Job,
    command: Callable[[str], list[str]],
    environment: Mapping[str, str],
    stop: StopRequest,
    on_output: Callable[[bytes], None] | None = None,
) -> Result:
    """Runs the node's ranks until they end. `command` gets the node's folder, and `on_output` each printed line."""
    with tempfile.TemporaryDirectory(prefix="trainer-", ignore_cleanup_errors=True) as scratch:
        folder = NodeFolder(Path(scratch))
        folder.job.write_text(job.to_json())
        with folder.claim():
            # In a session of its own, so that a terminal's Ctrl-C reaches the entrypoint alone.
            launcher = subprocess.Popen(
                command(scratch),
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE if on_output else None,
                start_new_session=True,
            )
            relay = threading.Thread(target=_relay, args=[launcher.stdout or [], on_output], daemon=True)
            relay.start()
            watch = _Watch(job, folder, launcher, stop)
            try:
                outcome = watch.until_it_ends()
            finally:
                watch.kill_all()
            relay.join(_EXIT_WAIT_S)
            pulses = watch.pulses.values()
            return Result(outcome, any(pulse.training for pulse in pulses), any(pulse.slow for pulse in pulses))


def _relay(lines: Iterable[bytes], on_output: Callable[[bytes], None]) -> None:
    for line in lines:
        on_output(line)
        console.say(line.decode(errors="replace").rstrip("\n"))


class _Watch:
    def __init__(self, job: Job, folder: NodeFolder, launcher: subprocess.Popen[bytes], stop: StopRequest) -> None:
        self.job, self.folder, self.launcher, self.stop = job, folder, launcher, stop
        self.pulses: dict[int, Pulse] = {}
        self._beaten_at: dict[int, float] = {}

    def until_it_ends(self) -> Outcome:
        passed_on = False
        while True:
            if self.stop.forced:
                return Outcome(Status.FAILED, "Interrupted again, and ended without waiting for the save.")
            if self.stop and not passed_on:
                self.folder.request_stop()
                passed_on = True
                if not self.job.precompiling:
                    console.say(f"{self.stop.reason}: saving the last whole step, then stopping.")
            launcher_ended = self.launcher.poll() is not None
            self._read_pulses()
            ended = {rank for rank in self.pulses if not self.folder.is_alive(rank)}
            outcomes = self.folder.outcomes()
            if sum(not outcome.failed for outcome in outcomes.values()) == self.job.layout.procs_per_node:
                return self._after_success(next(iter(outcomes.values())))
            if launcher_ended or ended - outcomes.keys() or any(outcome.failed for outcome in outcomes.values()):
                return self._after_failure()
            if limit := self._exceeded_limit(outcomes):
                return self._after_hang(*limit)
            time.sleep(_POLL_S)

    def kill_all(self) -> None:
        """Kills the launcher and the ranks one by one, because torchrun gives each rank a session of its own."""
        processes = []
        if self.launcher.poll() is None:
            with contextlib.suppress(psutil.NoSuchProcess):
                processes = psutil.Process(self.launcher.pid).children(recursive=True)
        self._signal_ranks(signal.SIGKILL)
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        self.launcher.kill()
        self.launcher.wait()
        deadline = time.monotonic() + _EXIT_WAIT_S  # A rank holds its device until it is gone.
        while any(map(self.folder.is_alive, self.pulses)) and time.monotonic() < deadline:
            time.sleep(_POLL_S)
        if os.getpid() == 1:  # Orphans are handed to PID 1.
            with contextlib.suppress(ChildProcessError):
                while os.waitpid(-1, os.WNOHANG)[0]:
                    pass

    def _read_pulses(self) -> None:
        for rank, pulse in self.folder.pulses().items():
            if pulse != self.pulses.get(rank):
                self.pulses[rank], self._beaten_at[rank] = pulse, time.monotonic()

    def _signal_ranks(self, number: int) -> None:
        for rank, pulse in self.pulses.items():
            if self.folder.is_alive(rank):
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pulse.pid, number)

    def _wait_for_launcher(self, seconds: float) -> None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.launcher.wait(seconds)

    def _after_success(self, outcome: Outcome) -> Outcome:
        if not self.job.precompiling:
            self._wait_for_launcher(_EXIT_WAIT_S)
            return outcome
        # On Trainium, the compiling starts only now.
        while self.launcher.poll() is None and not self.stop:
            time.sleep(_POLL_S)
        if self.launcher.returncode is None:
            return self._interrupt_compiler()
        if status := self.launcher.returncode:
            return Outcome(Status.FAILED, f"Compiling failed: the launcher exited with status {status}.")
        return outcome

    def _interrupt_compiler(self) -> Outcome:
        """Stops the compiler with SIGINT, on which it releases its locks in the cache. A killed one would not."""
        os.killpg(self.launcher.pid, signal.SIGINT)
        self._wait_for_launcher(5)
        return Outcome(Status.STOPPED)

    def _after_failure(self) -> Outcome:
        """Picks the cause from among the ranks' errors. The others follow from losing a peer."""
        time.sleep(2 * _POLL_S)
        self._read_pulses()
        ended = {rank for rank in self.pulses if not self.folder.is_alive(rank)}
        outcomes = self.folder.outcomes()
        failures = sorted((item for item in outcomes.values() if item.failed), key=lambda item: (item.retry, item.time))
        if failures and not failures[0].retry:
            return failures[0]
        if died := sorted(ended - outcomes.keys()):
            self._signal_ranks(signal.SIGKILL)
            self._wait_for_launcher(5)
            return Outcome(Status.FAILED, self._describe_death(died[0]), retry=True)
        if failures:
            return failures[0]
        message = f"The launcher exited with status {self.launcher.returncode} before the ranks had finished."
        return Outcome(Status.FAILED, message, retry=True)

    def _describe_death(self, rank: int) -> str:
        how = ""
        if (record := self.folder.file(rank, "exit")).exists():
            code = int(record.read_text())
            how = f", killed by {signal.Signals(-code).name}" if code < 0 else f", with status {code}"
            how += ". The kernel sends that when the host is out of memory" if code == -signal.SIGKILL else ""
        stacks = self.folder.stacks(rank)
        return f"Rank {rank} died during {self.pulses[rank].activity}{how}.\n{stacks}".strip()

    def _exceeded_limit(self, outcomes: Mapping[int, Outcome]) -> tuple[str, float] | None:
        """Returns the timeout that has run out, if any. The longer one holds while any rank is at slow work."""
        working = [rank for rank in self.pulses if rank not in outcomes]
        run = self.job.config.run
        slow = any(self.pulses[rank].slow for rank in working)
        key, limit = ("compile_timeout_s", run.compile_timeout_s) if slow else ("hang_timeout_s", run.hang_timeout_s)
        silent_s = time.monotonic() - max((self._beaten_at[rank] for rank in working), default=time.monotonic())
        return (f"run.{key}", limit) if silent_s > limit else None

    def _after_hang(self, key: str, limit: float) -> Outcome:
        self._signal_ranks(DUMP_SIGNAL)
        time.sleep(1)
        stacks = {rank: self.folder.stacks(rank) for rank in sorted(self.pulses)}
        places = {rank: (pulse.training, pulse.beats) for rank, pulse in self.pulses.items()}
        frozen = [rank for rank, text in stacks.items() if not text]
        suspects = frozen or [rank for rank in stacks if places[rank] == min(places.values())]
        if len(suspects) == 1:
            why = f"Rank {suspects[0]} {'does not respond' if frozen else 'is furthest behind'}"
        else:
            why = f"Ranks {', '.join(map(str, suspects))} {'do not respond' if frozen else 'are furthest behind'}"
        if not frozen and len(suspects) == len(stacks) < self.job.layout.world_size:
            why = "All ranks of this node wait at the same point, perhaps for another node"
        report = Path(self.job.config.run.dir, f"stacks-{time.strftime('%Y%m%d-%H%M%S')}-rank{min(stacks)}.txt")
        with contextlib.suppress(OSError):
            report.parent.mkdir(parents=True, exist_ok=True)
            report.write_text("".join(f"Rank {rank}:\n{text or 'No answer.'}\n" for rank, text in stacks.items()))
        shown = next((rank for rank in (*suspects, *stacks) if stacks[rank]), None)
        message = (
            f"No progress for {limit:g} s ({key}) during {self.pulses[suspects[0]].activity}. "
            f"{why}. All stacks are in {report}."
        )
        excerpt = "" if shown is None else f"\nRank {shown}'s main thread:\n{_main_thread(stacks[shown])}"
        return Outcome(Status.FAILED, message + excerpt, retry=True)


def _main_thread(stacks: str) -> str:
    return "\n".join(stacks.strip().split("\n\n")[-1].splitlines()[1:9])
