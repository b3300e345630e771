"""Opens a run: settles its config by the checkpoint and the data, checks that those fit, and plans the steps."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple, cast

from trainer.backends.groups import collective_timeout, local_rank
from trainer.checkpoint.resume import FoundStart, check_start
from trainer.checkpoint.start_point import StartPoint
from trainer.checkpoint.store import CheckpointStore
from trainer.config.phases import sources_of
from trainer.config.schema import Config
from trainer.data.local_copies import PYDOC, is_gone, is_on_a_disk, make_local_copies, make_local_copy
from trainer.data.opened import OpenSources
from trainer.distributed.slow_work import wait_for_all
from trainer.errors import InputError, OutageError
from trainer.job import Job
from trainer.loop.evaluation_inputs import check_ids
from trainer.loop.outages import waiting_out_an_outage
from trainer.loop.rank_state import Rank
from trainer.loop.shared_data import open_shared
from trainer.model_tokenizer.vocabulary import grows_by_itself, with_datas_vocabulary
from trainer.plan.announcement import announce
from trainer.plan.run_plan import RunPlan
from trainer.plan.settle import Settled, settle_job
from trainer.runs.folder import RunFolder
from trainer.storage.folder import LocalFolder
from trainer.util import console

_SAME_IN_ALL_PHASES = Config().select("data_identity").keys() - Config().select("in_stages").keys()


@dataclass(frozen=True, kw_only=True)
class OpenRun:
    job: Job  # With its `auto` keys decided.
    plan: RunPlan
    start: FoundStart
    folder: RunFolder
    store: CheckpointStore

    def take_over(self, rank: Rank) -> None:
        """Makes the run's files agree with the checkpoint that this start goes on from. Only rank 0 calls it."""
        start = self.start
        step = start.progress.step
        for rollback in start.pending_rollbacks:
            rollback.mark_begun(self.store.root)
        self.store.remove_retired()
        self.store.remove_cut_off(after=step if start.is_resume else -1)
        if start.is_branch and start.folder:
            rank.parent.hold(start.folder)

        self.folder.begin(self.job.config, start.folder)
        segments = [segment.to_json() for segment in self.plan.samples.segments]
        self.folder.write_data_order(start.rollback_count, segments)
        noted = [event["number"] for event in self.folder.events() if event["event"] == "rollback"]
        for rollback in start.rollbacks:
            if rollback.number not in noted:
                self.folder.note("rollback", step=step, **rollback.summary())
        self.folder.note("started", step=step, layout=self.job.describe(), run_id=self.folder.run_id())


class SettledStart(NamedTuple):
    job: Job  # With its `auto` keys and its vocabulary decided.
    settled: Settled


def settle_start(job: Job, start: FoundStart, rank: Rank) -> SettledStart:
    """Opens the data, decides the `auto` keys, and refuses a checkpoint that the job cannot go on from."""
    return waiting_out_an_outage(lambda: _settle_start(job, start, rank), job, rank)


def _settle_start(job: Job, start: FoundStart, rank: Rank) -> SettledStart:
    step = start.progress.step
    # A checkpoint is compared with its own phase's data, unless it ends that phase and the data has been removed.
    left_behind = set(sources_of(job.config, step)) - set(sources_of(job.config, step + 1))
    own_data_is_gone = not start.is_branch and rank.cpu_group.on_first(lambda: any(map(is_gone, left_behind)))
    first_step_with_data = step + 1 if start.is_branch or own_data_is_gone else step
    local_copies = _copy_to_each_node(job, rank, first_step_with_data)
    job = _grown_for_the_data(job, start.point, local_copies, rank)
    settled = _open_data(job, start.point, local_copies, rank, first_step_with_data)

    job = replace(job, config=settled.applied_to(job.config))
    if own_data_is_gone:
        values = job.config.flat()
        check_start(job, start, {key: values[key] for key in _SAME_IN_ALL_PHASES}, rank.cpu_group)
    else:
        corpus = settled.data.at(step)
        check_start(job, start, corpus.identity(), rank.cpu_group, corpus.changed_file)
    return SettledStart(job, settled)


def open_run(job: Job, given: Config, settled: Settled, start: FoundStart, rank: Rank) -> OpenRun:
    """Plans the steps, and tells the user of them. `given` is the config before its `auto` keys were decided."""
    cpu_group = rank.cpu_group
    job = replace(job, steps_done=start.progress.step)
    plan = RunPlan.of(job.config, settled.point, settled.data)
    job.check_workloads()  # The entrypoint has done so, unless this checkpoint is older than it took it to be.
    console.say(job.describe())
    announce(plan, replace(settled, config=job.config), given)
    _warn_of_a_longer_rollback(start)
    check_own_share = functools.partial(check_ids, settled.data.held_out, cpu_group.rank, cpu_group.size)
    waiting_out_an_outage(lambda: cpu_group.on_each(check_own_share), job, rank)

    store = CheckpointStore(rank.lease.guard(job.config.checkpoint.dir))
    return OpenRun(job=job, plan=plan, start=start, folder=guarded_run_folder(job.config, rank), store=store)


def _warn_of_a_longer_rollback(start: FoundStart) -> None:
    """A rollback whose checkpoint turns out to be damaged goes on from an older one."""
    step = start.progress.step
    if start.pending_rollbacks and step < start.pending_rollbacks[-1].to_step:
        meant = start.pending_rollbacks[-1].to_step
        console.warn(
            f"The rollback was to step {meant}, but the run goes on from step {step}. "
            f"So it also passes over the data of steps {step + 1} to {meant}."
        )


def guarded_run_folder(config: Config, rank: Rank) -> RunFolder:
    """Returns `run.dir`, which refuses changes once another job has taken the run."""
    return RunFolder(config.run.dir, cast(LocalFolder, rank.lease.guard(config.run.dir)))


def _grown_for_the_data(job: Job, point: StartPoint, local_copies: dict[str, str], rank: Rank) -> Job:
    """The entrypoint has foreseen the vocabulary, unless the checkpoint or the data was out of its reach."""
    config = job.config
    if not grows_by_itself(config):
        return job
    paths = [local_copies.get(path, path) for path in sources_of(config)]
    shape = rank.cpu_group.on_first(lambda: with_datas_vocabulary(job.shape, point.saved, paths, config.data.tokenizer))
    return replace(job, shape=shape)


def _open_data(job: Job, point: StartPoint, local_copies: dict[str, str], rank: Rank, from_step: int) -> Settled:
    """Opens the sources on rank 0, settles the config by them, and compares all nodes' tokens."""

    def open_and_settle() -> Settled:
        opened = OpenSources(local_copies)
        for path in sources_of(job.config, from_step):
            _ = opened.open(path).file_digests  # If they come first, the files' fingerprints need no reads.
        return settle_job(job, point, opened, from_step)

    try:
        return open_shared(job, local_copies, rank.cpu_group, from_step, open_and_settle)
    except InputError as error:
        if not job.attempts.has_trained:
            raise
        raise OutageError(str(error)) from error  # An earlier attempt has read this data, so its mount may be out.


def _copy_to_each_node(job: Job, rank: Rank, from_step: int) -> dict[str, str]:
    """Fetches the sources that are not read in place. A node's first rank gets their local paths."""
    cpu_group = rank.cpu_group
    paths = sources_of(job.config, from_step)
    if PYDOC in cpu_group.broadcast(paths):  # It is made in run.dir, which the nodes may share.
        cpu_group.on_first(lambda: make_local_copy(job.config, PYDOC))
    [ranks_that_lack_data] = cpu_group.sum([not all(map(is_on_a_disk, paths))])
    if not ranks_that_lack_data:
        return {}

    def copy(on_progress: Callable[[], None]) -> dict[str, str]:
        return make_local_copies(job.config, on_progress, from_step) if local_rank() == 0 else {}

    return wait_for_all(cpu_group, copy, rank.link.beat, collective_timeout(job))
