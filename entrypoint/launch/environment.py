"""The variables that ranks get, under every launcher. Those that the user has set win."""

import contextlib
import getpass
import os
import secrets
import tempfile
from collections.abc import Mapping
from pathlib import Path

import psutil

from entrypoint.platforms.base import Platform
from trainer.grace import NEURON_QUEUED_GRAPHS
from trainer.job import Job
from trainer.layout import Layout

_ALWAYS = {
    # Beside torch-xla, Lightning asks Google's metadata server for a TPU version. It takes both to stop that.
    "TPU_SKIP_MDS_QUERY": "1",
    "TPU_ACCELERATOR_TYPE": "v4-8",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "TORCH_CPP_LOG_LEVEL": "ERROR",
}
# By default glibc hands big blocks back to the system, and each step pays to fault them in again.
KEEP_MEMORY = {
    "MALLOC_MMAP_THRESHOLD_": str(2**32),
    "MALLOC_TRIM_THRESHOLD_": str(2**36),
    # Its caches would hold on to the slivers that aligning a tensor leaves, and free blocks could then not merge.
    "GLIBC_TUNABLES": "glibc.malloc.tcache_count=0:glibc.malloc.mxfast=0",
}

_EFA = {"FI_PROVIDER": "efa", "FI_EFA_USE_DEVICE_RDMA": "1", "FI_EFA_FORK_SAFE": "1"}
_NEURON = {
    "PJRT_DEVICE": "NEURON",
    "NEURON_FUSE_SOFTMAX": "1",
    "NEURON_RT_ASYNC_EXEC_MAX_INFLIGHT_REQUESTS": str(NEURON_QUEUED_GRAPHS),
    "NEURON_RT_STOCHASTIC_ROUNDING_EN": "0",  # The master weights are fp32.
    "XLA_DISABLE_FUNCTIONALIZATION": "0",  # With Neuron's default of 1, torch.split can return wrong data.
    "MALLOC_ARENA_MAX": "64",  # Or 32 ranks can run the host out of memory.
    "NXD_LOG_LEVEL": "error",
}
INDUCTOR_FOLDER = "inductor"
DEV, SYS = Path("/dev"), Path("/sys")


def rank_environment(job: Job, platform: Platform, user: Mapping[str, str]) -> dict[str, str]:
    layout = job.layout
    variables = _ALWAYS | {"OMP_NUM_THREADS": str(max(1, usable_cores() // layout.procs_per_node))}
    if job.config.log.mlflow_uri:  # It tries again by itself, later.
        variables |= {"MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0", "MLFLOW_HTTP_REQUEST_TIMEOUT": "10"}
    if layout.device == "cpu":
        variables |= KEEP_MEMORY
    if layout.device != "cpu" and layout.nodes > 1 and has_efa():
        variables |= _EFA
    if layout.device == "neuron":
        variables |= _neuron_environment(job, platform)
    elif layout.device != "cpu" and job.config.train.compile:
        # Triton's cache is not safe on a network file system. Inductor's own entries carry the kernels with them.
        variables["TRITON_CACHE_DIR"] = f"{tempfile.gettempdir()}/trainer-triton-{os.getuid()}"
        if layout.world_size > 1:
            # That launcher holds the GIL while CUDA's queue is full, and so blocks the thread that agrees on a stop.
            variables["TORCHINDUCTOR_USE_STATIC_CUDA_LAUNCHER"] = "0"
    if layout.nodes == 1 and (loopback := interface_of("127.0.0.1")):
        variables["GLOO_SOCKET_IFNAME"] = loopback  # Otherwise gloo needs the host's name to resolve.
    chosen = {name: user.get(name, value) for name, value in (variables | platform.variables).items()}
    if "LD_PRELOAD" in platform.variables:  # The user's own is part of it.
        chosen["LD_PRELOAD"] = platform.variables["LD_PRELOAD"]
    if layout.device == "neuron":
        chosen["NEURON_CC_FLAGS"] = compiler_flags(job.layout, user)
    elif job.config.train.compile:
        chosen["TORCHINDUCTOR_CACHE_DIR"] = inductor_cache(job, user)
    return chosen


def inductor_cache(job: Job, user: Mapping[str, str]) -> str:
    """The user's own folder, or else one in `precompile.cache`."""
    theirs = user.get("TORCHINDUCTOR_CACHE_DIR")
    # Importing torch sets the variable to its default, so a parent process may have done so unasked.
    if theirs and Path(theirs).name != f"torchinductor_{getpass.getuser()}":
        return theirs
    return f"{job.config.precompile.cache}/{INDUCTOR_FOLDER}"


def _neuron_environment(job: Job, platform: Platform) -> dict[str, str]:
    variables = _NEURON | {
        "NEURON_COMPILE_CACHE_URL": job.config.precompile.cache,
        # A collective waits for as long as a peer compiles. The entrypoint is what notices a hang.
        "NEURON_RT_EXEC_TIMEOUT": str(round(job.config.run.compile_timeout_s)),
    }
    if job.layout.chip != "trn1":
        variables["NEURON_LOGICAL_NC_CONFIG"] = str(job.layout.lnc)
    if job.layout.nodes > 1:
        host = platform.master_addr or "MASTER_ADDR"
        # torch-xla's default port is one that the kernel may have handed to another connection.
        variables["NEURON_RT_ROOT_COMM_ID"] = f"{f'[{host}]' if ':' in host else host}:{platform.master_port + 2}"
    return variables


def compiler_flags(layout: Layout, user: Mapping[str, str]) -> str:
    """The user's flags follow ours, and replace those that they name. The text is part of the cache's key."""
    theirs = user.get("NEURON_CC_FLAGS", "")
    ours = {"--model-type": "transformer"}
    if layout.chip != "trn1" and "-lnc" not in theirs:
        ours["--logical-nc-config"] = str(layout.lnc)
    return " ".join([*(f"{flag}={value}" for flag, value in ours.items() if flag not in theirs), theirs]).strip()


def ray_environment(local_cluster: bool, user: Mapping[str, str]) -> dict[str, str]:
    """For a Ray driver. Ray reads these when it is imported."""
    variables = {
        "RAY_COLOR_PREFIX": "0",
        "RAY_DEDUP_LOGS_ALLOW_REGEX": "step=",
        "RAY_DEDUP_LOGS_SKIP_REGEX": "Failed to query Ray Train Controller|'PreemptionWatcher'",  # Harmless in 2.61.
    }
    if local_cluster:
        variables |= {
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",  # It would report that reporting is off.
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # On any system, this keeps the cluster on loopback.
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
        }
    return {name: user.get(name, value) for name, value in variables.items()}


def has_efa() -> bool:
    """InfiniBand cards have the same device nodes, so it also takes the driver."""
    drivers = (path.resolve().name for path in SYS.glob("class/infiniband/*/device/driver"))
    return has_rdma() and all(driver == "efa" for driver in drivers)


def has_rdma() -> bool:
    return any(DEV.glob("infiniband/uverbs*"))


def interface_of(address: str) -> str | None:
    interfaces = psutil.net_if_addrs().items()
    return next((name for name, entries in interfaces if any(entry.address == address for entry in entries)), None)


def usable_cores() -> int:
    """Physical cores, within this process's affinity and its container's quota."""
    limits = [psutil.cpu_count(logical=False) or os.cpu_count() or 1]
    if hasattr(os, "sched_getaffinity"):
        limits.append(len(os.sched_getaffinity(0)))
    with contextlib.suppress(OSError, ValueError):  # No cgroup v2, or a quota of "max".
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        limits.append(max(1, quota // period))
    return min(limits)
