"""One node's part of `trainer tune`, under any launcher. Node 0 decides what all try next, and keeps the results."""

import contextlib
import functools
import hashlib
import json
import shutil
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

from entrypoint import checks
from entrypoint.launch import supervisor
from entrypoint.launch.attempt import run_attempt
from entrypoint.launch.peers import Peers
from entrypoint.launch.stopping import StopRequest, make_scratch
from entrypoint.launch.tuning_report import as_arguments, report
from entrypoint.planning.search import KEYS, Search, Settings, Trial
from entrypoint.platforms.base import Platform
from entrypoint.stacks import precompile, stack_of
from trainer.distributed.control import TRIAL_RESULT, LostPeerError, Outcome
from trainer.errors import Status, TrainerError
from trainer.job import Job
from trainer.storage.folder import open_folder
from trainer.util import console

_OUT_OF_MEMORY = "out of memory"
_NOT_COMPILED = "does not compile"
_LONGEST_FAILURE = 160  # In characters, for the table of trials.
_LAST_WAIT_S = 120  # Beyond the budget, for a node that is ending its trial.


@dataclass(frozen=True)
class TuneOptions:
    """The flags of `trainer tune`."""

    budget_s: float
    fixed: Sequence[str] = ()
    layout_count: int = 4
    fresh: bool = False


@dataclass(frozen=True)
class TrialEnding:
    """How one node's part in a trial has ended. The nodes tell each other."""

    status: Status
    failure: str = ""  # The cause, in brief.
    lost_peer: bool = False  # Whether the failure only follows from that of another rank or node.

    @classmethod
    def of_error(cls, error: TrainerError) -> "TrialEnding":
        return cls(Status.FAILED, _in_brief(str(error)), lost_peer=isinstance(error, LostPeerError))


def first_cause(endings: Sequence[TrialEnding]) -> TrialEnding:
    """Returns the ending that stands for all nodes: a stop, else a node's own failure, else what followed from one."""
    stopped = [ending for ending in endings if ending.status == Status.STOPPED]
    failed = [ending for ending in endings if ending.status == Status.FAILED]
    failed_by_itself = [ending for ending in failed if not ending.lost_peer]
    return (stopped or failed_by_itself or failed or endings)[0]


class _StoppedError(Exception):
    """A signal has reached one of the nodes."""


def tune(job: Job, platform: Platform, stop: StopRequest, options: TuneOptions) -> Status:
    """Runs trials until none is left, the budget is spent or a stop is wanted. Node 0 then prints the results."""
    peers = Peers(job.config, platform, stop, tuning=True)
    network = peers.meet(job, job.config.parallel.join_timeout_s)
    if network is None:
        return Status.STOPPED
    peers.peer_monitor.close(Status.DONE)
    search = Search(job, options.fixed, options.layout_count)
    tuner = _Tuner(search, platform, stop, peers, network, deadline=time.monotonic() + options.budget_s)
    is_node_0 = not platform.node_rank
    status = Status.DONE
    try:
        if is_node_0 and not options.fresh:
            tuner.load()
        while True:
            own_choice = tuner.choose() if is_node_0 else None
            settings = tuner.share(own_choice)[0]
            if not settings:
                break
            tuner.try_out(settings)
    except _StoppedError:
        status = Status.STOPPED
    except (TrainerError, OSError) as error:
        peers.leave(Outcome(Status.FAILED, str(error)), timeout_s=5)
        if tuner.trials:
            report(search, tuner.trials, stopped=True)
        raise
    if is_node_0:
        report(search, tuner.trials, stopped=status == Status.STOPPED)
    return status


class _Deadline(StopRequest):
    """True once the budget is spent, or a stop is wanted."""

    def __init__(self, stop: StopRequest, at: float) -> None:
        super().__init__()
        self._stop = stop
        self._at = at

    def __bool__(self) -> bool:
        self.forced = self._stop.forced
        if self._stop or time.monotonic() > self._at:
            self.request(self._stop.reason or "The time budget is spent")
        return self.reason is not None


@dataclass
class _Tuner:
    """Every node has one, and they run each trial together. Only node 0's has the `trials`."""

    search: Search
    platform: Platform
    stop: StopRequest
    peers: Peers
    network: dict[str, str]
    deadline: float

    def __post_init__(self) -> None:
        self.trials: list[Trial] = []
        self._warn_once = functools.cache(console.warn)  # Each trial checks the same host.
        self._folder = open_folder(self.search.job.config.precompile.cache) / "tuning"
        self._file = _results_file(self.search.job)

    def load(self) -> None:
        """Reads the trials of earlier runs of the command."""
        with contextlib.suppress(ValueError, TypeError):  # The trials can be made again.
            stored = json.loads(self._folder.read(self._file) or b"[]")
            self.trials = [Trial(**fields) for fields in stored]
        # Any other failure may have been the host's, and mended since.
        lasting_failures = (_OUT_OF_MEMORY, _NOT_COMPILED)
        self.trials = [trial for trial in self.trials if trial.step_s or trial.failure in lasting_failures]
        if self.trials:
            console.say(
                f"Going on from {len(self.trials)} trials in {self._folder}/{self._file}. --fresh repeats them."
            )

    def choose(self) -> Settings | None:
        """Returns the next settings to try. There are none if less time is left than the quickest trial needed."""
        needed_s = min((trial.seconds for trial in self.trials if trial.step_s), default=0)
        if time.monotonic() + needed_s >= self.deadline:
            return None
        return self.search.next_after(self.search.allowed(self.trials))

    def share(self, value: Any) -> list[Any]:
        """Returns a value from each node."""
        left_s = max(0, self.deadline - time.monotonic())
        timeout_s = min(self.search.job.config.run.compile_timeout_s, left_s) + _LAST_WAIT_S
        values = self.peers.share(value, timeout_s)
        if values is None:
            raise _StoppedError
        return values

    def try_out(self, settings: Settings) -> None:
        """Runs one trial. It precompiles first, so that the cache has the graphs and a receipt for whichever wins."""
        began = time.monotonic()
        measured: dict[str, Any] = {}

        def note_result(line: bytes) -> None:
            result = line.decode(errors="replace").partition(TRIAL_RESULT)[2]
            if result:
                measured.update(json.loads(result))

        changes = {key: value for key, value in settings.items() if value != self.search.own[key]}
        console.say(f"Trying {as_arguments(changes) or 'the settings as they are'}.")
        with _Deadline(self.stop, self.deadline) as limit, contextlib.ExitStack() as stack:
            scratch = make_scratch("trainer-trial-")
            stack.callback(shutil.rmtree, scratch, ignore_errors=True)
            job = self.search.job_with(settings | {"run.dir": scratch})  # A hang would leave its report there.
            ending = self._on_all(lambda: self._check_and_compile(limit, job))
            if ending.status == Status.DONE:
                ending = self._on_all(lambda: self._launch(limit, replace(job, is_timed=True), note_result))

        if ending.status == Status.STOPPED:
            self.deadline = 0
        elif not self.platform.node_rank:
            fields: dict[str, Any] = measured if ending.status == Status.DONE else {"failure": ending.failure}
            self._keep(Trial(settings, **fields, seconds=time.monotonic() - began))

    def _keep(self, trial: Trial) -> None:
        self.trials.append(trial)
        content = json.dumps([asdict(each) for each in self.trials], indent=1)
        self._folder.write(self._file, content.encode())

    def _on_all(self, work: Callable[[], Status]) -> TrialEnding:
        """Does the work, waits for the other nodes to do theirs, and returns the ending that stands for all."""
        try:
            ending = TrialEnding(Status.DONE if work() == Status.DONE else Status.STOPPED)
        except TrainerError as error:
            console.warn(str(error))
            ending = TrialEnding.of_error(error)
        self.peers.peer_monitor.close(ending.status)
        return first_cause([TrialEnding(**fields) for fields in self.share(asdict(ending))])

    def _check_and_compile(self, limit: StopRequest, job: Job) -> Status:
        stack = stack_of(job.layout)
        stack.check(job.config, job.layout)
        without_data = replace(job, config=job.config.updated({"mode": "precompile"}))
        checks.preflight(without_data, self.platform, self._warn_once)
        if not stack.compiles(job):
            return Status.DONE
        launch = functools.partial(self._launch, limit)
        return precompile.run(job, self.platform, launch, stopping=limit.__bool__)

    def _launch(self, limit: StopRequest, job: Job, on_output: Callable[[bytes], None] | None) -> Status:
        command = functools.partial(supervisor.command, job, self.platform)
        environment = supervisor.whole_environment(job, self.platform, self.network)
        key = self.peers.ranks_key()
        result = run_attempt(
            job, command, environment, limit, key=key, on_output=on_output, peer_monitor=self.peers.peer_monitor
        )
        result.outcome.raise_if_failed()
        return Status(result.outcome.status)


def _results_file(job: Job) -> str:
    """Names the file of trials by the settings that all of them share, so that another job's are not reused."""
    varying = [*KEYS, "TORCHINDUCTOR_CACHE_DIR"]
    shared = {key: value for key, value in precompile.graph_settings(job).items() if key not in varying}
    content = json.dumps([shared, job.config.train.global_batch_size], sort_keys=True)
    digest = hashlib.sha256(content.encode()).hexdigest()
    return f"{digest[:16]}.json"


def _in_brief(message: str) -> str:
    """Shortens a failure to one line. Runtimes and compilers tell its kind only by their words."""
    if "out of memory" in message.lower() or "RESOURCE_EXHAUSTED" in message:
        return _OUT_OF_MEMORY
    if "graphs failed to compile" in message or "InductorError" in message or "BackendCompilerFailed" in message:
        return _NOT_COMPILED
    lines = message.strip().splitlines()
    cause = lines[-1] if "Traceback" in message else lines[0]
    return cause[:_LONGEST_FAILURE]
