"""What Ray Train runs on each node: that node's whole torchrun launch.

Ranks are processes of their own, not Ray workers. So they get torchrun's variables and the node's whole core list
before torch-xla is imported, and precompiling, signals and restarts work as they do without Ray.
"""

import contextlib
import os
import secrets
import socket
import threading
import time
from dataclasses import dataclass
from typing import Any

import ray
import ray.train
from ray.train.backend import Backend
from ray.train.collective import broadcast_from_rank_zero
from ray.train.torch import TorchConfig

from entrypoint.launch import node
from entrypoint.launch.ray.inheritance import undo_rays_changes
from entrypoint.launch.restarts import RestartPolicy, fullest
from entrypoint.launch.stopping import StopRequest
from entrypoint.platforms.base import DEFAULT_PORT, Platform
from trainer.config.schema import Config
from trainer.distributed import job_token
from trainer.distributed.control import Outcome
from trainer.errors import TrainerError
from trainer.job import Attempts


@dataclass
class NodeConfig(TorchConfig):
    """Starts no process group. Ray's own XLA set-up targets a runtime that is gone, and gives a worker one core."""

    @property
    def backend_cls(self) -> type[Backend]:
        return Backend

    @property
    def train_func_context(self) -> Any:
        return contextlib.nullcontext


@ray.remote(num_cpus=0)
class Switchboard:
    """Carries the job's token and a stop request to the workers, and their outcomes back to the driver.

    Ray Train has no way to ask workers to stop, and it would retry every exception.
    """

    def __init__(self) -> None:
        self._stop_reason: str | None = None
        self._endings: list[tuple[Outcome, bool]] = []
        self._attempts_by_node: dict[int, Attempts] = {}
        self._token = secrets.token_hex(32)  # Not in the workers' config, which Ray Train records.

    def token(self) -> str:
        return self._token

    def note_attempts(self, node: int, attempts: Attempts) -> None:
        self._attempts_by_node[node] = attempts

    def attempts(self) -> Attempts | None:
        return fullest(self._attempts_by_node.values()) if self._attempts_by_node else None

    def stop(self, reason: str) -> None:
        self._stop_reason = reason

    def stop_reason(self) -> str | None:
        return self._stop_reason

    def report(self, outcome: Outcome, draining: bool) -> None:
        self._endings.append((outcome, draining))

    def endings(self) -> list[tuple[Outcome, bool]]:
        return self._endings


def run_node(arguments: dict[str, Any]) -> None:
    undo_rays_changes()
    config: Config = arguments["config"]
    switchboard, context = arguments["switchboard"], ray.train.get_context()
    os.environ[job_token.VARIABLE] = ray.get(switchboard.token.remote())
    here = (ray.util.get_node_ip_address(), _free_ports()) if context.get_world_rank() == 0 else None
    address, port = broadcast_from_rank_zero(here)
    platform = Platform("Ray", context.get_world_size(), context.get_world_rank(), address, port)
    if socket.gethostname() == arguments["driver_host"]:  # As on SageMaker. Another host has other disks.
        platform = platform.with_storage_of(arguments["driver_platform"])
    with StopRequest() as stop:
        threading.Thread(target=_relay_stop, args=[switchboard, stop], daemon=True).start()
        policy = RestartPolicy(config.run.max_restarts)
        policy.attempts = arguments["attempts"]
        policy.on_attempts = lambda attempts: switchboard.note_attempts.remote(platform.node_rank, attempts)
        try:
            outcome = Outcome(node.run(config, platform, stop, policy, arguments["tuning"]))
        except (TrainerError, OSError) as error:
            outcome = Outcome(getattr(error, "status", TrainerError.status), str(error))
        ray.get(switchboard.report.remote(outcome, stop.draining))


def _relay_stop(switchboard: Any, stop: StopRequest) -> None:
    with contextlib.suppress(ray.exceptions.RayError):
        while not (reason := ray.get(switchboard.stop_reason.remote())):
            time.sleep(0.5)
        stop.request(reason)


def _free_ports() -> int:
    """Returns the first of three free ports in a row. Other jobs may share this node's network."""
    for port in range(DEFAULT_PORT, DEFAULT_PORT + 3000, 3):
        with contextlib.suppress(OSError), contextlib.ExitStack() as probes:
            for offset in range(3):
                probes.enter_context(socket.socket()).bind(("", port + offset))
            return port
    raise OSError("No three consecutive ports are free.")
