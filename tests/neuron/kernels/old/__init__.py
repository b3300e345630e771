"""Takes the place of `neuronxcc.nki`, as documented for SDK 2.26, on a trn1. An instruction returns a new tile."""

from tests.neuron.kernels.launch import Kernel
from tests.neuron.kernels.old import isa, language
from tests.neuron.kernels.old.tiles import Tile

__all__ = ["isa", "jit", "language"]


def jit(function=None, *, mode=None):
    """`@jit` makes a kernel. `@jit(mode="trace")` marks a function that kernels call, which stays as it is."""
    if mode == "trace":
        return lambda called: called
    assert mode is None, f"mode={mode!r} is not implemented"
    return Kernel(function, Tile)
