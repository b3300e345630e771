"""The half of each backend that runs before torch is imported: its rules, its variables and how it precompiles."""

import os
import re

from entrypoint.host.neuron_cores import is_simulated
from entrypoint.stacks.base import Stack
from entrypoint.stacks.native import NativeStack
from entrypoint.stacks.neuron import NeuronStack
from entrypoint.stacks.receipts import package_version
from entrypoint.stacks.torch_neuron import TorchNeuronStack
from trainer.errors import InputError
from trainer.job.layout import Layout

_WAY_TO = {
    "neuron": "Use parallel.backend=neuron, in the image on its default base, which has torch-xla.",
    "native": "Use parallel.backend=native, in an image on AWS's torch-neuronx base: see docs/trainium.md.",
}
_ONLY_ON = {"trn1": "neuron", "trn3": "native"}


def stack_of(layout: Layout) -> Stack:
    if layout.backend == "neuron":
        return NeuronStack()
    return TorchNeuronStack() if layout.device == "neuron" else NativeStack()


def installed_backend() -> str | None:
    """Returns the backend that the installed torch-neuronx serves. The two cannot share an environment."""
    version = package_version("torch-neuronx")
    if not version:
        return None
    # The XLA package's version is torch's and then its own, as in 2.9.0.2.11, and it ended with torch 2.9.
    return "neuron" if re.match(r"(1\.\d+|2\.\d)\.\d+\.[12]\.", version) else "native"


def choose_backend(wanted: str, device: str, chip: str) -> str:
    """Resolves `parallel.backend`, and refuses one that cannot drive the device."""
    if device != "neuron":
        if wanted == "neuron":
            raise InputError(f"parallel.backend is neuron, which needs Trainium. Use native for the {device} device.")
        return "native"
    backend = _default_backend(chip) if wanted == "auto" else wanted
    required = _ONLY_ON.get(chip)
    if required and backend != required:
        raise InputError(f"The {backend} backend does not run on {chip}. {_WAY_TO[required]}")
    return backend


def _default_backend(chip: str) -> str:
    if is_simulated(os.environ):
        return "neuron"
    return installed_backend() or _ONLY_ON.get(chip, "neuron")
