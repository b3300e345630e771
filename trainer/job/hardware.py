"""What is known of accelerators and EC2 instance types, from their makers' data sheets."""

import re
from dataclasses import dataclass

from trainer.config.schema import ParallelConfig
from trainer.errors import InputError, hint


@dataclass(frozen=True)
class NeuronChip:
    """One Trainium chip. The memory and the speed are those of the whole chip."""

    physical_cores: int
    default_lnc: int  # Physical cores that make one logical core, which is what a rank drives.
    memory_gib: int
    bf16_tflops: float


@dataclass(frozen=True)
class InstanceType:
    """An EC2 instance type. `devices` counts chips, and `memory_gib` is the host's memory."""

    device: str
    chip: str
    devices: int
    efa_interfaces: int
    vcpus: int | None = None
    memory_gib: int | None = None


NEURON_CHIPS = {
    "trn1": NeuronChip(physical_cores=2, default_lnc=1, memory_gib=32, bf16_tflops=190.0),
    "trn2": NeuronChip(physical_cores=8, default_lnc=2, memory_gib=96, bf16_tflops=667.0),
    "trn3": NeuronChip(physical_cores=8, default_lnc=2, memory_gib=144, bf16_tflops=671.0),
}
# Dense bf16, by a part of the name that the driver reports. The first match counts.
_GPU_TFLOPS = {
    "H100 PCIe": 756,
    "H100 NVL": 835,
    "H200 NVL": 835,
    "H100": 989,
    "H200": 989,
    "A100": 312,
    "B200": 2250,
    "B300": 2250,
    "L40S": 362,
}

# The columns are the device, the chip, the chips' number, EFA interfaces, vCPUs and GiB of host memory.
INSTANCE_TYPES = {
    "trn1.2xlarge": InstanceType("neuron", "trn1", 1, 0, 8, 32),
    "trn1.32xlarge": InstanceType("neuron", "trn1", 16, 8, 128, 512),
    "trn1n.32xlarge": InstanceType("neuron", "trn1", 16, 16, 128, 512),
    "trn2.3xlarge": InstanceType("neuron", "trn2", 1, 0, 12, 128),
    "trn2.48xlarge": InstanceType("neuron", "trn2", 16, 16, 192, 2048),
    "trn2u.48xlarge": InstanceType("neuron", "trn2", 16, 16, 192, 2048),  # A node of an UltraServer.
    "trn3.48xlarge": InstanceType("neuron", "trn3", 16, 0),  # We found no source for its EFA, CPUs and memory.
    "p4d.24xlarge": InstanceType("cuda", "A100 40GB", 8, 4, 96, 1152),
    "p4de.24xlarge": InstanceType("cuda", "A100 80GB", 8, 4, 96, 1152),
    "p5.4xlarge": InstanceType("cuda", "H100 80GB", 1, 1, 16, 256),
    "p5.48xlarge": InstanceType("cuda", "H100 80GB", 8, 32, 192, 2048),
    "p5e.48xlarge": InstanceType("cuda", "H200 141GB", 8, 32, 192, 2048),
    "p5en.48xlarge": InstanceType("cuda", "H200 141GB", 8, 16, 192, 2048),
    "p6-b200.48xlarge": InstanceType("cuda", "B200 179GB", 8, 8, 192, 2048),
    "p6-b300.48xlarge": InstanceType("cuda", "B300 268GB", 8, 16, 192, 4096),
    "g6e.xlarge": InstanceType("cuda", "L40S 44GB", 1, 0, 4, 32),
    "g6e.2xlarge": InstanceType("cuda", "L40S 44GB", 1, 0, 8, 64),
    "g6e.4xlarge": InstanceType("cuda", "L40S 44GB", 1, 0, 16, 128),
    "g6e.8xlarge": InstanceType("cuda", "L40S 44GB", 1, 1, 32, 256),
    "g6e.12xlarge": InstanceType("cuda", "L40S 44GB", 4, 1, 48, 384),
    "g6e.16xlarge": InstanceType("cuda", "L40S 44GB", 1, 1, 64, 512),
    "g6e.24xlarge": InstanceType("cuda", "L40S 44GB", 4, 2, 96, 768),
    "g6e.48xlarge": InstanceType("cuda", "L40S 44GB", 8, 4, 192, 1536),
}


def instance_type(name: str) -> InstanceType:
    """Looks up an EC2 instance type. SageMaker's `ml.` prefix is accepted."""
    known = INSTANCE_TYPES.get(name.removeprefix("ml."))
    if known is None:
        raise InputError(
            f"parallel.instance_type is {name!r}, which is not known.{hint(name, INSTANCE_TYPES)} For another "
            "type with GPUs, also set parallel.device=cuda, and their number as parallel.procs_per_node."
        )
    return known


def instance_of(parallel: ParallelConfig) -> InstanceType | None:
    """Returns the config's instance type. One with GPUs or Gaudi need not be listed, if the config counts them."""
    name = parallel.instance_type
    counted = InstanceType(parallel.device, "", parallel.procs_per_node, 0) if parallel.procs_per_node else None
    if parallel.device == "hpu":  # None is listed, so a name is that of the recipe's own device.
        return counted
    if counted and parallel.device == "cuda" and name and name.removeprefix("ml.") not in INSTANCE_TYPES:
        return counted
    return instance_type(name) if name else None


def wanted_device(parallel: ParallelConfig) -> str:
    """Returns `parallel.device`, or else the kind that the instance type has. It may still be auto."""
    instance = instance_of(parallel)
    return instance.device if instance and parallel.device == "auto" else parallel.device


def memory_capacity(chip: str, lnc: int) -> int | None:
    """Returns the bytes of device memory that one rank has, if that is known."""
    neuron = NEURON_CHIPS.get(chip)
    if neuron:
        return neuron.memory_gib * 2**30 * lnc // neuron.physical_cores
    stated = re.search(r"(\d+)GB", chip)
    return int(stated[1]) * 2**30 if stated else None


def peak_flops_per_rank(chip: str, lnc: int) -> float | None:
    """Returns the bf16 FLOP/s that one rank could reach, if that is known."""
    neuron = NEURON_CHIPS.get(chip)
    if neuron:
        return neuron.bf16_tflops * 1e12 * lnc / neuron.physical_cores
    return next((tflops * 1e12 for name, tflops in _GPU_TFLOPS.items() if name in chip), None)
