"""torchrun mode: starts this node's ranks, and starts them again when one dies or hangs."""

import contextlib
import functools
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import NoReturn

from entrypoint.launch import precompile
from entrypoint.launch.attempt import run_attempt
from entrypoint.launch.environment import rank_environment
from entrypoint.launch.peers import Peers
from entrypoint.launch.stopping import StopRequest
from entrypoint.platforms.base import Platform
from trainer import console
from trainer.control import NodeFolder, Outcome
from trainer.errors import InputError, Status, TrainerError
from trainer.job import Job
from trainer.storage import LocalFolder

# -P keeps the working directory off the import path: many projects have a trainer.py of their own.
_PYTHON = [sys.executable, "-P", "-u", "-m"]


def command(job: Job, platform: Platform, folder: str) -> list[str]:
    layout = job.layout
    rendezvous = ["--standalone", "--local-addr=127.0.0.1"]
    if layout.nodes > 1:
        # Static, because c10d rendezvous trusts host names, which containers often get wrong.
        rendezvous = [
            f"--node-rank={'NODE_RANK' if platform.node_rank is None else platform.node_rank}",
            f"--master-addr={platform.master_addr or 'MASTER_ADDR'}",
            f"--master-port={platform.master_port}",
        ]
    sizes = [f"--nnodes={layout.nodes}", f"--nproc-per-node={layout.procs_per_node}"]
    options = [*sizes, *rendezvous, "--max-restarts=0", f"--log-dir={folder}/torchrun", "--no-python"]
    return [*precompile.wrapper(job, folder), *_PYTHON, "trainer.torchrun", *options, *_PYTHON, "trainer.rank", folder]


def supervise(
    job: Job, platform: Platform, stop: StopRequest, on_output: Callable[[bytes], None] | None = None
) -> Status:
    """Returns DONE or STOPPED, or raises the cause of a failure."""
    peers, run = Peers(job.layout.nodes, platform, stop), job.config.run
    restarts, last_cause, patience_s = 0, "", job.config.parallel.join_timeout_s
    while (network := peers.meet(job, patience_s)) is not None:
        if restarts:  # Only now has every node ended its ranks, so that a lock cannot be a live compiler's.
            try:
                precompile.refuse_leftover_locks(job)
            except TrainerError as error:
                peers.leave(Outcome(error.status, str(error)))
                raise
        # Again, to hear how that check went. Always, since a replaced node knows of no restart.
        if peers.meet(job, job.config.parallel.join_timeout_s) is None:
            break
        # torchrun would take any option that we do not pass from a PET_ variable.
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("PET_")}
        environment = network | inherited | rank_environment(job, platform, os.environ)
        result = run_attempt(job, functools.partial(command, job, platform), environment, stop, on_output)
        outcome = result.outcome
        if not outcome.failed:
            return Status(outcome.status)
        if stop and outcome.retry and not result.trained:
            continue  # The signal reached a rank that had only just started. Nothing is lost.
        cause = outcome.message.splitlines()[-1]
        if cause == last_cause:  # One copy of a traceback is enough.
            outcome = replace(outcome, message=f"The same failure again: {cause}")
        if stop or not outcome.retry or restarts == run.max_restarts:
            if outcome.retry and restarts:
                outcome = replace(outcome, message=f"Giving up after {restarts} restarts. {outcome.message}")
            peers.leave(outcome)
            outcome.raise_if_failed()
        restarts, last_cause = restarts + 1, cause
        # Ranks that wait in a device's collective learn of the failure only by their own timeout.
        patience_s = job.config.parallel.join_timeout_s + (run.compile_timeout_s if result.slow else run.hang_timeout_s)
        console.warn(outcome.message)
        console.warn(f"Restarting from the last checkpoint ({restarts} of {run.max_restarts}).")
        if result.trained and job.config.checkpoint.resume == "never":
            job = replace(job, config=job.config.updated({"checkpoint.resume": "auto"}))
    console.say("Stopped before the first step. Run the same command to continue.")
    return Status.STOPPED


@contextlib.contextmanager
def one_voice(platform: Platform) -> Iterator[None]:
    """Under the user's own torchrun every rank makes the same checks, and only the first speaks of them."""
    console.set_muted(bool(platform.local_rank))
    try:
        yield
    except TrainerError:
        if platform.local_rank:
            time.sleep(5)  # If this rank exits first, torchrun kills the one that is about to explain.
        raise


def become_rank(job: Job, platform: Platform, stop: StopRequest) -> NoReturn:
    """Under the user's own torchrun. A fresh process, because the allocator reads its settings at start."""
    if job.precompiling or job.config.precompile.before_training:
        raise InputError("Precompiling wraps the launch, so it cannot run under your own torchrun. Run trainer itself.")
    precompile.report_fit(job)
    error_file = Path(os.environ.get("TORCHELASTIC_ERROR_FILE") or os.devnull)
    # torchrun's folder for this attempt is one that the node's ranks share.
    path = error_file.parents[1] / "trainer" if error_file.name == "error.json" else Path(tempfile.mkdtemp())
    folder = NodeFolder(path)
    LocalFolder(str(path)).write(folder.job.name, job.to_json().encode(), durable=False)
    if stop:
        folder.request_stop()
    stop.close()
    os.execve(
        sys.executable, [*_PYTHON, "trainer.rank", str(path)], os.environ | rank_environment(job, platform, os.environ)
    )
