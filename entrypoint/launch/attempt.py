"""Runs a node's ranks once, and says how that ended: passes on a stop, and notices a rank that dies or hangs."""

import contextlib
import os
import shutil
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

import psutil

from entrypoint.launch.hangs import Timeout, report_hang
from entrypoint.launch.peer_monitor import PeerMonitor
from entrypoint.launch.stopping import StopRequest, make_scratch
from trainer.distributed.control import DUMP_SIGNAL, ROLLING_BACK, Heartbeat, NodeFolder, Outcome
from trainer.errors import Status
from trainer.job import Attempts, Job
from trainer.job.deadline import CONTINUE_LATER, stopped_before_training
from trainer.util import console

_POLL_S = 0.1
_EXIT_WAIT_S = 60
_OTHER_NODES_WAIT_S = 5  # Once this node's ranks have ended well, its torchrun gets this long to see the others end.
_STARTUP_STOP_S = 10  # Ranks that have not begun to train have nothing to save, and get this long to obey a stop.
_OWN_VERDICT_S = 3  # After another node's failure, this node's ranks get this long to give their own cause.
_LAUNCHER_WAIT_S = 5  # For a launcher that has been interrupted, or whose ranks have been killed.
_LONGEST_TICK_S = 5  # A longer gap means that the watch itself was frozen, and the ranks most likely with it.


@dataclass(frozen=True, kw_only=True)
class Result:
    """How an attempt has ended."""

    outcome: Outcome
    trained: bool  # Whether the ranks got as far as their first step.
    slow: bool  # Whether they ended in work that has run.compile_timeout_s.
    hung: bool  # Whether a timeout has ended them.
    has_lost_no_step: bool = False  # Whether they had saved every whole step.


def run_attempt(
    job: Job,
    command: Callable[[str], list[str]],
    environment: Mapping[str, str],
    stop: StopRequest,
    *,
    key: bytes,
    on_output: Callable[[bytes], None] | None,
    peer_monitor: PeerMonitor,
    on_attempts: Callable[[Attempts], None] = lambda attempts: None,
) -> Result:
    """Runs the node's ranks until they end. `command` gets the node's folder, and `on_output` each printed line.

    The ranks sign their messages with `key`.
    """
    with contextlib.ExitStack() as stack:
        scratch = make_scratch("trainer-")
        stack.callback(shutil.rmtree, scratch, ignore_errors=True)
        folder = NodeFolder(Path(scratch))
        folder.job.write_text(job.to_json())
        folder.key.write_bytes(key)
        stack.enter_context(folder.claim())
        # In a session of its own, so that a terminal's Ctrl-C reaches the entrypoint alone.
        launcher = subprocess.Popen(
            command(scratch),
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE if on_output else None,
            start_new_session=True,
        )
        watch = _Watch(job, folder, launcher, stop, peer_monitor, on_attempts)
        relay = threading.Thread(target=watch.relay, args=[launcher.stdout or [], on_output], daemon=True)
        relay.start()
        try:
            outcome = watch.until_it_ends()
            watch.peer_monitor.close(outcome.status)
        finally:
            watch.peer_monitor.close()
            watch.kill_all()
        relay.join(_EXIT_WAIT_S)
        slow = any(heartbeat.slow for heartbeat in watch.heartbeats.values())
        return Result(
            outcome=outcome,
            trained=watch.training,
            slow=slow,
            hung=watch.hung,
            has_lost_no_step=watch.has_nothing_to_save,
        )


@dataclass
class _Watch:
    """Polls the node's folder, the launcher and the other nodes until the attempt has an outcome."""

    job: Job
    folder: NodeFolder
    launcher: subprocess.Popen[bytes]
    stop: StopRequest
    peer_monitor: PeerMonitor
    on_attempts: Callable[[Attempts], None]
    heartbeats: dict[int, Heartbeat] = field(default_factory=dict)
    hung: bool = False
    _now: float = 0.0  # The time for which the watch has been awake.
    _beaten_at: dict[int, float] = field(default_factory=dict)  # When each rank's heartbeat last changed.
    _since: dict[str, float] = field(default_factory=dict)  # When each kind of event was first seen.
    _printed_at: float = 0.0

    @property
    def training(self) -> bool:
        return any(heartbeat.training for heartbeat in self.heartbeats.values())

    @property
    def has_nothing_to_save(self) -> bool:
        return all(heartbeat.has_nothing_to_save for heartbeat in self.heartbeats.values())

    def until_it_ends(self) -> Outcome:
        while True:
            outcome = self._poll()
            if outcome is not None:
                return outcome
            self._tick()

    def _poll(self) -> Outcome | None:
        """Looks at everything once. Returns the outcome, or None if the attempt goes on."""
        if self.stop.forced:
            return Outcome(Status.FAILED, "Interrupted again, and ended without waiting for the save.")
        if self.job.is_timed and (self.stop or self._another_node_has_stopped()):
            return Outcome(Status.STOPPED)  # A trial has nothing to save.
        if self.stop:
            self._pass_stop_on()

        # The outcomes are read last. A rank reports before it ends, so one that has ended without any has died.
        launcher_ended = self.launcher.poll() is not None
        self._read_heartbeats()
        ended = self._ended_ranks()
        outcomes = self.folder.outcomes()

        successes = [outcome for outcome in outcomes.values() if not outcome.failed]
        if len(successes) == self.job.layout.procs_per_node:
            self._read_heartbeats()
            return self._after_success(next(iter(outcomes.values())))
        died = ended - outcomes.keys()
        if launcher_ended or died or any(outcome.failed for outcome in outcomes.values()):
            return self._after_failure()
        reason = self._reason_to_give_up()
        if reason:
            return reason
        limit = self._exceeded_limit(outcomes)
        if limit:
            self.hung = True
            return self._after_hang(limit)
        return None

    def relay(self, lines: Iterable[bytes], on_output: Callable[[bytes], None]) -> None:
        """Prints the launcher's output, and notes when it last had any. It runs in a thread of its own."""
        for line in lines:
            self._printed_at = self._now
            on_output(line)
            console.say(line.decode(errors="replace").rstrip("\n"))

    def _tick(self) -> None:
        before = time.monotonic()
        time.sleep(_POLL_S)
        self._now += min(time.monotonic() - before, _LONGEST_TICK_S)

    def _another_node_has_stopped(self) -> bool:
        news = self.peer_monitor.news()
        return news is not None and not news.failed

    def _ended_ranks(self) -> set[int]:
        return {rank for rank in self.heartbeats if not self.folder.is_alive(rank)}

    def _seconds_since(self, event: str) -> float:
        """Returns the time since the first call for this event."""
        return self._now - self._since.setdefault(event, self._now)

    def _pass_stop_on(self) -> None:
        self.folder.request_stop()  # Each time, since a cleaner of temporary files may remove the request.
        if "stop" not in self._since and not self.job.precompiling:
            console.say(f"{self.stop.reason}: saving the last whole step, then stopping.")
        if self._seconds_since("stop") > 1 and self.training and not self.folder.stop_requested:
            self._signal_ranks(signal.SIGUSR1)  # The temporary folder is full.

    def _reason_to_give_up(self) -> Outcome | None:
        """Returns an outcome once the ranks need not be waited for: a stop with nothing to save, or a lost node."""
        news = self.peer_monitor.news()
        if news and news.failed:
            return news if self._seconds_since("failure") > _OWN_VERDICT_S else None
        if self.stop.is_out_of_time and self.has_nothing_to_save:  # They may be compiling, which no stop interrupts.
            console.say(f"Stopped with no new step to save. {CONTINUE_LATER}")
            return Outcome(Status.STOPPED)
        if self.training and not self._is_going_back():
            return None
        overdue = self.stop and self._seconds_since("stop") > _STARTUP_STOP_S
        if overdue or (news and self._seconds_since("news") > _OWN_VERDICT_S):
            console.say(stopped_before_training(self.job.config))
            return Outcome(Status.STOPPED)
        return None

    def _is_going_back(self) -> bool:
        """Whether the ranks have stored a rollback, and are opening the run again. S3 may hold that up."""
        activities = {heartbeat.activity for heartbeat in self.heartbeats.values()}
        return activities == {ROLLING_BACK} and self.has_nothing_to_save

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
        self._wait_for_ranks()  # A rank holds its device until it is gone.
        if os.getpid() == 1:  # Orphans are handed to PID 1.
            with contextlib.suppress(ChildProcessError):
                while os.waitpid(-1, os.WNOHANG)[0]:
                    pass

    def _read_heartbeats(self) -> None:
        """Notes which ranks have made progress, and passes on what they know that a restart would need."""
        for rank, heartbeat in self.folder.heartbeats().items():
            if heartbeat != self.heartbeats.get(rank):
                self.heartbeats[rank] = heartbeat
                self._beaten_at[rank] = self._now
        known = [heartbeat.attempts for heartbeat in self.heartbeats.values() if heartbeat.attempts]
        if known:
            # At the same step, a rank that has given the run back is ahead of one that has not.
            newest = max(known, key=lambda fields: (fields.get("saved_step", 0), not fields["owns_run"]))
            self.on_attempts(replace(self.job.attempts, **newest))

    def _signal_ranks(self, number: int) -> None:
        for rank, heartbeat in self.heartbeats.items():
            if self.folder.is_alive(rank):
                with contextlib.suppress(ProcessLookupError):
                    os.kill(heartbeat.pid, number)

    def _wait_for_ranks(self) -> None:
        deadline = time.monotonic() + _EXIT_WAIT_S
        while any(map(self.folder.is_alive, self.heartbeats)) and time.monotonic() < deadline:
            time.sleep(_POLL_S)

    def _wait_for_launcher(self, seconds: float) -> None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.launcher.wait(seconds)

    def _after_success(self, outcome: Outcome) -> Outcome:
        if not self.job.precompiling:
            self._wait_for_ranks()
            # torchrun now waits for every other node. One that has gone after the save would keep this one idle.
            self._wait_for_launcher(_OTHER_NODES_WAIT_S)
            return outcome
        self.peer_monitor.close(outcome.status)
        return self._wait_for_compiler(outcome)

    def _wait_for_compiler(self, outcome: Outcome) -> Outcome:
        """Waits for the launcher of a precompile. On Trainium, it begins to compile only once the ranks have ended."""
        self._printed_at = self._now
        limit = self.job.config.run.compile_timeout_s
        while self.launcher.poll() is None and not self.stop:
            if self._now - self._printed_at > limit:
                self._interrupt_compiler()
                return Outcome(Status.FAILED, f"The compiler has said nothing for {limit:g} s (run.compile_timeout_s).")
            self._tick()
        status = self.launcher.returncode
        if status is None:
            return self._interrupt_compiler()
        if status:
            return Outcome(Status.FAILED, f"Compiling failed: the launcher exited with status {status}.")
        return outcome

    def _interrupt_compiler(self) -> Outcome:
        """Stops the compiler with SIGINT, on which it releases its locks in the cache. A killed one would not."""
        os.killpg(self.launcher.pid, signal.SIGINT)
        self._wait_for_launcher(_LAUNCHER_WAIT_S)
        return Outcome(Status.STOPPED)

    def _after_failure(self) -> Outcome:
        """Picks the cause from among the ranks' errors. The others follow from losing a peer."""
        time.sleep(2 * _POLL_S)
        self._read_heartbeats()
        ended = self._ended_ranks()
        outcomes = self.folder.outcomes()
        failures = [outcome for outcome in outcomes.values() if outcome.failed]
        failures.sort(key=lambda failure: (failure.retry, failure.time))
        if failures and not failures[0].retry:
            return failures[0]
        died = sorted(ended - outcomes.keys())
        if died:
            self._signal_ranks(signal.SIGKILL)
            self._wait_for_launcher(_LAUNCHER_WAIT_S)
            return Outcome(Status.FAILED, self._describe_death(died[0]), retry=True)
        if failures:
            return failures[0]
        message = f"The launcher exited with status {self.launcher.returncode} before the ranks had finished."
        return Outcome(Status.FAILED, message, retry=True)

    def _describe_death(self, rank: int) -> str:
        exit_file = self.folder.file(rank, "exit")
        how = _describe_exit(int(exit_file.read_text())) if exit_file.exists() else ""
        stacks = self.folder.stacks(rank)
        return f"Rank {rank} died during {self.heartbeats[rank].activity}{how}.\n{stacks}".strip()

    def _exceeded_limit(self, outcomes: Mapping[int, Outcome]) -> Timeout | None:
        """Returns the timeout that has run out, if any. The longer one holds while any rank is at slow work."""
        working = [rank for rank in self.heartbeats if rank not in outcomes]
        run = self.job.config.run
        if not working or any(self.heartbeats[rank].slow for rank in working):
            limit = Timeout("run.compile_timeout_s", run.compile_timeout_s)
        else:
            limit = Timeout("run.hang_timeout_s", run.hang_timeout_s)
        watched = working or self.heartbeats
        last_beat_at = max((self._beaten_at[rank] for rank in watched), default=0)
        return limit if self._now - last_beat_at > limit.seconds else None

    def _after_hang(self, limit: Timeout) -> Outcome:
        """Has each rank dump its stacks, and reports them."""
        if not self.heartbeats:
            return Outcome(Status.FAILED, f"torchrun has started no rank in {limit}.", retry=True)
        self._signal_ranks(DUMP_SIGNAL)
        time.sleep(1)
        stacks = {rank: self.folder.stacks(rank) for rank in sorted(self.heartbeats)}
        return Outcome(Status.FAILED, report_hang(self.job, limit, self.heartbeats, stacks), retry=True)


def _describe_exit(code: int) -> str:
    if code >= 0:
        return f", with status {code}"
    text = f", killed by {signal.Signals(-code).name}"
    if code == -signal.SIGKILL:
        text += ". The kernel sends that when the host is out of memory"
    return text
