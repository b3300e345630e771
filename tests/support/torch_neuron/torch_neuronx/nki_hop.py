"""Stands in for the way in which TorchNeuron launches an NKI kernel."""

import functools
import inspect

from torch_neuronx.utils import get_logical_neuron_cores


class wrap_nki:
    """Launched as `wrapped[(lnc,)](...)`. Like the real one, it silently drops a keyword that the kernel lacks."""

    def __init__(self, kernel):
        self.kernel = kernel

    def __getitem__(self, grid):
        assert grid == (int(get_logical_neuron_cores()),), f"a grid of {grid} does not compile for this device"
        return functools.partial(self._launch, grid)

    def _launch(self, grid, *tensors, **options):
        known = inspect.signature(self.kernel).parameters
        kernel = self.kernel[grid] if hasattr(self.kernel, "__getitem__") else self.kernel
        return kernel(*tensors, **{name: value for name, value in options.items() if name in known})
