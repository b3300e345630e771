"""Puts a task's requests into samples of the run's own length, so that scoring needs no other shapes than training."""

from dataclasses import dataclass

import numpy as np

from trainer.data.packing import pack
from trainer.tasks.task import Task


@dataclass(frozen=True)
class RequestSamples:
    """Says which of a task's requests each sample holds."""

    requests: np.ndarray  # Their numbers, sample by sample.
    bounds: np.ndarray  # Where each sample's begin among those, and where the last end.

    @classmethod
    def of(cls, task: Task, seq_len: int, packed: bool) -> "RequestSamples":
        """Without a document mask nothing is `packed`, and each request has a sample to itself."""
        count = len(task.request_lengths)
        if not packed:
            return cls(np.arange(count), np.arange(count + 1))
        input_lengths = np.minimum(task.request_lengths - 1, seq_len)  # A request's last id is only a label.
        requests, counts = pack(input_lengths, seq_len)
        return cls(requests, np.cumsum([0, *counts]))

    def __len__(self) -> int:
        return len(self.bounds) - 1

    def __getitem__(self, index: int) -> np.ndarray:
        return self.requests[self.bounds[index] : self.bounds[index + 1]]
