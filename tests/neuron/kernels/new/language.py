"""`nki.language`: memory, and the names of the operations that instructions take."""

import inspect
import types

import numpy as np

from tests.neuron.kernels import launch, tensors

bfloat16 = tensors.BFLOAT16
float32 = tensors.FLOAT32

shared_hbm = tensors.SHARED_HBM
sbuf = tensors.SBUF
psum = tensors.PSUM
tile_size = types.SimpleNamespace(pmax=tensors.PARTITIONS, psum_fmax=tensors.PSUM_COLUMNS)

program_ndim = launch.program_ndim
num_programs = launch.num_programs
program_id = launch.program_id

# The kernels only pass these to instructions.
add = np.add
subtract = np.subtract
multiply = np.multiply
maximum = np.maximum
minimum = np.minimum
less = np.less
less_equal = np.less_equal
greater_equal = np.greater_equal
exp = np.exp
copy = np.positive

# The library puts these in tables, or compares with them. Using one raises an error.
hbm = "hbm"
private_hbm = "private_hbm"
float8_e4m3 = "float8_e4m3"
float8_e4m3fn = "float8_e4m3fn"
float8_e5m2 = "float8_e5m2"
silu = "silu"
gelu = "gelu"
gelu_apprx_tanh = "gelu_apprx_tanh"
gelu_apprx_sigmoid = "gelu_apprx_sigmoid"


class NKIObject:
    """The base of a kernel's own classes.

    Python's @dataclass makes a field only of an attribute that has an annotation. attention_cte 2.29 relies on NKI's
    compiler to need none: it declares `section_idx = None`, and calls `SectionParams(section_idx=...)`. So such an
    attribute gets an annotation here, before the decorator sees the class.
    """

    def __init_subclass__(cls):
        unset = [name for name, value in vars(cls).items() if value is None and not name.startswith("__")]
        annotations = inspect.get_annotations(cls)
        for name in unset:
            annotations.setdefault(name, object)
        cls.__annotations__ = annotations


def ds(start, size):
    """Returns the slice of `size` elements from `start`."""
    return slice(start, start + size)


def ndarray(shape, dtype, buffer=sbuf, address=None):
    """Allocates an uninitialised tensor. As in AWS's simulator, tensors do not overlap, whatever their `address`."""
    assert buffer == shared_hbm or shape[0] <= tensors.PARTITIONS, f"a core has no {shape[0]} partitions"
    return launch.allocate(tensors.Tensor, shape, dtype, buffer)
