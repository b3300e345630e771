"""What Ray Train runs on each node: that node's whole torchrun launch.

Ranks are processes of their own, not Ray workers. So they get torchrun's variables and the node's whole core list
before torch-xla is imported, and precompiling, signals and restarts work as they do without Ray.
"""

import contextlib
import os
import socket
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import ray
import ray.train
from ray.train.backend import Backend
from ray.train.collective import broadcast_from_rank_zero
from ray.train.torch import TorchConfig

from entrypoint.launch import node
from entrypoint.launch.ray.inheritance import undo_rays_changes
from entrypoint.launch.ray.metrics import MetricsReporter
from entrypoint.launch.ray.switchboard import NodeEnding
from entrypoint.launch.restarts import RestartPolicy
from entrypoint.launch.stopping import StopRequest
from entrypoint.launch.tuning import TuneOptions
from entrypoint.platforms.base import DEFAULT_PORT, Platform
from trainer.config.schema import Config
from trainer.distributed import job_token
from trainer.distributed.control import Outcome
from trainer.errors import Status, TrainerError
from trainer.job import Attempts

_STOP_POLL_S = 0.5


@dataclass
class NodeConfig(TorchConfig):
    """Starts no process group. Ray's own XLA set-up targets a runtime that is gone, and gives a worker one core."""

    @property
    def backend_cls(self) -> type[Backend]:
        return Backend

    @property
    def train_func_context(self) -> Any:
        return contextlib.nullcontext


@dataclass(frozen=True, kw_only=True)
class Assignment:
    """What the driver gives each worker."""

    config: Config
    driver_host: str
    driver_platform: Platform
    switchboard: Any
    attempts: Attempts
    tuning: TuneOptions | None
    later_runs: Sequence[Config]


def run_node(arguments: dict[str, Any]) -> None:
    """Runs this node's part of the job, and tells the switchboard how it has ended."""
    undo_rays_changes()
    assignment = Assignment(**arguments)
    config = assignment.config
    switchboard = assignment.switchboard
    node_rank = ray.train.get_context().get_world_rank()
    os.environ[job_token.VARIABLE] = ray.get(switchboard.token.remote())
    switchboard.note_attempts.remote(node_rank, assignment.attempts)  # That tells the driver that a worker has started.
    platform = _agree_on_platform(assignment)

    with StopRequest() as stop, MetricsReporter(switchboard, node_rank, stop) as reporter:
        threading.Thread(target=_relay_stop, args=[switchboard, stop], daemon=True).start()
        policy = RestartPolicy(
            config.run.max_restarts,
            attempts=assignment.attempts,
            on_attempts=lambda attempts: switchboard.note_attempts.remote(node_rank, attempts),
        )
        try:
            status = node.run(
                config,
                platform,
                stop,
                policy,
                assignment.tuning,
                records_dir=reporter.records_dir,
                later_runs=assignment.later_runs,
            )
            outcome = Outcome(status)
        except (TrainerError, OSError) as error:
            outcome = Outcome.of_error(error)
        ray.get(switchboard.note_ending.remote(NodeEnding(outcome, stop.draining)))
        if outcome.status == Status.DONE:
            reporter.finish()


def _agree_on_platform(assignment: Assignment) -> Platform:
    """Returns this node's place in the job. Node 0 chooses the ports, and tells the others."""
    context = ray.train.get_context()
    here = None
    if context.get_world_rank() == 0:
        here = (ray.util.get_node_ip_address(), _free_ports())
    address, port = broadcast_from_rank_zero(here)
    platform = Platform("Ray", context.get_world_size(), context.get_world_rank(), address, port)
    if socket.gethostname() == assignment.driver_host:  # As on SageMaker. Another host has other disks.
        return platform.with_storage_of(assignment.driver_platform)
    return platform


def _relay_stop(switchboard: Any, stop: StopRequest) -> None:
    """Waits until the driver wants a stop, and then requests it on this node."""
    with contextlib.suppress(ray.exceptions.RayError):
        while True:
            reason = ray.get(switchboard.stop_reason.remote())
            if reason:
                stop.request(reason)
                return
            time.sleep(_STOP_POLL_S)


def _free_ports() -> int:
    """Returns the first of three free ports in a row. Other jobs may share this node's network."""
    for port in range(DEFAULT_PORT, DEFAULT_PORT + 3000, 3):
        with contextlib.suppress(OSError), contextlib.ExitStack() as probes:
            for offset in range(3):
                probes.enter_context(socket.socket()).bind(("", port + offset))
            return port
    raise OSError("No three consecutive ports are free.")
