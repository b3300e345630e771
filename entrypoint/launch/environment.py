"""The variables that ranks get, under every launcher. Those that the user has set win, with few exceptions."""

from collections.abc import Mapping

from entrypoint.host.cpu import usable_cores
from entrypoint.host.network import has_efa, interface_of
from entrypoint.platforms.base import Platform
from entrypoint.stacks import stack_of
from trainer.job import Job

_ALWAYS = {
    # Beside torch-xla, Lightning asks Google's metadata server for a TPU version. It takes both to stop that.
    "TPU_SKIP_MDS_QUERY": "1",
    "TPU_ACCELERATOR_TYPE": "v4-8",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "TORCH_CPP_LOG_LEVEL": "ERROR",
}
_EFA = {"FI_PROVIDER": "efa", "FI_EFA_USE_DEVICE_RDMA": "1", "FI_EFA_FORK_SAFE": "1"}


def rank_environment(job: Job, platform: Platform, user: Mapping[str, str]) -> dict[str, str]:
    """Returns the variables to add for the ranks. `user` has those that the entrypoint was started with."""
    layout = job.layout
    stack = stack_of(layout)
    threads = max(1, usable_cores() // layout.procs_per_node)
    variables = _ALWAYS | {"OMP_NUM_THREADS": str(threads)}
    if job.config.log.mlflow_uri:  # The trainer retries by itself, later.
        variables |= {"MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0", "MLFLOW_HTTP_REQUEST_TIMEOUT": "10"}
    if layout.device != "cpu" and layout.nodes > 1 and has_efa():
        variables |= _EFA
    variables |= stack.default_variables(job, platform)
    loopback = interface_of("127.0.0.1") if layout.nodes == 1 else None
    if loopback:
        # The user's own value wins here, as a way out: Neuron's collectives are closed, and have not run with this.
        variables |= dict.fromkeys(stack.interface_variables, loopback)
    chosen = {name: user.get(name, value) for name, value in (variables | platform.variables).items()}
    if "LD_PRELOAD" in platform.variables:  # The user's own is part of it.
        chosen["LD_PRELOAD"] = platform.variables["LD_PRELOAD"]
    if loopback:
        # Images and sites set these for jobs of several nodes. On one node, their values would only open ports.
        chosen["GLOO_SOCKET_IFNAME"] = loopback
        if layout.device == "cuda":
            chosen["NCCL_SOCKET_IFNAME"] = loopback
    return chosen | stack.merged_variables(job, user)
