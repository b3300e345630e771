"""Launches AWS's installed kernels in AWS's own simulators, which come with its compiler and need no device.

This is written from AWS's documentation. The simulators take and return NumPy arrays.
"""

import functools

import numpy as np
import torch


class _SimulatedKernel:
    """Launched as `kernel[grid](...)`, on torch tensors. It has the signature of AWS's kernel."""

    def __init__(self, kernel):
        self._kernel = kernel
        self.__wrapped__ = getattr(kernel, "func", kernel)  # For inspect.signature.

    def __getitem__(self, grid):
        return functools.partial(self._launch, self._kernel[grid])

    def __call__(self, *arguments, **options):
        return self._launch(self._kernel, *arguments, **options)

    def _launch(self, kernel, *arguments, **options):
        given = [*arguments, *options.values()]
        [device] = {value.device for value in given if isinstance(value, torch.Tensor)}
        arguments = [self._to_numpy(value) for value in arguments]
        options = {name: self._to_numpy(value) for name, value in options.items()}
        results = self._simulate(kernel, arguments, options)
        if isinstance(results, np.ndarray):
            return self._to_torch(results).to(device)
        return tuple(self._to_torch(result).to(device) for result in results)

    def _to_numpy(self, value):
        if not isinstance(value, torch.Tensor):
            return value
        tensor = value.detach().cpu().contiguous()
        if tensor.dtype == torch.bfloat16:
            return self._to_bfloat16(tensor.float().numpy())
        return tensor.numpy()

    def _to_torch(self, array):
        if array.itemsize == 2:
            return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
        return torch.from_numpy(array)


class OldKernel(_SimulatedKernel):
    def _simulate(self, kernel, arguments, options):
        from neuronxcc import nki

        return nki.simulate_kernel(kernel, *arguments, **options)

    def _to_bfloat16(self, array):
        from neuronxcc.nki import language

        return language.static_cast(array, language.bfloat16)


class NewKernel(_SimulatedKernel):
    """Set NKI_PRECISE_FP=1. Without it the simulator keeps bfloat16 values in float32."""

    def __getitem__(self, grid):
        [lnc] = grid if isinstance(grid, tuple) else (grid,)
        return super().__getitem__(lnc)

    def _simulate(self, kernel, arguments, options):
        import nki

        return nki.simulate(kernel)(*arguments, **options)

    def _to_bfloat16(self, array):
        import ml_dtypes

        return array.astype(ml_dtypes.bfloat16)
