"""`neuronxcc.nki.isa`: the instructions of a core's engines."""

import enum

import numpy as np

from tests.neuron.kernels.old.tiles import maskable, new_tile, widest_dtype
from tests.neuron.kernels.tensors import FLOAT32, matrix_product, values_of

nc_version = enum.IntEnum("nc_version", {"gen2": 2, "gen3": 3})
_REDUCTIONS = {np.add: np.sum, np.max: np.max}


def get_nc_version():
    """Returns trn1's generation. On trn2 the kernels transpose V with another instruction, to the same values."""
    return nc_version.gen2


@maskable
def nc_matmul(stationary, moving):
    """Returns `stationary.T @ moving`, in float32."""
    return new_tile(matrix_product(stationary, moving), FLOAT32)


@maskable
def nc_transpose(data):
    """Swaps the partition axis and the free axis."""
    return new_tile(data.values.T, data.dtype)


@maskable
def affine_select(pred, on_true_tile, on_false_value, *, dtype=None):
    """Keeps the tile's elements where `pred` holds, and puts the scalar elsewhere."""
    selected = np.where(pred, on_true_tile.values, values_of(on_false_value))
    return new_tile(selected, dtype or on_true_tile.dtype)


def tensor_reduce(op, data, axis, *, dtype=None, negate=False):
    """Reduces each partition to one value."""
    assert axis == (1,), f"axis={axis} is not implemented"
    reduced = _REDUCTIONS[op](data.values, axis=1, keepdims=True)
    return new_tile(-reduced if negate else reduced, dtype or data.dtype)


@maskable
def activation(op, data, *, bias, scale=1.0):
    """Returns `op(data * scale + bias)`. The bias has one value for each partition."""
    return new_tile(_activated(op, data, bias, scale), data.dtype)


def activation_reduce(op, data, *, reduce_op, reduce_res, bias, scale=1.0, dtype=None):
    """As `activation`, and writes each partition's sum to `reduce_res`. The sum is of the values before rounding."""
    assert reduce_op.__name__ == "add", "the engine can only sum"
    activated = _activated(op, data, bias, scale)
    reduce_res.write(activated.sum(axis=1, keepdims=True))
    return new_tile(activated, dtype or data.dtype)


@maskable
def scalar_tensor_tensor(*, data, op0, operand0, op1, operand1):
    """Returns `(data op0 operand0) op1 operand1`."""
    first = op0(data.values, values_of(operand0))
    second = op1(first, operand1.values)
    return new_tile(second, widest_dtype(data, operand0, operand1))


def _activated(op, data, bias, scale):
    assert bias.shape == (data.shape[0], 1), f"a bias of {bias.shape} does not fit {data.shape}"
    return op(data.values * values_of(scale) + bias.values)
