"""`neuronxcc.nki.language`: memory, loops, and operations in NumPy's manner."""

import types

import numpy as np

from tests.neuron.kernels import launch, tensors
from tests.neuron.kernels.old import isa
from tests.neuron.kernels.old.tiles import LoopReduction, Tile, elementwise, maskable, new_tile

bfloat16 = tensors.BFLOAT16
float32 = tensors.FLOAT32
fp32 = types.SimpleNamespace(min=float(np.finfo(np.float32).min))

shared_hbm = tensors.SHARED_HBM
sbuf = tensors.SBUF
psum = tensors.PSUM
tile_size = types.SimpleNamespace(pmax=tensors.PARTITIONS)

program_ndim = launch.program_ndim
num_programs = launch.num_programs
program_id = launch.program_id

# The two differ in whether the compiler may reorder the iterations.
affine_range = range
sequential_range = range

mgrid = np.mgrid

# The kernels only pass these to `isa.activation`.
exp = np.exp
log = np.log


def nc(cores):
    """In a grid, `nc(2) * n` spreads 2n programs over the two physical cores of a logical one."""
    return cores


def par_dim(size):
    """Marks the axis of a shape that lies across the partitions."""
    assert size <= tensors.PARTITIONS, f"a core has no {size} partitions"
    return size


def ds(start, size):
    """Returns the slice of `size` elements from `start`."""
    return slice(start, start + size)


def ndarray(shape, dtype, *, buffer=sbuf):
    """Allocates an uninitialised tensor."""
    return launch.allocate(Tile, shape, dtype, buffer)


def full(shape, fill_value, dtype, *, buffer=sbuf, lazy_initialization=False):
    """Allocates a tensor that holds one value. `lazy_initialization` says when it is filled, and changes no result."""
    tile = ndarray(shape, dtype, buffer=buffer)
    tile.write(fill_value)
    return tile


def zeros(shape, dtype, *, buffer=sbuf, lazy_initialization=False):
    """Allocates a tensor of zeros."""
    return full(shape, 0, dtype, buffer=buffer, lazy_initialization=lazy_initialization)


def load(src, *, dtype=None):
    """Copies from HBM to a tile."""
    return new_tile(src.values, dtype or src.dtype)


def load_transpose2d(src, *, dtype=None):
    """Copies a matrix from HBM to a tile, and transposes it."""
    return new_tile(src.values.T, dtype or src.dtype)


def store(dst, value):
    """Copies a tile to HBM."""
    dst.write(value.values)


@maskable
def copy(src, *, dtype=None):
    """Copies a tile."""
    return new_tile(src.values, dtype or src.dtype)


@maskable
def add(x, y, *, dtype=None):
    """Returns `x + y`, broadcast."""
    return elementwise(np.add, x, y, dtype)


@maskable
def multiply(x, y, *, dtype=None):
    """Returns `x * y`, broadcast."""
    return elementwise(np.multiply, x, y, dtype)


def maximum(x, y):
    """Returns the larger of each pair of elements."""
    return elementwise(np.maximum, x, y)


def sum(x, axis, *, dtype=None):
    """Sums along a free axis."""
    return isa.tensor_reduce(np.add, x, (axis,), dtype=dtype)


def matmul(x, y, *, transpose_x=False):
    """Returns `x.T @ y`."""
    assert transpose_x, "x @ y is not implemented"
    return isa.nc_matmul(x, y)


@maskable
def loop_reduce(x, op, loop_indices, *, dtype=None):
    """`total[...] = loop_reduce(x, op, ...)` means `total = op(total, x)`. `loop_indices` is a hint to the compiler."""
    return LoopReduction(op, copy(x, dtype=dtype))
