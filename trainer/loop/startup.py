"""What a start needs before its first step: the run's lease, its data and its first state."""

import contextlib
import functools
from collections.abc import Callable, Iterator

from trainer.backends.base import FROZEN, TileSource, collective_timeout, local_rank
from trainer.checkpoint.resume import Start
from trainer.checkpoint.start_point import StartPoint
from trainer.checkpoint.store import CheckpointStore
from trainer.checkpoint.tensors import WEIGHT, StoredTensors, read_index
from trainer.config.phases import sources_of
from trainer.data.local_copies import PYDOC, make_local_copies, make_local_copy, needs_local_copy
from trainer.data.opened import OpenSources
from trainer.distributed.control import RankLink
from trainer.distributed.cpu_group import CpuGroup
from trainer.distributed.slow_work import wait_for_all
from trainer.errors import InputError, OutageError, TrainerError
from trainer.job import Job
from trainer.loop.first_weights import FirstWeights
from trainer.loop.shared_data import open_shared
from trainer.model.weights import SeededWeights
from trainer.optim.adamw import MOMENTS
from trainer.plan.settle import Settled, settle_job
from trainer.runs.lease import Lease, sees_token
from trainer.storage.folder import Folder, open_folder
from trainer.storage.ranges import reading_among


@contextlib.contextmanager
def owning_the_run(job: Job, cpu_group: CpuGroup, link: RankLink) -> Iterator[Lease]:
    """Holds the lease on the run's folders, and checks that all nodes see the same checkpoint folder."""
    checkpoints, node = open_folder(job.config.checkpoint.dir), cpu_group.rank // job.layout.procs_per_node
    lease = Lease([open_folder(job.config.run.dir), checkpoints], job.history.job_id, cpu_group.size)
    make_room = functools.partial(CheckpointStore(checkpoints).remove_cut_off, after=-1)
    may_restart = refused = False
    try:
        lease.token = cpu_group.on_first(lambda: lease.acquire(job.history.owns_run, make_room))
        cpu_group.on_each(lambda: _require_shared(checkpoints, lease.token, node))
        yield lease
        link.report(owns_run=False)
        cpu_group.barrier()  # So every node knows, before rank 0 gives the lease back.
    except Exception as error:
        refused = isinstance(error, TrainerError) and not error.retry
        if may_restart := not refused:
            lease.confirm()  # Where the fence has refused a change, this names the cause.
        raise
    finally:
        lease.release(may_restart, refused)


def _require_shared(checkpoints: Folder, token: str, node: int) -> None:
    if node and local_rank() == 0 and not sees_token(checkpoints, token):
        raise InputError(
            f"checkpoint.dir is {checkpoints}, but nodes 0 and {node} do not share that folder. "
            "Use a file system that all nodes mount, or an s3:// address."
        )


def open_data(job: Job, point: StartPoint, cpu_group: CpuGroup, link: RankLink, from_step: int) -> Settled:
    """Fetches the sources that are not on a disk yet, settles the config by them, and compares all nodes' tokens."""
    paths, staged = sources_of(job.config, from_step), dict[str, str]()

    def stage(on_progress: Callable[[], None]) -> dict[str, str]:
        return make_local_copies(job.config, on_progress, from_step) if local_rank() == 0 else {}

    if PYDOC in cpu_group.broadcast(paths):  # It is made in run.dir, which the nodes may share.
        cpu_group.on_first(lambda: make_local_copy(job.config, PYDOC))
    if cpu_group.sum([any(map(needs_local_copy, paths))])[0]:
        staged = wait_for_all(cpu_group, stage, link.beat, collective_timeout(job))

    open_and_settle = functools.partial(settle_job, job, point, OpenSources(staged), from_step)
    try:
        return open_shared(job, staged, cpu_group, from_step, open_and_settle)
    except InputError as error:
        if job.history.first_step is None:
            raise
        raise OutageError(str(error)) from error  # An earlier attempt has read this data, so its mount may be out.


def state_sources(job: Job, start: Start, first: FirstWeights | None, cpu_group: CpuGroup) -> dict[str, TileSource]:
    """Returns where each kind of tensor comes from: a checkpoint, pretrained weights, or the seed."""
    sources: dict[str, TileSource] = {
        WEIGHT: SeededWeights(job.shape, job.config.run.seed, scaled=job.config.model.scaled_init)
    }
    if first:
        sources[FROZEN if job.shape.lora else WEIGHT] = first.weights
    if first and first.factors:
        sources[WEIGHT] = first.factors
    if folder := start.folder:
        weights = StoredTensors(folder, cpu_group.on_first(lambda: read_index(folder)), reading_among(cpu_group.size))
        sources |= {WEIGHT: weights} | {kind: weights.of_kind(kind) for kind in MOMENTS}
    return sources
