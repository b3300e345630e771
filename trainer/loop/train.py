"""One rank's way through a run: take the run, open it, load the model, run the steps, and say how it has ended."""

from contextlib import ExitStack
from dataclasses import dataclass, replace

from trainer.backends.base import Backend
from trainer.backends.groups import RankGroups, collective_timeout
from trainer.checkpoint.parent import ParentCheckpoint
from trainer.checkpoint.resume import FoundStart, locate_start
from trainer.config.schema import Config
from trainer.distributed.control import ROLLING_BACK, RankLink
from trainer.distributed.cpu_group import CpuGroup
from trainer.errors import Status, StoppedError
from trainer.job import Job
from trainer.job.deadline import how_to_continue, stopped_before_training
from trainer.lightning import Verdict
from trainer.loop.assembly import StepsEnded, job_began_after, run_steps
from trainer.loop.callbacks import load_callbacks
from trainer.loop.load_model import load_model
from trainer.loop.open_model import open_model
from trainer.loop.open_run import OpenRun, guarded_run_folder, open_run, settle_start
from trainer.loop.ownership import owning_the_run
from trainer.loop.rank_state import Rank
from trainer.plan.finished import Finished
from trainer.runs.folder import RunFolder
from trainer.util import console
from trainer.util.stopwatch import Stopwatch


@dataclass(frozen=True)
class RolledBack:
    """The loss has spiked, and the decision to go back is stored."""

    job: Job  # For the start that goes back.
    backend: Backend


def train(job: Job, groups: RankGroups, link: RankLink) -> Status:
    """Takes the run's lease, and trains from its newest checkpoint.

    After a rollback it starts again, but keeps the processes, their groups and their compiled graphs.
    """
    groups.cpu_group.on_first(RunFolder(job.config.run.dir).refuse_foreign_files)
    with owning_the_run(job, groups.cpu_group, link) as lease:
        rank = Rank(
            groups=groups,
            saver_group=CpuGroup(collective_timeout(job)),
            link=link,
            lease=lease,
            parent=ParentCheckpoint(job.config.checkpoint.dir),
            clock=Stopwatch(),
        )
        try:
            return _train_through_rollbacks(job, rank)
        except StoppedError:
            console.say(stopped_before_training(job.config))
            return Status.STOPPED


def _train_through_rollbacks(job: Job, rank: Rank) -> Status:
    outcome = _train_from_checkpoint(job, rank, reused_backend=None)
    while isinstance(outcome, RolledBack):
        rank.link.begin(ROLLING_BACK, slow=True, after_step=0)  # The decision is stored, and nothing else is to keep.
        outcome = _train_from_checkpoint(outcome.job, rank, reused_backend=outcome.backend)
    return outcome


def _train_from_checkpoint(job: Job, rank: Rank, reused_backend: Backend | None) -> Status | RolledBack:
    # Other runs may be pruning the checkpoints that this start reads, so it holds those until it has loaded them.
    with ExitStack() as holds:
        start = locate_start(job, rank.cpu_group, holds)
        callbacks = load_callbacks(job.config, start, rank.cpu_group)
        settled_job, settled = settle_start(job, start, rank)
        if start.checkpoint and start.progress.step >= settled_job.config.train.max_steps:
            return _already_finished(settled_job.config, start, rank)

        opened = open_model(settled_job, settled.data, start, rank, holds)
        run = open_run(opened.job, job.config, settled, start, rank)
        model = load_model(run, opened, rank, reused_backend)
        if rank.any_has_a_stop_signal():
            raise StoppedError
        rank.lease.has_changed_the_run = True
        rank.cpu_group.on_first(lambda: run.take_over(rank))

    ended = run_steps(run, model, callbacks, rank)
    if ended.verdict is Verdict.ROLL_BACK:
        return RolledBack(_after_a_rollback(job, job_began_after(run)), model.backend)
    return _conclude(run, ended, rank)


def _after_a_rollback(job: Job, began_after: int) -> Job:
    """The run exists by now, and `train.stop_after_steps` goes on counting from where the job began."""
    config = job.config
    if config.checkpoint.resume == "never":
        config = config.updated({"checkpoint.resume": "auto"})
    return replace(job, config=config, attempts=replace(job.attempts, began_after=began_after))


def _already_finished(config: Config, start: FoundStart, rank: Rank) -> Status:
    finished = Finished.of(config.train, start.progress.step, start.progress.tokens)
    if start.is_branch:
        raise finished.error_for_a_branch()

    def restore_a_lost_run_folder() -> None:
        folder = guarded_run_folder(config, rank)
        if not folder.has_metrics():
            folder.begin(config, start.folder)

    rank.cpu_group.on_first(restore_a_lost_run_folder)
    console.say(finished.describe())
    return Status.DONE


def _conclude(run: OpenRun, ended: StepsEnded, rank: Rank) -> Status:
    config = run.job.config
    step = ended.last_step
    if step >= config.train.max_steps:
        rank.cpu_group.on_first(lambda: run.folder.note("finished", step=step))
        console.say(f"Finished at step {step}. The run is in {config.run.dir}.")
        return Status.DONE

    was_signalled = rank.any_has_a_stop_signal()
    [ranks_out_of_time] = rank.cpu_group.sum([ended.is_out_of_time])
    rank.cpu_group.on_first(lambda: run.folder.note("stopped", step=step))
    if run.job.checkpoints_are_durable:
        advice = how_to_continue(config, has_stopped_for_deadline=ranks_out_of_time > 0)
        console.say(f"Stopped after step {step}. {advice}")
    else:
        console.say(f"Stopped after step {step}. {config.checkpoint.dir} will be lost with this container.")
    # A stop that the user has planned, as by train.stop_after_steps, must not make the platform start the job again.
    return Status.STOPPED if was_signalled else Status.DONE
