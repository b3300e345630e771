"""Takes the lease on a run for all ranks of a job."""

import contextlib
import functools
from collections.abc import Iterator

from trainer.backends.groups import local_rank
from trainer.checkpoint.store import CheckpointStore
from trainer.distributed.control import RankLink
from trainer.distributed.cpu_group import CpuGroup
from trainer.errors import InputError, TrainerError
from trainer.job import Job
from trainer.runs.lease import Lease, sees_token
from trainer.storage.folder import Folder, open_folder


@contextlib.contextmanager
def owning_the_run(job: Job, cpu_group: CpuGroup, link: RankLink) -> Iterator[Lease]:
    """Holds the lease on the run's folders, and checks that all nodes see the same checkpoint folder."""
    checkpoints = open_folder(job.config.checkpoint.dir)
    node = cpu_group.rank // job.layout.procs_per_node
    lease = Lease([open_folder(job.config.run.dir), checkpoints], job.attempts.job_id, cpu_group.size)
    make_room = functools.partial(CheckpointStore(checkpoints).remove_cut_off, after=-1)
    may_restart = False
    refused = False
    try:
        lease.token = cpu_group.on_first(lambda: lease.acquire(job.attempts.owns_run, make_room))
        cpu_group.on_each(lambda: _require_shared(checkpoints, lease.token, node))
        yield lease
        link.report(owns_run=False)
        cpu_group.barrier()  # So every node knows, before rank 0 gives the lease back.
    except Exception as error:
        refused = isinstance(error, TrainerError) and not error.retry
        may_restart = not refused
        if may_restart:
            lease.confirm()  # Where the fence has refused a change, this names the cause.
        raise
    finally:
        lease.release(for_restart=may_restart, puts_back=refused)


def _require_shared(checkpoints: Folder, token: str, node: int) -> None:
    if node and local_rank() == 0 and not sees_token(checkpoints, token):
        raise InputError(
            f"checkpoint.dir is {checkpoints}, but nodes 0 and {node} do not share that folder. "
            "Use a file system that all nodes mount, or an s3:// address."
        )
