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
from entrypoint.planning.search import KEYS, Search, Settings, Trial, fastest, ranked
from entrypoint.platforms.base import Platform
from entrypoint.stacks import precompile, stack_of
from trainer.distributed.control import TRIAL_RESULT, Outcome
from trainer.errors import Status, TrainerError
from trainer.job import Job
from trainer.storage.folder import open_folder
from trainer.util import console

_OUT_OF_MEMORY, _NOT_COMPILED = "out of memory", "does not compile"
_LAST_WAIT_S = 120  # Beyond the budget, for a node that is ending its trial.


@dataclass(frozen=True)
class TuneOptions:
    budget_s: float
    fixed: Sequence[str] = ()
    layout_count: int = 4
    fresh: bool = False


class _StoppedError(Exception):
    """A signal has reached one of the nodes."""


def tune(job: Job, platform: Platform, stop: StopRequest, options: TuneOptions) -> Status:
    peers = Peers(job.config, platform, stop, tuning=True)
    if (network := peers.meet(job, job.config.parallel.join_timeout_s)) is None:
        return Status.STOPPED
    peers.peer_monitor.close(Status.DONE)
    search = Search(job, options.fixed, options.layout_count)
    tuner, status = _Tuner(search, platform, stop, peers, network, time.monotonic() + options.budget_s), Status.DONE
    try:
        if not (platform.node_rank or options.fresh):
            tuner.load()
        while settings := tuner.share(None if platform.node_rank else tuner.choose())[0]:
            tuner.try_out(settings)
    except _StoppedError:
        status = Status.STOPPED
    except (TrainerError, OSError) as error:
        peers.leave(Outcome(Status.FAILED, str(error)), timeout_s=5)
        if tuner.trials:
            _report(search, tuner.trials, stopped=True)
        raise
    if not platform.node_rank:
        _report(search, tuner.trials, status == Status.STOPPED)
    return status


class _Deadline(StopRequest):
    """True once the budget is spent, or a stop is wanted."""

    def __init__(self, stop: StopRequest, at: float) -> None:
        super().__init__()
        self._stop, self._at = stop, at

    def __bool__(self) -> bool:
        self.forced = self._stop.forced
        if self._stop or time.monotonic() > self._at:
            self.request(self._stop.reason or "The time budget is spent")
        return self.reason is not None


@dataclass
class _Tuner:
    search: Search
    platform: Platform
    stop: StopRequest
    peers: Peers
    network: dict[str, str]
    deadline: float

    def __post_init__(self) -> None:
        self.trials: list[Trial] = []
        self._warn_once = functools.cache(console.warn)  # Each trial checks the same host.
        job = self.search.job
        same = {
            key: value
            for key, value in precompile.graph_settings(job).items()
            if key not in [*KEYS, "TORCHINDUCTOR_CACHE_DIR"]
        }
        digest = hashlib.sha256(json.dumps([same, job.config.train.global_batch_size], sort_keys=True).encode())
        self._folder, self._file = (
            open_folder(job.config.precompile.cache) / "tuning",
            f"{digest.hexdigest()[:16]}.json",
        )

    def load(self) -> None:
        with contextlib.suppress(ValueError, TypeError):  # The trials can be made again.
            self.trials = [Trial(**each) for each in json.loads(self._folder.read(self._file) or b"[]")]
        # Any other failure may have been the host's, and mended since.
        self.trials = [each for each in self.trials if each.step_s or each.failure in (_OUT_OF_MEMORY, _NOT_COMPILED)]
        if self.trials:
            console.say(
                f"Going on from {len(self.trials)} trials in {self._folder}/{self._file}. --fresh repeats them."
            )

    def choose(self) -> Settings | None:
        """It begins no trial for which the time left is less than the quickest so far has needed."""
        needed_s = min((trial.seconds for trial in self.trials if trial.step_s), default=0)
        return (
            self.search.next_after(self.search.allowed(self.trials))
            if time.monotonic() + needed_s < self.deadline
            else None
        )

    def share(self, value: Any) -> list[Any]:
        config = self.search.job.config
        timeout_s = min(config.run.compile_timeout_s, max(0, self.deadline - time.monotonic())) + _LAST_WAIT_S
        if (values := self.peers.share(value, timeout_s)) is None:
            raise _StoppedError
        return values

    def try_out(self, settings: Settings) -> None:
        """Precompiling comes first, so that the cache holds all of the graphs and a receipt for whichever wins."""
        began, result = time.monotonic(), dict[str, Any]()
        console.say(f"Trying {_changes(self.search, settings) or 'the settings as they are'}.")
        with _Deadline(self.stop, self.deadline) as limit, contextlib.ExitStack() as stack:
            stack.callback(shutil.rmtree, scratch := make_scratch("trainer-trial-"), ignore_errors=True)
            job = self.search.job_with(settings | {"run.dir": scratch})  # A hang would leave its report there.
            launch = functools.partial(self._launch, limit)

            def compile_graphs() -> Status:
                stack_of(job.layout).check(job.config, job.layout)
                without_data = replace(job, config=job.config.updated({"mode": "precompile"}))
                checks.preflight(without_data, self.platform, self._warn_once)
                compiles = stack_of(job.layout).compiles(job)
                return precompile.run(job, self.platform, launch, stopping=limit.__bool__) if compiles else Status.DONE

            def note_result(line: bytes) -> None:
                if found := line.decode(errors="replace").partition(TRIAL_RESULT)[2]:
                    result.update(json.loads(found))

            ending = self._on_all(compile_graphs) or self._on_all(
                lambda: launch(replace(job, is_timed=True), note_result)
            )
        if ending == "stopped":
            self.deadline = 0
        elif not self.platform.node_rank:
            outcome = {"failure": ending} if ending else result
            self.trials.append(Trial(settings, **outcome, seconds=time.monotonic() - began))
            self._folder.write(self._file, json.dumps(list(map(asdict, self.trials)), indent=1).encode())

    def _on_all(self, work: Callable[[], Status]) -> str | None:
        """Returns None if all nodes have done the work, and otherwise "stopped" or the first cause of a failure."""
        try:
            ending = None if work() == Status.DONE else "stopped"
        except TrainerError as error:
            console.warn(str(error))
            ending = _in_brief(str(error))
        self.peers.peer_monitor.close(
            Status.DONE if ending is None else Status.STOPPED if ending == "stopped" else Status.FAILED
        )
        endings = [each for each in self.share(ending) if each]
        return min(
            endings, key=lambda each: (each != "stopped", "has failed, or" in each or "lost its" in each), default=None
        )

    def _launch(self, limit: StopRequest, job: Job, on_output: Callable[[bytes], None] | None) -> Status:
        command = functools.partial(supervisor.command, job, self.platform)
        environment = supervisor.whole_environment(job, self.platform, self.network)
        key = self.peers.ranks_key()
        result = run_attempt(
            job, command, environment, limit, key=key, on_output=on_output, peer_monitor=self.peers.peer_monitor
        )
        result.outcome.raise_if_failed()
        return Status(result.outcome.status)


def _in_brief(message: str) -> str:
    if "out of memory" in message.lower() or "RESOURCE_EXHAUSTED" in message:
        return _OUT_OF_MEMORY
    if "graphs failed to compile" in message or "InductorError" in message or "BackendCompilerFailed" in message:
        return _NOT_COMPILED
    lines = message.strip().splitlines()
    return (lines[-1] if "Traceback" in message else lines[0])[:160]


def _changes(search: Search, settings: Settings) -> str:
    return " ".join(f"{key}={str(value).lower()}" for key, value in settings.items() if value != search.own[key])


def _report(search: Search, trials: Sequence[Trial], stopped: bool) -> None:
    config, lines = search.job.workload_at(1).config, []
    trials = search.allowed(trials)
    rows = [[*(key.partition(".")[2] for key in KEYS), "step s", "tokens/s", "peak GiB", ""]]
    for trial in ranked(trials):
        peak = f"{trial.peak_memory_bytes / 2**30:.2f}" if trial.peak_memory_bytes else "-"
        tokens = config.train.global_batch_size * config.data.seq_len
        times = [f"{trial.step_s:.4g}", f"{tokens / trial.step_s:,.0f}"] if trial.step_s else ["-", "-"]
        rows.append([*(str(trial.settings[key]).lower() for key in KEYS), *times, peak, trial.failure or ""])
    widths = [*(max(map(len, column)) for column in zip(*rows, strict=True))][:-1]
    lines += ["  ".join([*map(str.rjust, row, widths), row[-1]]).rstrip() for row in rows]
    if search.next_after(trials):
        lines.append(f"{'Stopped' if stopped else 'The time budget is spent'}. The same command tries the rest.")
    console.say("\n".join(["", *lines, ""]))
    if best := fastest(trials):
        own = next((trial.step_s for trial in ranked(trials) if trial.settings == search.own), None)
        gain = f", at {own / best.step_s:.2f}x the speed of the config's own" if own and best.step_s else ""
        console.say(
            f"The fastest settings{gain}:\n{' '.join(f'{k}={str(v).lower()}' for k, v in best.settings.items())}"
        )
    elif not stopped:
        raise TrainerError("No trial has run to its end." + " Raise --minutes." * bool(search.next_after(trials)))
