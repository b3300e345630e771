"""The old NKI's tiles, which a kernel assigns to and does arithmetic on, and its masks."""

import functools
from dataclasses import dataclass

import numpy as np

from tests.neuron.kernels.tensors import BFLOAT16, FLOAT32, SBUF, Tensor, rounded, values_of

_MASKED = object()  # The result of an instruction that did not run.


class Tile(Tensor):
    def __setitem__(self, index, result):
        if result is _MASKED:
            return
        destination = self[index]
        if isinstance(result, LoopReduction):
            destination.write(result.op(destination.values, result.tile.values))
        else:
            destination.write(values_of(result))

    def __add__(self, other):
        return elementwise(np.add, self, other)

    def __mul__(self, other):
        return elementwise(np.multiply, self, other)

    __rmul__ = __mul__


@dataclass
class LoopReduction:
    """Assigning this combines the tile with what the destination holds."""

    op: np.ufunc
    tile: Tile


def maskable(instruction):
    """Adds the argument `mask`. Where it is False the instruction does not run, and assigning its result is skipped."""

    @functools.wraps(instruction)
    def masked(*arguments, mask=None, **options):
        assert isinstance(mask, bool | None), "a mask for single elements is not implemented"
        if mask is False:
            return _MASKED
        return instruction(*arguments, **options)

    return masked


def new_tile(values, dtype):
    """Returns an instruction's result."""
    tile = Tile.holding(np.empty(values.shape, np.float32), dtype, SBUF)
    tile.values[...] = rounded(values, tile.dtype)
    return tile


def widest_dtype(*operands):
    """Returns a result's default dtype. Scalars do not count."""
    dtypes = {operand.dtype for operand in operands if isinstance(operand, Tile)}
    return BFLOAT16 if dtypes == {BFLOAT16} else FLOAT32


def elementwise(op, x, y, dtype=None):
    return new_tile(op(values_of(x), values_of(y)), dtype or widest_dtype(x, y))
