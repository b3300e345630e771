"""`nki.isa`: the instructions of a core's engines. `engine` picks the one that does the work, and changes no value."""

import enum

import numpy as np

from tests.neuron.kernels.tensors import FLOAT32, PSUM, SBUF, Tensor, matrix_product, values_of

nc_version = enum.IntEnum("nc_version", {"gen3": 3, "gen4": 4})
reduce_cmd = enum.Enum("reduce_cmd", ["reset_reduce"])  # A reduction starts afresh. No other command is implemented.
scalar_engine = "scalar"

_DMA_PERMUTATIONS = {2: (1, 0), 3: (2, 1, 0), 4: (3, 1, 2, 0)}


def get_nc_version():
    """Returns trn2's generation."""
    return nc_version.gen3


def memset(dst, value):
    """Fills a tile with a scalar."""
    dst.write(value)


def iota(dst, pattern, offset=0, channel_multiplier=0):
    """Writes `offset + partition * channel_multiplier + column * step`, where `pattern` is [[step, columns]]."""
    dst.write(_affine_values(dst, pattern, offset, channel_multiplier))


def dma_copy(dst, src):
    """Copies between HBM and a tile."""
    dst.write(src.values)


def dma_transpose(dst, src):
    """Copies, and swaps the first axis and the last."""
    permutation = _DMA_PERMUTATIONS[len(src.shape)]
    dst.write(src.values.transpose(permutation))


def tensor_copy(dst, src, engine=None):
    """Copies a tile."""
    dst.write(src.values)


def nc_transpose(dst, data):
    """Swaps the partition axis and the free axis."""
    dst.write(data.values.T)


def nc_matmul(dst, stationary, moving):
    """Computes `stationary.T @ moving`. The first write to a PSUM tile replaces its values, and later ones add."""
    assert (dst.buffer, stationary.buffer, moving.buffer) == (PSUM, SBUF, SBUF), "it reads SBUF and writes PSUM"
    assert (stationary.dtype == FLOAT32) == (moving.dtype == FLOAT32), "float32 multiplies only with float32"
    product = matrix_product(stationary, moving)
    if dst.allocation.is_written:
        product += dst.values
    dst.write(product)


def reciprocal(dst, data):
    """Computes `1 / data`."""
    dst.write(1 / data.values)


def tensor_tensor(dst, data1, data2, op):
    """Computes `data1 op data2`, for tiles of one shape."""
    assert data1.shape == data2.shape, f"{data1.shape} and {data2.shape} differ"
    dst.write(op(data1.values, data2.values))


def tensor_scalar(dst, data, op0, operand0, op1=None, operand1=None):
    """Computes `data op0 operand0`, and then `op1 operand1` if they are given."""
    result = op0(data.values, _per_partition(operand0))
    if op1 is not None:
        result = op1(result, _per_partition(operand1))
    dst.write(result)


def tensor_scalar_reduce(dst, data, op0, operand0, reduce_op, reduce_res):
    """Computes `data op0 operand0`, and reduces each partition of that into `reduce_res`."""
    result = op0(data.values, _per_partition(operand0))
    dst.write(result)
    reduce_res.write(_reduced(reduce_op, result))


def scalar_tensor_tensor(dst, data, op0, operand0, op1, operand1):
    """Computes `(data op0 operand0) op1 operand1`, where `operand1` has the shape of `data`."""
    assert data.shape == operand1.shape, f"{data.shape} and {operand1.shape} differ"
    first = op0(data.values, _per_partition(operand0))
    dst.write(op1(first, operand1.values))


def tensor_reduce(dst, op, data, axis, negate=False):
    """Reduces each partition to one value."""
    assert axis == 1, f"axis={axis} is not implemented"
    reduced = _reduced(op, data.values)
    dst.write(-reduced if negate else reduced)


def activation(dst, op, data, bias, scale=1.0):
    """Computes `op(data * scale + bias)`."""
    dst.write(_activated(op, data, bias, scale))


def activation_reduce(dst, op, data, reduce_op, reduce_res, bias, scale=1.0):
    """As `activation`, and writes each partition's sum to `reduce_res`. The sum is of the values before rounding."""
    assert reduce_op is np.add, "the engine can only sum"
    activated = _activated(op, data, bias, scale)
    dst.write(activated)
    reduce_res.write(_reduced(reduce_op, activated))


def affine_select(dst, pattern, channel_multiplier, on_true_tile, on_false_value, cmp_op, offset=0):
    """Keeps the tile's elements where `cmp_op(what iota would write, 0)` holds, and puts the scalar elsewhere."""
    keep = cmp_op(_affine_values(dst, pattern, offset, channel_multiplier), 0)
    dst.write(np.where(keep, on_true_tile.values, values_of(on_false_value)))


def range_select(
    dst,
    on_true_tile,
    comp_op0,
    comp_op1,
    bound0,
    bound1,
    *,
    on_false_value,
    reduce_cmd=reduce_cmd.reset_reduce,
    reduce_res=None,
    reduce_op=np.maximum,
    range_start=0,
):
    """Keeps the tile's elements whose `range_start + column` passes both comparisons with the partition's bounds.

    It puts the scalar elsewhere, and reduces each partition into `reduce_res` if that is given.
    """
    assert bound0.dtype == bound1.dtype == FLOAT32, "the bounds have to be float32"
    positions = range_start + np.arange(on_true_tile.shape[1], dtype=np.float32)
    passes_first = comp_op0(positions, _per_partition(bound0))
    passes_second = comp_op1(positions, _per_partition(bound1))
    selected = np.where(passes_first & passes_second, on_true_tile.values, values_of(on_false_value))
    dst.write(selected)
    if reduce_res is not None:
        reduce_res.write(_reduced(reduce_op, selected))


def _per_partition(operand):
    """Returns the values of an operand that has to be a scalar, or a tile with one value for each partition."""
    assert not isinstance(operand, Tensor) or operand.shape[1:] == (1,), f"{operand.shape} is not one column"
    return values_of(operand)


def _reduced(op, values):
    return op.reduce(values, axis=1, keepdims=True)


def _activated(op, data, bias, scale):
    return op(data.values * _per_partition(scale) + _per_partition(bias))


def _affine_values(dst, pattern, offset, channel_multiplier):
    [(step, columns)] = pattern
    by_partition = channel_multiplier * np.arange(dst.shape[0])
    by_column = step * np.arange(columns)
    return offset + by_partition[:, None] + by_column
