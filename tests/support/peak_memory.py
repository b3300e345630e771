"""Measures the most bytes that a rank's tensors take at once in a step's micro-batches, beyond those from before."""

import os
import weakref
from pathlib import Path

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from trainer.backends.pipeline import Pipeline
from trainer.backends.runner import MicroBatchRunner


class PeakMemory(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.alive, self.peak, self.largest = {}, 0, 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        results = function(*args, **kwargs or {})
        given = {id(storage) for storage in _storages((args, kwargs))}
        for storage in _storages(results):
            if id(storage) not in given and id(storage) not in self.alive:
                self.alive[id(storage)] = storage.nbytes()
                self.largest = max(self.largest, storage.nbytes())
                weakref.finalize(storage, self.alive.pop, id(storage))
        self.peak = max(self.peak, sum(list(self.alive.values())))
        return results


def _storages(values):
    return [
        value.untyped_storage() for value in tree_leaves(values) if type(value) in (torch.Tensor, torch.nn.Parameter)
    ]


def record():
    """Writes each step's peak to the file peak-RANK."""
    for schedule in (MicroBatchRunner, Pipeline):

        def train(self, work, original=schedule.train):
            with PeakMemory() as memory:
                loss = original(self, work)
            Path(f"peak-{os.environ['RANK']}").write_text(str(memory.peak))
            return loss

        schedule.train = train


def recorded():
    """Returns the peaks by rank, and forgets them."""
    paths = sorted(Path().glob("peak-*"))
    peaks = [int(path.read_text()) for path in paths]
    for path in paths:
        path.unlink()
    return peaks
