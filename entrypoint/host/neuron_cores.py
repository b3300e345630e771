"""Finds a host's NeuronCores."""

import contextlib
import json
import math
import re
import shutil
import subprocess
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from trainer.config.values import read_value
from trainer.errors import InputError
from trainer.job import Job
from trainer.job.hardware import NEURON_CHIPS, InstanceType, instance_type
from trainer.util import console

DEV = Path("/dev")
SYSFS = Path("/sys/devices/virtual/neuron_device")
FAKE_INSTANCE = "NEURON_RT_FAKE_INSTANCE_TYPE"  # With it, TorchNeuron compiles on a host that has no device.
Cores = tuple[int | None, str, int]  # How many, the chip, and physical cores in each.


def device_numbers() -> list[int]:
    """Lists the mounted Neuron devices. It reads /dev, because sysfs shows all of the host's devices."""
    matches = [re.fullmatch(r"neuron(\d+)", path.name) for path in DEV.glob("neuron*")]
    return sorted(int(match[1]) for match in matches if match)


def is_simulated(environment: Mapping[str, str]) -> bool:
    return environment.get("PJRT_DEVICE") == "CPU"


def find_cores(instance: InstanceType | None, tp: int, environment: Mapping[str, str]) -> Cores:
    """Counts the cores that ranks can use here. A simulator takes any number of ranks."""
    expected_chip = instance.chip if instance and instance.device == "neuron" else "trn1"
    if is_simulated(environment):
        _, chip, lnc = cores_of(expected_chip, 1, environment)
        return None, chip, lnc
    fake = environment.get(FAKE_INSTANCE)
    if fake:
        if not fake.startswith(("trn2", "trn3")):
            raise InputError(f"{FAKE_INSTANCE} is {fake!r}, but must be a trn2 or trn3 instance type.")
        return cores_of(instance_type(fake).chip, instance_type(fake).devices, environment)
    numbers = device_numbers()
    wanted = instance.devices if instance else math.ceil(tp / 2)
    missing = " ".join(f"--device /dev/neuron{number}" for number in range(wanted) if number not in numbers)
    if not numbers:
        raise InputError(
            f"This config is for Trainium, but there is no /dev/neuron* device here. On a Trainium host, add to "
            f"docker run: {missing}\nTo use the CPU on purpose, set parallel.device=cpu."
        )
    listing = _neuron_ls()
    count, chip, lnc = cores_of(_chip(numbers[0], listing, expected_chip), len(numbers), environment)
    if listing and listing[0].get("logical_neuroncore_config", 1) == lnc:
        count = sum(device["nc_count"] for device in listing[: len(numbers)])
    if count < tp and missing:
        raise InputError(f"parallel.tp is {tp}, but only {count} NeuronCores are mounted. Add to docker run: {missing}")
    if instance and len(numbers) < wanted:
        console.warn(f"Only {len(numbers)} of this instance type's {wanted} devices are mounted. Missing: {missing}")
    return _visible(count, environment), chip, lnc


def cores_of(chip: str, devices: int, environment: Mapping[str, str]) -> tuple[int, str, int]:
    """Returns the logical cores of so many devices, their chip, and the physical cores in each logical one."""
    lnc = NEURON_CHIPS[chip].default_lnc
    chosen = environment.get("NEURON_LOGICAL_NC_CONFIG")
    if chosen and chip != "trn1":
        lnc = read_value("NEURON_LOGICAL_NC_CONFIG", chosen, int, {"at_least": 1, "below": 3})
    return devices * NEURON_CHIPS[chip].physical_cores // lnc, chip, lnc


def runtime_variables(job: Job, master_addr: str | None, master_port: int) -> dict[str, str]:
    """Returns the variables that Neuron's runtime needs under either backend."""
    # A collective waits for as long as a peer compiles. The entrypoint is what notices a hang.
    variables = {"NEURON_RT_EXEC_TIMEOUT": str(round(job.config.run.compile_timeout_s))}
    if job.layout.chip != "trn1":
        variables["NEURON_LOGICAL_NC_CONFIG"] = str(job.layout.lnc)
    if job.layout.nodes > 1:
        host = master_addr or "MASTER_ADDR"
        if ":" in host:  # An IPv6 address.
            host = f"[{host}]"
        # The default port is one that the kernel may have handed to another connection.
        variables["NEURON_RT_ROOT_COMM_ID"] = f"{host}:{master_port + 2}"
    return variables


def visible_cores(environment: Mapping[str, str]) -> list[int] | None:
    """Lists the cores in NEURON_RT_VISIBLE_CORES, if that is set."""
    text = environment.get("NEURON_RT_VISIBLE_CORES")
    if not text:
        return None
    spans = [re.fullmatch(r"\s*(\d+)(?:-(\d+))?\s*", part) for part in text.split(",")]
    cores: list[int] = []
    for span in filter(None, spans):
        first = int(span[1])
        last = int(span[2] or span[1])
        cores += range(first, last + 1)
    if not all(spans) or not cores or len(set(cores)) < len(cores):
        raise InputError(f"NEURON_RT_VISIBLE_CORES is {text!r}, but must name each core once, as in 0-7 or 0,1.")
    return cores


def _visible(mounted: int, environment: Mapping[str, str]) -> int:
    """Returns how many of the mounted cores the runtime's variables leave to the job."""
    cores = visible_cores(environment)
    if cores:
        name = "NEURON_RT_VISIBLE_CORES"
        count = len(cores)
    else:
        name = "NEURON_RT_NUM_CORES"
        count = read_value(name, environment.get(name), int | None, {"at_least": 0}) or mounted
    if count > mounted:
        raise InputError(f"{name} asks for {count} NeuronCores, but the mounted devices have {mounted}.")
    return count


def _neuron_ls() -> list[dict[str, Any]]:
    """Returns one entry for each device, or none where the tool is absent or cannot reach the driver."""
    program = shutil.which("neuron-ls") or "/opt/aws/neuron/bin/neuron-ls"
    try:
        listing = json.loads(subprocess.run([program, "--json-output"], capture_output=True, timeout=30).stdout)
    except (OSError, ValueError, subprocess.TimeoutExpired):
        return []
    return [device for device in listing if "nc_count" in device] if isinstance(listing, list) else []


def _chip(number: int, listing: list[dict[str, Any]], expected: str) -> str:
    """Names a device's chip: by sysfs, else by its count of cores in neuron-ls, else as expected."""
    name = ""
    with contextlib.suppress(OSError):
        name = (SYSFS / f"neuron{number}/info/architecture/instance_type").read_text().strip().lower()
    if name.startswith("trn"):
        if name[:4] not in NEURON_CHIPS:
            raise InputError(f"This is a {name} host, and the trainer knows only {', '.join(NEURON_CHIPS)}.")
        return name[:4]
    if not listing:
        return expected
    if listing[0]["nc_count"] == 2:
        return "trn1"
    return "trn3" if expected == "trn3" else "trn2"
