"""Starts a sweep's runs one after another. Every node runs this code, and only node 0 writes and decides.

The nodes do not meet before their first run. Each finds that run by itself in the checkpoint folders, which they share.
So a node that replaces a lost one joins the run that is under way, as it would under `trainer train`.
"""

import contextlib
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace

from entrypoint.launch.final_export import hand_over_model
from entrypoint.launch.peers import Peers, failing_together
from entrypoint.launch.stopping import StopRequest
from entrypoint.platforms import sagemaker
from entrypoint.platforms.base import Platform
from entrypoint.sweep import guards
from entrypoint.sweep.deadline import has_come_to_its_end, refuse_a_passed_stop_at
from entrypoint.sweep.grid import Grid
from entrypoint.sweep.initial_weights import initial_checkpoint
from entrypoint.sweep.keys import deciding_settings
from entrypoint.sweep.late_evaluation import evaluate_late
from entrypoint.sweep.report import Report
from entrypoint.sweep.rows import Row, read_row
from entrypoint.sweep.run_record import RECORD_FILE, RunRecord, State
from entrypoint.sweep.undo import Undo
from trainer.config.schema import Config
from trainer.distributed.control import Outcome
from trainer.errors import Cause, InputError, Status, StoppedError, TrainerError
from trainer.job.deadline import EXIT_S, seconds_left, stopped_before_training
from trainer.runs.folder import SWEEP
from trainer.util import console

# It takes a run's config and the later runs to check, and returns DONE or STOPPED.
Launch = Callable[[Config, Sequence[Config]], Status]
_STATES = {Cause.DIVERGED: State.DIVERGED, Cause.OUT_OF_MEMORY: State.OUT_OF_MEMORY}


def precompile_all(grid: Grid, launch: Launch) -> Status:
    """Fills the compile cache for each combination in turn. The cache spares the graphs that they have in common."""
    configs = list(grid.configs.values())
    for number, (name, config) in enumerate(grid.configs.items(), 1):
        console.say(f"Precompiling for run {number} of {len(configs)}: {name}")
        later_runs = configs[1:] if number == 1 else []
        if launch(config, later_runs) == Status.STOPPED:
            return Status.STOPPED
    return Status.DONE


def run_sweep(grid: Grid, platform: Platform, stop: StopRequest, launch: Launch) -> Status:
    """Returns DONE or STOPPED, or raises the cause of a failure. A sweep in which no run can finish is one."""
    is_out_of_time = seconds_left(grid.job_config) <= EXIT_S
    only_compares = is_out_of_time and has_come_to_its_end(grid.sweep)
    if not only_compares:
        refuse_a_passed_stop_at(grid.job_config, platform)
        stop.heed_deadline(grid.job_config)
    first_config = next(iter(grid.configs.values()))
    with failing_together(first_config, platform, stop):
        rows = stop.run_unless_stopped(lambda: _read_and_check(grid, platform))
    if rows is None:
        console.say(stopped_before_training(grid.job_config))
        return Status.STOPPED

    queue = [] if only_compares else _runs_to_start(rows)
    runner = _Runner(grid, platform, stop, launch, rows, queue)
    try:
        runner.train_all()
        best = runner.conclude()
    except StoppedError:
        runner.show_comparison()
        return Status.STOPPED
    if best:
        return hand_over_model(grid.configs[best], platform, stop=stop)
    if platform.model_dir:
        console.warn(f"No model is exported to {platform.model_dir}, because no run is named the best.")
    return Status.DONE


def _read_and_check(grid: Grid, platform: Platform) -> dict[str, Row]:
    rows = {member.name: read_row(member) for member in grid.sweep.members}
    if not platform.node_rank:
        guards.check_folders(grid)
        # A channel's path says nothing of its content, and a model's archive is unpacked elsewhere in each job.
        of_channels = [setting.key for setting in platform.settings if setting.source == sagemaker.CHANNELS]
        for name, row in rows.items():
            guards.check_same_settings(row, grid.configs[name].flat(), unstable_keys=of_channels)
    return rows


def _runs_to_start(rows: dict[str, Row]) -> list[str]:
    """Returns their names in the order of the grid. A run whose job has not ended comes first, since it may be on."""

    def is_under_way(name: str) -> bool:
        record = rows[name].record
        return record is not None and record.ending is None

    names = [name for name, row in rows.items() if not row.is_over]
    return sorted(names, key=lambda name: not is_under_way(name))


def _record_result(row: Row) -> None:
    """Brings the record up to date after a late evaluation, or after `trainer train` has finished the run."""
    if row.record and row.result and row.record.result != row.result:
        replace(row.record, result=row.result).write(row.member.checkpoint_dir)


@dataclass
class _Runner:
    """A stop, on any node, ends its methods with a StoppedError."""

    grid: Grid
    platform: Platform
    stop: StopRequest
    launch: Launch
    rows: dict[str, Row]  # Only node 0 keeps them up to date,
    queue: list[str]  # and this too. It has the names of the runs that this job has yet to start.
    undo: Undo | None = None  # For what node 0 has written on beginning the present run.

    @property
    def is_first_node(self) -> bool:
        return not self.platform.node_rank

    def train_all(self) -> None:
        configs = self.grid.configs
        over = len(configs) - len(self.queue)
        console.say(f"The sweep is in {self.grid.sweep.folder}. Of its {len(configs)} runs, {over} have ended.")
        if not self.queue:
            return
        later_runs = [configs[name] for name in self.queue[1:]]
        with failing_together(configs[self.queue[0]], self.platform, self.stop):
            name = self._begin_next() if self.is_first_node else self.queue[0]
        while name:
            name = self._train(name, later_runs)
            later_runs = []

    def conclude(self) -> str | None:
        """Prints the comparison, and returns the name of the best run, if there is one."""
        config = self.grid.job_config
        return self._on_first_node(self._compare, config, config.run.compile_timeout_s)

    def show_comparison(self) -> None:
        if self.is_first_node:
            console.say(f"\n{self._report().as_text()}")

    def _train(self, name: str, later_runs: Sequence[Config]) -> str | None:
        """Makes one run's job, and returns the name of the next run."""
        config = self.grid.configs[name]
        console.say(f"\nRun {list(self.rows).index(name) + 1} of {len(self.rows)}: {name}")
        began_at = time.monotonic()
        try:
            outcome = Outcome(self.launch(config, later_runs))
        except (TrainerError, OSError) as error:
            outcome = Outcome.of_error(error)
        seconds = time.monotonic() - began_at

        def note_ending() -> None:
            self._note_ending(name, outcome, seconds)

        if outcome.cause:
            console.warn(f"The run {name} has ended as {outcome.cause}, and the sweep goes on. {outcome.message}")
        elif outcome.status != Status.DONE:
            if self.is_first_node:
                with contextlib.suppress(TrainerError, OSError):  # It must not hide why the job ends.
                    self.stop.run_unless_stopped(note_ending)
            outcome.raise_if_failed()
            raise StoppedError

        def go_on() -> str | None:
            note_ending()
            return None if self.stop else self._begin_next()

        return self._on_first_node(go_on, config, config.parallel.join_timeout_s)

    def _begin_next(self) -> str | None:
        """Takes the next run from the queue, records that it is under way, and returns its name."""
        if not self.queue:
            return None
        name = self.queue.pop(0)
        row = self.rows[name]
        config = self.grid.configs[name]
        record = RunRecord(
            given=deciding_settings(config.flat()),
            initial_checkpoint=initial_checkpoint(row, config, self.rows.values()),
            seconds=row.record.seconds if row.record else 0.0,
        )
        sweep_files = [f"{place}/{SWEEP}" for place in self.grid.sweep.places]
        self.undo = Undo.of([f"{row.member.checkpoint_dir}/{RECORD_FILE}", *sweep_files])
        record.write(row.member.checkpoint_dir)
        self.rows[name] = replace(row, record=record)
        self._report().save()
        return name

    def _note_ending(self, name: str, outcome: Outcome, seconds: float) -> None:
        member = self.rows[name].member
        row = read_row(member)
        was_refused = outcome.failed and not outcome.cause and row.starts == self.rows[name].starts
        if was_refused and self.undo:
            self.undo.apply()
            return
        if not row.record:
            raise TrainerError(f"{member.checkpoint_dir} was deleted during the run. Run the same command again.")
        if outcome.status == Status.DONE and not row.summary:  # Ray's driver may be on a host of its own.
            raise InputError(f"{member.checkpoint_dir} has no checkpoint here. This host must share it with the nodes.")

        if outcome.cause:
            ending = _STATES[outcome.cause]
        elif outcome.failed:
            ending = State.FAILED
        else:
            ending = State.FINISHED if row.is_over else State.STOPPED
        record = replace(
            row.record,
            seconds=row.record.seconds + seconds,
            ending=ending,
            message=console.redact(outcome.message),
            settled=deciding_settings(row.summary.settings) if row.summary else None,
            result=row.result,
        )
        record.write(member.checkpoint_dir)
        self.rows[name] = read_row(member)
        self._report().save()

    def _compare(self) -> str | None:
        for name, row in self.rows.items():
            if row.awaits(self.grid.sweep.metric) and not self.stop:
                evaluate_late(row, self.stop)
                self.rows[name] = read_row(row.member)
            _record_result(self.rows[name])
        report = self._report()
        report.save()
        if self.stop:  # The stop prints the comparison.
            return None
        self.show_comparison()
        if report.ranking.is_complete and not any(row.state == State.FINISHED for row in report.rows):
            raise TrainerError("No run of the sweep has finished. Try other values, such as a lower optim.lr.")
        return report.best.member.name if report.best else None

    def _report(self) -> Report:
        return Report.of(self.grid.sweep, list(self.rows.values()))

    def _on_first_node(self, work: Callable[[], str | None], config: Config, timeout_s: float) -> str | None:
        """Runs on node 0. Every node gets its result, or its error. The nodes meet with the token of `config`."""
        result = None
        outcome = Outcome(Status.DONE)
        if self.is_first_node:
            try:
                result = self.stop.run_unless_stopped(work)
            except (TrainerError, OSError) as error:
                outcome = Outcome.of_error(error)

        peers = Peers(config, self.platform, self.stop)
        notes = peers.share({"result": result, "outcome": asdict(outcome)}, timeout_s)
        peers.peer_monitor.close(Status.DONE)
        if notes is None:
            outcome.raise_if_failed()
            raise StoppedError
        Outcome(**notes[0]["outcome"]).raise_if_failed()
        return notes[0]["result"]
