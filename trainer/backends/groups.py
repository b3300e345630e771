"""A rank's place among the others: its device, and the process groups that it belongs to."""

import os
from abc import ABC, abstractmethod
from datetime import timedelta
from typing import TYPE_CHECKING

import torch

from trainer.distributed.cpu_group import CpuGroup
from trainer.job import Job
from trainer.job.workload import Workload
from trainer.util.stopwatch import Stopwatch

if TYPE_CHECKING:
    from trainer.backends.base import Backend

_LONGEST_TIMEOUT_S = 2_000_000  # 23 days. Parts of torch count milliseconds in 32 bits.


class RankGroups(ABC):
    """A rank's device and process groups.

    All ranks make theirs together, once. They are the same in every phase, and outlast a rollback.
    """

    dp_rank: int  # The number of this rank's copy of the model.
    replica: int  # Replicas meet only in the update, so they can drift apart within a step.

    def __init__(self, job: Job, device: torch.device) -> None:
        """Joins the CPU group. The default process group must exist."""
        self.layout = job.layout
        self.device = device
        self.cpu_group = CpuGroup(collective_timeout(job))

    @abstractmethod
    def build_backend(self, workload: Workload, clock: Stopwatch) -> "Backend":
        """Allocates this rank's part of the model and optimizer. `clock` gets the time that it waits for the device."""


def local_rank() -> int:
    return int(os.environ["LOCAL_RANK"])


def collective_timeout(job: Job) -> timedelta:
    """Returns how long a collective may wait. It is a backstop: the entrypoint notices a hang sooner."""
    seconds = max(job.config.run.compile_timeout_s, job.config.run.hang_timeout_s) + 60
    return timedelta(seconds=min(seconds, _LONGEST_TIMEOUT_S))
