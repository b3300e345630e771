"""AWS's attention kernels, ready to launch on torch tensors. Results come back on the device of the inputs.

    output, lse = flash_kernels().flash_fwd[batch, heads](...)
    output = bounds_kernels().attention_cte[lnc](...)

Our interpreters run the unmodified source. With TEST_KERNELS=simulator, AWS's simulator runs the installed kernels.
"""

import contextlib
import functools
import importlib
import sys
import types
from collections.abc import Callable
from dataclasses import dataclass

from tests.neuron.kernels import locations, new, old, simulator


@dataclass(frozen=True)
class FlashKernels:
    """What `neuronxcc.nki.kernels.attention` has, and the `nl.nc` that their grids take."""

    flash_fwd: Callable
    flash_attn_bwd: Callable
    FlashConfig: type
    nc: Callable


@dataclass(frozen=True)
class BoundsKernels:
    """The kernels of `nkilib.core.attention`, which take each token's bounds in place of a mask."""

    attention_cte: Callable
    attention_bwd: Callable


def flash_kernels():
    return _simulated_flash_kernels() if locations.uses_simulator() else _interpreted_flash_kernels()


def bounds_kernels():
    return _simulated_bounds_kernels() if locations.uses_simulator() else _interpreted_bounds_kernels()


@functools.cache
def _interpreted_flash_kernels():
    modules = {
        "neuronxcc": types.SimpleNamespace(nki=old),
        "neuronxcc.nki": old,
        "neuronxcc.nki.isa": old.isa,
        "neuronxcc.nki.language": old.language,
        "nki_samples": _package("nki_samples", locations.flash_package()),
    }
    with _in_place_of_the_imported(modules):
        attention = importlib.import_module("nki_samples.reference.attention")
    return FlashKernels(attention.flash_fwd, attention.flash_attn_bwd, attention.FlashConfig, old.language.nc)


@functools.cache
def _interpreted_bounds_kernels():
    modules = {
        "nki": new,
        "nki.isa": new.isa,
        "nki.language": new.language,
        "nkilib": _package("nkilib", locations.bounds_package()),
    }
    with _in_place_of_the_imported(modules):
        return _import_bounds_kernels()


def _simulated_flash_kernels():
    from neuronxcc.nki import language
    from neuronxcc.nki.kernels import attention

    forward = simulator.OldKernel(attention.flash_fwd)
    backward = simulator.OldKernel(attention.flash_attn_bwd)
    return FlashKernels(forward, backward, attention.FlashConfig, language.nc)


def _simulated_bounds_kernels():
    installed = _import_bounds_kernels()
    return BoundsKernels(simulator.NewKernel(installed.attention_cte), simulator.NewKernel(installed.attention_bwd))


def _import_bounds_kernels():
    forward = importlib.import_module("nkilib.core.attention.attention_cte")
    backward = importlib.import_module("nkilib.core.attention.attention_bwd")
    return BoundsKernels(forward.attention_cte, backward.attention_bwd)


def _package(name, folder):
    """Returns a package whose modules come from this folder, even if a stand-in is earlier on the path."""
    if folder is None:
        raise ModuleNotFoundError(f"AWS's {name} is not on the path. See tests/neuron/kernels/locations.py.")
    package = types.ModuleType(name)
    package.__path__ = [str(folder)]
    return package


@contextlib.contextmanager
def _in_place_of_the_imported(modules):
    """Imports inside the block get these modules. Afterwards their packages are as before, so no test sees them."""
    packages = {name.partition(".")[0] for name in modules}

    def take_out():
        names = [name for name in sys.modules if name.partition(".")[0] in packages]
        return {name: sys.modules.pop(name) for name in names}

    before = take_out()
    sys.modules.update(modules)
    try:
        yield
    finally:
        take_out()
        sys.modules.update(before)
