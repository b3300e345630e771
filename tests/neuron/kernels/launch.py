"""Launches a kernel over a grid. Its function runs once for each point, as a "program", and one after another."""

import contextvars
import functools
import itertools
from dataclasses import dataclass

import numpy as np
import torch

from tests.neuron.kernels.tensors import PSUM, SBUF, SHARED_HBM


@dataclass
class _Program:
    grid: tuple
    point: tuple
    shared_tensors: list  # One list for all the programs of a launch.
    shared_tensors_taken: int = 0


_running = contextvars.ContextVar("the running program")


class Kernel:
    """Launched as `kernel[grid](...)`, on torch tensors. It has the signature of its function."""

    def __init__(self, function, tensor_class):
        functools.update_wrapper(self, function)
        self._function = function
        self._tensor_class = tensor_class

    def __getitem__(self, grid):
        sizes = grid if isinstance(grid, tuple) else (grid,)
        return functools.partial(self._launch, sizes)

    def __call__(self, *arguments, **options):
        return self._launch((), *arguments, **options)

    def _launch(self, grid, *arguments, **options):
        given = [*arguments, *options.values()]
        [device] = {value.device for value in given if isinstance(value, torch.Tensor)}
        arguments = [self._to_kernel(value) for value in arguments]
        options = {name: self._to_kernel(value) for name, value in options.items()}

        shared_tensors = []
        for point in itertools.product(*map(range, grid)):
            _running.set(_Program(grid, point, shared_tensors))
            with np.errstate(all="ignore"):  # Masked scores overflow on purpose.
                results = self._function(*arguments, **options)

        if isinstance(results, tuple):
            return tuple(result.to_torch().to(device) for result in results)
        return results.to_torch().to(device)

    def _to_kernel(self, value):
        return self._tensor_class.from_torch(value) if isinstance(value, torch.Tensor) else value


def allocate(tensor_class, shape, dtype, buffer):
    """Returns an uninitialised tensor. In shared HBM, the n-th allocation of every program is the same tensor."""
    if buffer in (SBUF, PSUM):
        return tensor_class.uninitialised(shape, dtype, buffer)
    assert buffer == SHARED_HBM, f"{buffer} is not implemented"
    program = _running.get()
    number = program.shared_tensors_taken
    program.shared_tensors_taken += 1
    if number == len(program.shared_tensors):
        program.shared_tensors.append(tensor_class.uninitialised(shape, dtype, buffer))
    return program.shared_tensors[number]


def program_ndim():
    """Returns the number of the grid's axes."""
    return len(_running.get().grid)


def num_programs(axes):
    """Returns the grid's size along one axis."""
    return _running.get().grid[axes]


def program_id(axis):
    """Returns the running program's place along one axis of the grid."""
    return _running.get().point[axis]
