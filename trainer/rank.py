"""One rank's main: `python -m trainer.rank NODE_FOLDER`, with torchrun's variables set."""

import gc
import logging
import os
import secrets
import sys
import traceback
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

from trainer.distributed.control import NodeFolder, Outcome, RankLink
from trainer.distributed.job_token import StoredToken
from trainer.errors import Cause, InputError, Status, TrainerError, is_lost_connection
from trainer.job import Job
from trainer.storage.folder import open_folder
from trainer.util import console

if TYPE_CHECKING:
    from trainer.backends.groups import RankGroups


def main() -> NoReturn:
    folder = NodeFolder(Path(sys.argv[1]))
    rank = int(os.environ["RANK"])
    link = RankLink(folder, rank)  # Before the slow imports, so that a signal during them is kept.
    console.set_muted(rank != 0)
    console.guard_streams()
    # Otherwise each gloo group connects every rank to every other: 4 million connections on 2,048 ranks.
    os.environ.setdefault("TORCH_GLOO_LAZY_INIT", "1")
    try:
        status = _run(Job.from_json(folder.job.read_text()), link)
    except Exception as error:
        _fail(folder, rank, _outcome_of(error, rank))
    folder.report(rank, Outcome(status))
    link.end(status)
    # torchrun kills the other ranks once one exits with an error, so 75 goes to the entrypoint by the report.
    sys.exit(0 if folder.supervised else status)


def _run(job: Job, link: RankLink) -> Status:
    """Imports torch, joins the other ranks, and then trains, precompiles or times a trial."""
    if not sys.warnoptions:  # PYTHONWARNINGS=default brings the libraries' warnings back.
        warnings.simplefilter("ignore")
    for name in job.layout.kind.not_inherited:
        os.environ.pop(name, None)
    is_supervised = link.folder.supervised
    # The user's own torchrun gives the ranks no key. Until they agree on one, random keys make them refuse all objects.
    key = link.folder.key.read_bytes() if is_supervised else secrets.token_bytes(32)
    # The imports make millions of objects that live for good. Each pass of the collector over them stalls a step.
    gc.disable()
    import torch.distributed as dist

    from trainer.distributed.signed_objects import sign_objects_with

    sign_objects_with(key)
    groups = _join(job)
    if not is_supervised and job.layout.world_size > 1:
        sign_objects_with(_agreed_key(job, groups))
    from trainer.loop.precompile import precompile_steps
    from trainer.loop.timed import time_steps
    from trainer.loop.train import train

    gc.freeze()
    gc.enable()
    for name in ("pytorch_lightning", "lightning_fabric"):
        logging.getLogger(name).setLevel(logging.ERROR)

    if job.is_timed:
        status = time_steps(job, groups, link)
    elif job.precompiling:
        status = precompile_steps(job, groups, link)
    else:
        status = train(job, groups, link)
    groups.cpu_group.final_barrier()
    dist.destroy_process_group()
    return status


def _join(job: Job) -> "RankGroups":
    if job.layout.backend == "neuron":
        try:
            from trainer.backends.neuron.groups import NeuronGroups
        except ModuleNotFoundError as error:
            raise InputError(
                f"The neuron backend needs {error.name}, which is not installed. Use the image on its default base, "
                "or parallel.backend=native."
            ) from error
        return NeuronGroups(job)
    from trainer.backends.native.groups import NativeGroups

    return NativeGroups(job)


def _agreed_key(job: Job, groups: "RankGroups") -> bytes:
    """Returns a key for the ranks' signatures, which they agree on by way of checkpoint.dir."""
    from trainer.checkpoint.full_disk import make_room
    from trainer.distributed.signed_objects import agree_on_key

    checkpoints = open_folder(job.config.checkpoint.dir)
    return agree_on_key(groups.cpu_group, StoredToken([checkpoints], make_room=lambda: make_room(checkpoints)))


def _outcome_of(error: Exception, rank: int) -> Outcome:
    """Describes the error that is being handled. Only one that nothing explains keeps its traceback."""
    if isinstance(error, TrainerError):
        return Outcome(error.status, str(error), error.retry, cause=error.cause)
    if isinstance(error, OSError):
        return Outcome(Status.FAILED, f"Rank {rank} failed: {error}", retry=True)
    if is_lost_connection(error):  # The cause is another rank's, and this traceback would only bury that.
        message = f"Rank {rank} has lost its connection to another rank."
        return Outcome(Status.FAILED, message, retry=True, lost_peer=True)
    if _is_out_of_memory(error):
        advice = "trainer plan shows what takes the memory, and what to change."
        message = f"Rank {rank} ran out of memory. {advice} {error}".strip()
        return Outcome(Status.FAILED, message, retry=True, cause=Cause.OUT_OF_MEMORY)
    return Outcome(Status.FAILED, f"Rank {rank} failed.\n{traceback.format_exc().strip()}", retry=True)


def _is_out_of_memory(error: Exception) -> bool:
    """torch has a class for this on GPUs, and only a message on the CPU and under torch-xla."""
    return (
        isinstance(error, MemoryError)
        or type(error).__name__ == "OutOfMemoryError"
        or "can't allocate memory" in str(error)
        or "RESOURCE_EXHAUSTED" in str(error)
    )


def _fail(folder: NodeFolder, rank: int, outcome: Outcome) -> NoReturn:
    folder.report(rank, outcome)
    if not folder.supervised and folder.first_to_fail():
        console.set_muted(False)
        console.error(outcome.message)
    os._exit(outcome.status)  # An orderly exit would wait for collectives that the other ranks will never join.


if __name__ == "__main__":
    main()
