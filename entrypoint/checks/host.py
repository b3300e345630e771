"""Checks of the devices, the network and the process's limits."""

import os
import re
import resource
import shutil
from collections.abc import Iterator
from pathlib import Path

import psutil

from entrypoint.checks.finding import Finding
from entrypoint.host import nccl
from entrypoint.host.network import has_efa, has_rdma
from entrypoint.host.neuron_cores import FAKE_INSTANCE, is_simulated
from entrypoint.planning import graph_size
from entrypoint.platforms.base import Platform
from entrypoint.stacks import installed_backend
from entrypoint.stacks.receipts import package_version
from trainer.errors import require_extra
from trainer.job import Job
from trainer.job.attention import flash_obstacle

DRIVER_VERSION = Path("/sys/module/neuron/version")
RUNTIME_FOLDER = Path("/opt/aws/neuron/lib")
SHARED_MEMORY = Path("/dev/shm")
# Driver and runtime of SDK 2.28, 2.29 and 2.30. No later SDK has an image for torch-xla training.
_RELEASED_TOGETHER = {((2, 26), (2, 30)), ((2, 27), (2, 31)), ((2, 28), (2, 32))}
_ADVISED_LENGTH_MULTIPLE = 2048  # For TorchNeuron's flash kernel, by AWS's guide. Its source asks for less.


def _on_trainium(job: Job) -> bool:
    return job.layout.device == "neuron" and not (is_simulated(os.environ) or FAKE_INSTANCE in os.environ)


def check_stack(job: Job, _: Platform) -> Iterator[Finding]:
    layout = job.layout
    if layout.device != "neuron" or is_simulated(os.environ):
        return
    if layout.backend == "neuron" and os.environ.get(FAKE_INSTANCE):
        yield Finding("fail", f"{FAKE_INSTANCE} is for the native backend. Unset it.")
        return
    installed = installed_backend()
    if installed and installed != layout.backend:
        version = package_version("torch-neuronx")
        mend = f"Use parallel.backend={installed}, or the other image."
        yield Finding("fail", f"The {layout.backend} backend cannot use this image's torch-neuronx {version}. {mend}")
    elif installed:
        yield Finding("ok", f"torch-neuronx {package_version('torch-neuronx')} serves the {installed} backend.")


def check_attention(job: Job, _: Platform) -> Iterator[Finding]:
    """Checks that TorchNeuron will use its flash kernel, since it falls back to plain attention in silence."""
    if (job.layout.device, job.layout.backend) != ("neuron", "native"):
        return
    workloads = job.workloads()
    for workload in workloads:
        obstacle = flash_obstacle(workload)
        if obstacle:
            yield Finding("warn", f"The flash kernel needs {obstacle}. Without it, attention keeps all its scores.")
            return
    if any(workload.config.data.seq_len % _ADVISED_LENGTH_MULTIPLE for workload in workloads):
        yield Finding(
            "warn",
            f"AWS advises a data.seq_len that is a multiple of {_ADVISED_LENGTH_MULTIPLE} for the flash kernel. At "
            "this length, attention may keep all its scores.",
        )


def _major_and_minor(version: str) -> tuple[int, ...]:
    numbers = re.findall(r"\d+", version)
    return tuple(int(number) for number in numbers[:2])


def check_driver(job: Job, _: Platform) -> Iterator[Finding]:
    """Compares the host's Neuron driver with the image's runtime."""
    if not _on_trainium(job):
        return
    libraries = [path.resolve().name.removeprefix("libnrt.so.") for path in RUNTIME_FOLDER.glob("libnrt.so.*")]
    runtime = max(libraries, key=len, default="")
    driver = DRIVER_VERSION.read_text().strip() if DRIVER_VERSION.exists() else ""
    host = _major_and_minor(driver)
    image = _major_and_minor(runtime)
    if len(host) < 2 or len(image) < 2:
        yield Finding("warn", "The versions of Neuron's driver and runtime cannot both be read, so were not compared.")
    elif host >= (2, 29) and image < (2, 33):
        yield Finding(
            "fail",
            f"The host's Neuron driver {driver} needs runtime 2.33 or later, and this image has {runtime}. On the "
            "host: apt-get install --allow-downgrades aws-neuronx-dkms=2.26.10.0, and reboot. Or build the image "
            "with --build-arg NEURON_RUNTIME=2.33.",
        )
    elif host < (2, 27) and image >= (2, 32):
        yield Finding("fail", f"The runtime {runtime} needs a newer driver than {driver}. Upgrade aws-neuronx-dkms.")
    elif host < (2, 31) and image >= (2, 35):
        yield Finding(
            "warn",
            f"The runtime {runtime} needs driver 2.31 for its asynchronous copies and casts, and the host has "
            f"{driver}. Upgrade aws-neuronx-dkms.",
        )
    elif job.layout.backend == "native":
        yield Finding("ok", f"No conflict is known between driver {driver} and runtime {runtime}.")
    elif (host, image) in _RELEASED_TOGETHER:
        yield Finding("ok", f"AWS released driver {driver} together with runtime {runtime}.")
    else:
        slower = ""
        if image >= (2, 33):
            slower = " That runtime may also lack asynchronous execution, which AWS values at 12%."
        yield Finding(
            "warn",
            f"Driver {driver} with runtime {runtime} is untested for training: no SDK with a training image had both. "
            f"SDK 2.28 had driver 2.26 and runtime 2.30.{slower}",
        )


def check_efa(job: Job, _: Platform) -> Iterator[Finding]:
    if _on_trainium(job) and job.layout.nodes > 1:
        missing = "Trainium nodes talk over EFA, but no EFA device is mounted. Add --device /dev/infiniband."
        yield Finding("ok", "EFA devices are mounted.") if has_efa() else Finding("warn", missing)
    elif job.layout.device == "cuda" and job.layout.nodes > 1:
        yield _nccl_network()


def _nccl_network() -> Finding:
    if os.environ.get("NCCL_NET", "").lower() == "socket":
        return Finding("ok", "NCCL_NET chooses TCP between the nodes.")
    if not has_rdma():
        return Finding(
            "warn",
            "No EFA or InfiniBand device is mounted, so the GPUs of different nodes talk over TCP, and two nodes may "
            "be slower than one. Add --device /dev/infiniband, or set NCCL_NET=Socket to accept that.",
        )
    if not has_efa():
        return Finding("ok", "InfiniBand devices are mounted.")
    plugin = nccl.efa_plugin(os.environ)
    if plugin:
        return Finding("ok", f"EFA devices are mounted, and NCCL has {plugin}.")
    return Finding(
        "fail",
        "EFA devices are mounted, but NCCL will not find aws-ofi-nccl, and would use TCP, on which two nodes may be "
        "slower than one. Build the image on a base that has that plugin, such as AWS's deep-learning-containers/base, "
        "or name it in NCCL_NET_PLUGIN. To use TCP on purpose, set NCCL_NET=Socket.",
    )


def check_compiler(job: Job, _: Platform) -> Iterator[Finding]:
    if job.layout.kind.compile_backend == "inductor" and job.config.train.compile:
        found = any(map(shutil.which, (os.environ.get("CXX", "g++"), "clang++")))
        missing = "train.compile needs a C++ compiler. Install g++, or set train.compile=false."
        yield Finding("ok", "torch.compile has a C++ compiler.") if found else Finding("fail", missing)


def check_tracking(job: Job, _: Platform) -> Iterator[Finding]:
    if job.config.log.wandb_project and not job.precompiling:
        require_extra("wandb", "wandb", "log.wandb_project")
        yield Finding("ok", "The client of Weights & Biases is installed.")


def check_shared_memory(job: Job, _: Platform) -> Iterator[Finding]:
    if job.layout.device != "cpu" and job.layout.procs_per_node > 1 and SHARED_MEMORY.exists():
        size = shutil.disk_usage(SHARED_MEMORY).total
        text = f"{SHARED_MEMORY} has {size / 2**30:.2f} GiB."
        yield Finding("ok", text) if size >= 2**30 else Finding("warn", f"{text} Add --shm-size 16g to docker run.")


def check_host_memory(job: Job, _: Platform) -> Iterator[Finding]:
    """Refuses a model whose state alone does not fit a CPU host. The kernel would kill its ranks."""
    if job.layout.device == "cpu":
        needed = job.checkpoint_bytes * job.layout.replicas / job.layout.nodes
        total = psutil.virtual_memory().total + psutil.swap_memory().total
        text = f"Weights and optimizer state take {needed / 2**30:,.1f} GiB of this host's {total / 2**30:,.1f} GiB."
        yield Finding("ok", text) if needed <= total else Finding("fail", f"{text} Use a smaller model, or more nodes.")


def check_open_files(job: Job, _: Platform) -> Iterator[Finding]:
    """Checks the hard limit on open files. The entrypoint raises its own soft limit that far."""
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    needed = 65535 if _on_trainium(job) and job.layout.nodes > 1 else 512 + 8 * job.layout.world_size
    if 0 <= limit < needed:
        yield Finding("warn", f"Only {limit} files can be open, of {needed} needed. Add --ulimit nofile=65535:65535.")
    else:
        yield Finding("ok", "The limit is high enough.")


def check_graph_size(job: Job, _: Platform) -> Iterator[Finding]:
    if job.layout.backend == "neuron":
        largest = graph_size.largest_workload(job)
        yield Finding("ok" if graph_size.should_compile(largest) else "warn", graph_size.describe(largest))
