"""Takes the place of `nki`, as documented for SDK 2.29, on a trn2. An instruction writes to its argument `dst`."""

from tests.neuron.kernels.launch import Kernel
from tests.neuron.kernels.new import isa, language
from tests.neuron.kernels.tensors import Tensor

__all__ = ["isa", "jit", "language"]


def jit(function):
    """Makes a kernel."""
    return Kernel(function, Tensor)
