"""A kernel's tensors, as both interpreters hold them: in float32 arrays, rounded to their dtype at each write."""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.lib.stride_tricks import as_strided

BFLOAT16 = "bfloat16"
FLOAT32 = "float32"

SHARED_HBM = "shared_hbm"  # The device's memory, which holds a kernel's arguments and results.
SBUF = "sbuf"  # A core's working memory. A tile's first axis lies across its partitions, and the others are "free".
PSUM = "psum"  # The memory in which a core sums matrix products.

PARTITIONS = 128
PSUM_COLUMNS = 512


@dataclass
class Allocation:
    """The memory behind a tensor and all its views."""

    values: np.ndarray
    buffer: str
    is_written: bool = False


class Tensor:
    def __init__(self, values, dtype, allocation):
        self.values = values
        self.dtype = dtype
        self.allocation = allocation

    @classmethod
    def holding(cls, values, dtype, buffer):
        """Takes over a float32 array whose values are already rounded."""
        dtype_name = dtype if isinstance(dtype, str) else np.dtype(dtype).name
        return cls(values, dtype_name, Allocation(values, buffer))

    @classmethod
    def uninitialised(cls, shape, dtype, buffer):
        """Holds NaN, so that a value which is read before it is written shows in the kernel's results."""
        return cls.holding(np.full(shape, np.nan, np.float32), dtype, buffer)

    @classmethod
    def from_torch(cls, tensor):
        values = tensor.detach().cpu().float().numpy().copy()
        return cls.holding(values, str(tensor.dtype).removeprefix("torch."), SHARED_HBM)

    def to_torch(self):
        return torch.from_numpy(self.values).to(getattr(torch, self.dtype))

    @property
    def shape(self):
        return self.values.shape

    @property
    def buffer(self):
        return self.allocation.buffer

    def __getitem__(self, index):
        """Returns a view. One column of a tile keeps its free axis, as [partitions, 1]."""
        values = self.values[index]
        if values.ndim == 1 and self.buffer != SHARED_HBM:
            values = values[:, None]
        return self._view(values)

    def reshape(self, shape):
        return self._view(self.values.reshape(shape))

    def ap(self, pattern, offset=0, dtype=None):
        """Returns the view of an access pattern: a [step, count] for each axis, over the flat values from `offset`."""
        assert dtype in (None, self.dtype), f"reading {self.dtype} as {dtype} is not implemented"
        assert self.values.size == self.allocation.values.size, "a pattern over a slice is not implemented"
        flat = self.allocation.values.reshape(-1)
        last = offset + sum(step * (count - 1) for step, count in pattern)
        assert 0 <= offset <= last < flat.size, f"{pattern} from {offset} leaves a tensor of {self.shape}"
        counts = [count for _, count in pattern]
        steps_bytes = [step * flat.itemsize for step, _ in pattern]
        return self._view(as_strided(flat[offset:], counts, steps_bytes))

    def write(self, values):
        """Stores a scalar, or an array of this tensor's shape. Nothing else is broadcast."""
        assert np.shape(values) in ((), self.shape), f"{np.shape(values)} does not fit a tensor of {self.shape}"
        self.values[...] = rounded(values, self.dtype)
        self.allocation.is_written = True

    def _view(self, values):
        assert np.may_share_memory(values, self.values), "a view has to lie within its tensor"
        return type(self)(values, self.dtype, self.allocation)


def rounded(values, dtype):
    """Returns the nearest values that the dtype has, as float32. A tie goes to the even one."""
    values = np.asarray(values, np.float32)
    if dtype == FLOAT32:
        return values
    assert dtype == BFLOAT16, f"{dtype} is not implemented"
    return torch.from_numpy(values).bfloat16().float().numpy()


def values_of(operand):
    """Returns a tile's or a scalar's values. A core's engines compute in float32, whatever the operands' dtypes."""
    if isinstance(operand, Tensor):
        return operand.values
    assert isinstance(operand, int | float), f"{operand!r} is neither a tile nor a scalar"
    return np.float32(operand)


def matrix_product(stationary, moving):
    """Returns `stationary.T @ moving`, for tiles that the tensor engine takes."""
    depth, rows = stationary.shape
    _, columns = moving.shape
    fits = depth <= PARTITIONS and rows <= PARTITIONS and columns <= PSUM_COLUMNS
    assert fits, f"{stationary.shape} and {moving.shape} are too large for the tensor engine"
    return stationary.values.T @ moving.values
