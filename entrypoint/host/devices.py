"""Which devices this host offers."""

import json
import subprocess
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from entrypoint.host import neuron_cores
from trainer.config.schema import ParallelConfig
from trainer.errors import InputError
from trainer.job import hardware
from trainer.job.device_kinds import DEVICE_KINDS, DeviceKind

_DEV = Path("/dev")
_GPU_NODES = {node for kind in (*DEVICE_KINDS.values(), DeviceKind()) for node in kind.device_nodes}
_ASK_TORCH = """
import json, sys, torch
device = torch.accelerator.current_accelerator(check_available=True)
if device is None:
    try:
        torch.cuda.init()
    except Exception as error:
        print(error, file=sys.stderr)
name = device and getattr(torch.get_device_module(device), "get_device_name", str)()
print(json.dumps(device and [device.type, torch.accelerator.device_count(), name]))
"""


@dataclass(frozen=True)
class Devices:
    """The devices of one node."""

    kind: str
    count: int | None = None  # The ranks that they can take, or None for any number.
    chip: str = ""
    lnc: int = 1  # On Trainium, the physical cores in each logical one.


def detect(parallel: ParallelConfig, environment: Mapping[str, str]) -> Devices:
    """Finds the devices to train on. A config that names an accelerator never falls back to the CPU."""
    instance = hardware.instance_of(parallel)
    wanted = hardware.wanted_device(parallel)
    if wanted == "neuron" or (wanted == "auto" and neuron_cores.device_numbers()):
        count, chip, lnc = neuron_cores.find_cores(instance, parallel.tp, environment)
        return Devices("neuron", count, chip, lnc)
    if wanted != "cpu":
        accelerator = _ask_torch(environment)
        if accelerator and wanted in ("auto", accelerator.kind):
            return accelerator
    if wanted == "cuda":
        raise InputError(
            "This config is for CUDA GPUs, but PyTorch finds none. Give docker run --gpus all, or export "
            "NVIDIA_VISIBLE_DEVICES=all for pyxis. To use the CPU on purpose, set parallel.device=cpu."
        )
    if wanted == "hpu":
        raise InputError("This config is for Gaudi, but PyTorch finds none. Give docker run --runtime=habana.")
    return Devices("cpu")


def assume(parallel: ParallelConfig, environment: Mapping[str, str]) -> Devices:
    """Returns the devices of `parallel.instance_type`, or else of this host."""
    instance = hardware.instance_of(parallel)
    if instance and parallel.device in ("auto", instance.device):
        if instance.device == "neuron":
            count, chip, lnc = neuron_cores.cores_of(instance.chip, instance.devices, environment)
            return Devices("neuron", count, chip, lnc)
        return Devices(instance.device, instance.devices, instance.chip)
    try:
        return detect(parallel, environment)
    except InputError as error:
        if parallel.device == "auto":
            raise
        key = "procs_per_node" if parallel.device == "hpu" else "instance_type"
        raise InputError(f"This host has no {parallel.device} device to count. Set parallel.{key}.") from error


def _ask_torch(environment: Mapping[str, str]) -> Devices | None:
    """Asks PyTorch for its GPUs.

    That takes seconds, so it is done in a subprocess, and only if a device node exists.
    """
    if not any(any(_DEV.glob(pattern)) for pattern in _GPU_NODES):
        return None
    answer = subprocess.run([sys.executable, "-c", _ASK_TORCH], capture_output=True, text=True, check=False)
    if answer.returncode:
        raise InputError(f"PyTorch failed to list this host's GPUs:\n{answer.stderr.strip()}")
    found = json.loads(answer.stdout.splitlines()[-1])
    hidden_on_purpose = environment.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if not found and (_DEV / "nvidiactl").exists() and not hidden_on_purpose:
        raise InputError(
            f"This host has an NVIDIA driver, but PyTorch can use no GPU:\n{answer.stderr.strip()}\n"
            "PyTorch's default build is for CUDA 13, which needs driver 580 or later. Upgrade the driver, or install a "
            "build for this one. To use the CPU on purpose, set parallel.device=cpu."
        )
    if not found:
        return None
    kind, count, chip = found
    return Devices(kind, count, chip)
