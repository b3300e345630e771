"""The calls that differ between devices, by their table in `trainer.job.device_kinds`."""

import sys

import torch
import torch.distributed as dist

from trainer.backends.groups import collective_timeout, local_rank
from trainer.backends.native.collectives import avoid_coalesced_gathers_on_gloo
from trainer.errors import InputError
from trainer.job import Job

# torch 2.14 gave this a public name, and warns of the old one.
set_timeout = getattr(dist, "set_timeout", None) or dist.distributed_c10d._set_pg_timeout


def join(job: Job) -> torch.device:
    """Makes the default process group, and returns this rank's device."""
    name = job.layout.device
    kind = job.layout.kind
    if kind.group_backend and kind.group_backend not in dist.Backend.backend_list:
        raise InputError(f"This PyTorch has no {name} device. Use an image that is built on its vendor's base.")
    if kind.chooses_device:
        torch.accelerator.set_device_index(local_rank())
    avoid_coalesced_gathers_on_gloo()
    backend = kind.group_backend or dist.get_default_backend_for_device(name)
    dist.init_process_group(backend=backend, timeout=collective_timeout(job))
    # A mesh takes no timeout for its groups, and a vendor's group cannot be given one later.
    dist.distributed_c10d.default_pg_timeout = collective_timeout(job)
    accelerator = None if name == "cpu" else torch.accelerator.current_accelerator()
    device = torch.device(accelerator.type if accelerator else name)
    return torch.device(device.type, local_rank()) if kind.has_index else device


def operations_on_the_cpu() -> set[str]:
    """Names the operations that TorchNeuron has moved to the host. It has no switch that refuses a missing one."""
    list_operations = getattr(sys.modules.get("torch_neuronx"), "get_fallback_ops", None)
    return set(list_operations()) if list_operations else set()
