"""Agreement between ranks over gloo. It never touches the device, so it compiles and stalls nothing there."""

import contextlib
import os
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from trainer.errors import TrainerError

T = TypeVar("T")


class CpuGroup:
    """A gloo group of all ranks. They must make the same calls in the same order, so each thread needs its own."""

    def __init__(self, timeout: timedelta) -> None:
        with silent_stdout():
            self.group = dist.new_group(backend="gloo", timeout=timeout)
        self.rank, self.size = dist.get_rank(), dist.get_world_size()

    def barrier(self) -> None:
        self.sum([0])

    def sum(self, values: Sequence[float]) -> list[float]:
        totals = torch.tensor(values, dtype=torch.float64, device="cpu")
        if self.size > 1:
            dist.all_reduce(totals, group=self.group)
        return totals.tolist()

    def broadcast(self, value: T, source: int = 0) -> T:
        box = [value]
        dist.broadcast_object_list(box, source, group=self.group, device=torch.device("cpu"))
        return box[0]

    def gather(self, value: T) -> list[T]:
        """Returns every rank's value, on every rank."""
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value, group=self.group)
        return values

    def on_first(self, work: Callable[[], T]) -> T:
        """Runs on rank 0. Every rank gets its result, or its error."""
        return _unwrap(self.broadcast(_attempt(work) if self.rank == 0 else (None, None)))

    def on_each(self, work: Callable[[], T]) -> list[T]:
        """Runs on every rank. Every rank gets all results, or the first error."""
        return [_unwrap(outcome) for outcome in self.gather(_attempt(work))]


@contextlib.contextmanager
def silent_stdout() -> Iterator[None]:
    """Discards all output to stdout. In torch 2.9, gloo's C++ code prints a line for each rank of each new group."""
    kept, nowhere = os.dup(1), os.open(os.devnull, os.O_WRONLY)
    os.dup2(nowhere, 1)
    try:
        yield
    finally:
        os.dup2(kept, 1)
        os.close(kept)
        os.close(nowhere)


def _attempt(work: Callable[[], Any]) -> tuple[Any, Exception | None]:
    try:
        return work(), None
    except (TrainerError, OSError) as error:
        return None, error


def _unwrap(outcome: tuple[Any, Exception | None]) -> Any:
    result, error = outcome
    if error:
        raise error
    return result
