"""torchrun mode: starts this node's ranks, and starts them again when one dies or hangs."""

import functools
import os
import sys
from collections.abc import Callable
from dataclasses import replace

from entrypoint.launch.attempt import run_attempt
from entrypoint.launch.environment import rank_environment
from entrypoint.launch.lease_keeper import LeaseKeeper, standing_by
from entrypoint.launch.peers import Peers
from entrypoint.launch.restarts import RestartPolicy, replacement_wait_s, resuming
from entrypoint.launch.stopping import StopRequest
from entrypoint.platforms.base import Platform
from entrypoint.stacks import precompile
from trainer.distributed import job_token
from trainer.distributed.control import Outcome
from trainer.errors import Status, TrainerError
from trainer.job import Attempts, Job
from trainer.job.deadline import DEADLINE_IS_NEAR, stopped_before_training
from trainer.util import console

# -P keeps the working directory off the import path: many projects have a trainer.py of their own.
PYTHON = [sys.executable, "-P", "-u", "-m"]


def command(job: Job, platform: Platform, folder: str) -> list[str]:
    """Returns the command line that starts this node's ranks, for a node's `folder`."""
    layout = job.layout
    # Static, because c10d rendezvous unpickles what it finds in a store that anyone can write to. It also trusts host
    # names, which containers often get wrong. trainer.torchrun turns port 0 into a free port.
    rendezvous = ["--node-rank=0", "--master-addr=127.0.0.1", "--master-port=0"]
    if layout.nodes > 1:
        rendezvous = [
            f"--node-rank={'NODE_RANK' if platform.node_rank is None else platform.node_rank}",
            f"--master-addr={platform.master_addr or 'MASTER_ADDR'}",
            f"--master-port={platform.master_port}",
        ]
    sizes = [f"--nnodes={layout.nodes}", f"--nproc-per-node={layout.procs_per_node}"]
    options = [*sizes, *rendezvous, "--max-restarts=0", f"--log-dir={folder}/torchrun", "--no-python"]
    return [*precompile.wrapper(job, folder), *PYTHON, "trainer.torchrun", *options, *PYTHON, "trainer.rank", folder]


def whole_environment(job: Job, platform: Platform, network: dict[str, str]) -> dict[str, str]:
    """Returns all variables of the launcher and its ranks. `network` has those that a meeting has found."""
    # torchrun would take any option that we do not pass from a PET_ variable.
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("PET_")}
    inherited.pop(job_token.VARIABLE, None)  # The ranks get a key of their own, in the node's folder.
    return network | inherited | rank_environment(job, platform, os.environ)


def supervise(
    job: Job,
    platform: Platform,
    stop: StopRequest,
    on_output: Callable[[bytes], None] | None = None,
    policy: RestartPolicy | None = None,
    cache_error: str | None = None,
) -> Status:
    """Returns DONE or STOPPED, or raises the cause of a failure. A `cache_error` ends only a job's first attempt."""
    peers = Peers(job.config, platform, stop, cache_error)
    run = job.config.run
    policy = policy or RestartPolicy(run.max_restarts)
    patience_s = job.config.parallel.join_timeout_s
    locks: set[str] = set()
    with (
        standing_by(job, platform, job_id=lambda: policy.attempts.job_id),
        LeaseKeeper(job.config, stop, active=not platform.node_rank) as keeper,
    ):
        while True:
            network = peers.meet(replace(job, attempts=policy.attempts), patience_s)
            if network is None:
                break
            policy.learn(peers.attempts)
            stop.sleep(policy.pause_s)  # After the meeting, because a node that gives up does not wait long to say so.

            job = _next_attempt(job, policy.attempts)
            result = run_attempt(
                job,
                functools.partial(command, job, platform),
                whole_environment(job, platform, network),
                stop,
                key=peers.ranks_key(),
                on_output=on_output,
                peer_monitor=peers.peer_monitor,
                on_attempts=policy.learn,
            )
            outcome = result.outcome
            if not outcome.failed:
                return Status(outcome.status)
            was_cut_short = stop.reason == DEADLINE_IS_NEAR and result.has_lost_no_step
            if stop and outcome.retry and (was_cut_short or not result.trained):
                # The signal reached a rank that had only just started, or another node has ended its ranks at the
                # deadline. Either way, nothing is lost.
                continue  # The next meeting sees the stop, tells the other nodes, and ends this loop.

            give_up_with = policy.after_failure(outcome, stopping=bool(stop))
            if not give_up_with:
                # A hang in slow work may have been a wait for the locks that were in the compile cache before.
                awaited = locks if result.hung and result.slow else set()
                try:
                    keeper.hold(policy.attempts)
                    locks = precompile.check_locks(job, awaited=awaited)
                except TrainerError as error:
                    give_up_with = Outcome.of_error(error)
            if give_up_with:
                peers.leave(give_up_with).raise_if_failed()
            # A node that is frozen is taken for lost only after its own timeout.
            own_timeout_s = run.compile_timeout_s if result.slow else run.hang_timeout_s
            patience_s = replacement_wait_s(job.config) + own_timeout_s
    console.say(stopped_before_training(job.config))
    return Status.STOPPED


def _next_attempt(job: Job, attempts: Attempts) -> Job:
    config = resuming(job.config) if attempts.has_trained else job.config
    return replace(job, attempts=attempts, config=config)
