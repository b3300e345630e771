"""Joins or starts a Ray cluster, and finds the nodes that a job can run on."""

import contextlib
import logging
import os
import tempfile
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ray

from entrypoint.host.devices import Devices
from entrypoint.launch.stopping import StopRequest
from trainer.config.schema import ParallelConfig
from trainer.errors import InputError, TrainerError
from trainer.job import hardware
from trainer.job.device_kinds import DEVICE_KINDS
from trainer.util import console

RESOURCES = {name: DEVICE_KINDS[name].ray_resource for name in ("neuron", "cuda", "hpu", "cpu")}  # In auto's order.
_HEAD = "node:__internal_head__"
_LOCAL_STARTS = 3


@dataclass(frozen=True)
class Allotment:
    """The part of the cluster that a job runs on."""

    device: str
    nodes: int
    procs_per_node: int
    excluded_head: str | None  # The id of the head node, if no worker may run there.

    @property
    def resources_per_node(self) -> dict[str, int]:
        # CPU ranks share whatever cores their node has, so one reserved core is enough to place them.
        return {RESOURCES[self.device]: 1 if self.device == "cpu" else self.procs_per_node}


@contextlib.contextmanager
def connected(local: Devices | None, local_ranks: int = 1) -> Iterator[None]:
    """Starts a cluster with the `local` devices, or without them joins the one that the environment names."""
    with tempfile.TemporaryDirectory(prefix="ray-home-") as home:
        if local:
            _start_local(Path(home), local, local_ranks)
        else:
            try:
                ray.init(logging_level=logging.ERROR)
            except ConnectionError as error:
                raise InputError(f"Cannot join the Ray cluster at {os.environ.get('RAY_ADDRESS')}: {error}") from error
        try:
            yield
        finally:
            ray.shutdown()


def _start_local(home: Path, devices: Devices, ranks: int) -> None:
    # A head asks three clouds' metadata servers where it is, unless it finds this file in its home.
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    resources = None
    if devices.kind in ("neuron", "hpu"):
        resources = {RESOURCES[devices.kind]: devices.count or ranks}
    real_home = str(Path.home())
    os.environ["HOME"] = str(home)
    try:
        _init_local(
            resources=resources,
            object_store_memory=2**27,
            include_dashboard=False,
            logging_level=logging.ERROR,
            runtime_env={"env_vars": {"HOME": real_home}},
        )
    finally:
        os.environ["HOME"] = real_home


def _init_local(**options: Any) -> None:
    """Starts Ray, with retries. It gives its processes a fixed time to start, which a busy host can miss."""
    for _ in range(_LOCAL_STARTS):
        try:
            ray.init("local", **options)
            return
        except Exception as error:  # Ray raises nothing more specific.
            if "timed out during startup" not in str(error):
                raise
            console.warn("Ray's processes did not start in time.")
    raise TrainerError(
        f"Ray did not start in {_LOCAL_STARTS} tries. Is the host overloaded? "
        "See raylet.out in ray/session_latest/logs, in the temporary folder. One host can also use mode=torchrun."
    )


def count_workers() -> int:
    return sum(node["Alive"] and _HEAD not in node["Resources"] for node in ray.nodes())


def allot(parallel: ParallelConfig, patience_s: float, stop: StopRequest, has_fitted: bool) -> Allotment | None:
    """Waits for nodes that may still be joining, since Ray itself would wait for ever. None after a stop request."""
    deadline = time.monotonic() + patience_s
    last_shortage = None
    while not stop:
        found = place(parallel, [node for node in ray.nodes() if node["Alive"]])
        if isinstance(found, Allotment):
            return found
        if time.monotonic() >= deadline:
            if has_fitted:  # So the config is sound, and a retry can help.
                raise TrainerError(
                    f"No node came to replace the lost one within parallel.replace_timeout_s: {found}. "
                    "Submit the job again to continue the run."
                )
            raise InputError(f"The Ray cluster cannot fit this job: {found}.")
        if found != last_shortage:
            console.say(f"Waiting up to {deadline - time.monotonic():.0f} s for Ray nodes: {found}.")
        last_shortage = found
        time.sleep(1)
    return None


def place(parallel: ParallelConfig, cluster: list[Mapping[str, Any]]) -> Allotment | str:
    """Returns where the job would run, or a text that says what the cluster lacks."""
    workers = [node for node in cluster if _HEAD not in node["Resources"]]
    head = next((node["NodeID"] for node in cluster if _HEAD in node["Resources"]), None)
    candidates = workers or cluster  # The head trains only where it is the whole cluster.
    device = hardware.wanted_device(parallel)
    if device == "auto":
        device = _best_device(candidates)
    resource = RESOURCES[device]
    counts = [int(node["Resources"].get(resource, 0)) for node in candidates]
    counts = [count for count in counts if count]
    if device == "cpu":
        procs = parallel.procs_per_node or 1
        needed = 1
    else:
        procs = parallel.procs_per_node or max(counts, default=parallel.tp)
        needed = max(procs, parallel.tp)
    if workers and counts and max(counts) < needed:
        raise InputError(
            f"The Ray cluster can never fit this job: it needs {needed} {resource} on each node, for parallel.tp="
            f"{parallel.tp} and parallel.procs_per_node={procs}, but the largest node has {max(counts)}."
        )
    usable = sum(count >= needed for count in counts)
    nodes = parallel.nodes or max(usable, 1)
    if usable < nodes:
        return f"it needs {nodes} nodes with {needed} {resource} each, and has {usable}"
    return Allotment(device, nodes, procs, head if workers else None)


def _best_device(nodes: list[Mapping[str, Any]]) -> str:
    for device, resource in RESOURCES.items():
        if any(node["Resources"].get(resource) for node in nodes):
            return device
    return "cpu"
