"""Agreement between ranks over gloo. It never touches the device, so it compiles and stalls nothing there."""

import contextlib
import os
import uuid
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist

from trainer.errors import TrainerError

T = TypeVar("T")
U = TypeVar("U")
_SHORTEST_POLL_S = 0.05
_POLLS_PER_S = 4000
_KEPT_UNTIL_EXIT: list[Any] = []


class CpuGroup:
    """A gloo group of all ranks. They must make the same calls in the same order, so each thread needs its own."""

    def __init__(self, timeout: timedelta) -> None:
        with silent_stdout():
            self.group = dist.new_group(backend="gloo", timeout=timeout)
        self.rank = dist.get_rank()
        self.size = dist.get_world_size()

    def barrier(self) -> None:
        self.sum([0])

    def final_barrier(self) -> None:
        """Waits for all ranks just before the process exits.

        It keeps the collective alive, so that gloo's thread is not the one to free its tensor. That would need
        Python's lock, and a thread that still waits for the lock when Python shuts down aborts the process.
        """
        if self.size > 1:
            work = dist.all_reduce(torch.zeros(1, device="cpu"), group=self.group, async_op=True)
            work.wait()
            _KEPT_UNTIL_EXIT.append(work)

    def sum(self, values: Sequence[float]) -> list[float]:
        return self.start_sum(values)()

    def start_sum(self, values: Sequence[float]) -> Callable[[], list[float]]:
        """Starts a sum in the background. The function that it returns waits for the result."""
        totals = torch.tensor(values, dtype=torch.float64, device="cpu")
        work = dist.all_reduce(totals, group=self.group, async_op=True) if self.size > 1 else None

        def result() -> list[float]:
            if work:
                work.wait()
            return totals.tolist()

        return result

    def sum_in_place(self, values: np.ndarray) -> None:
        if self.size > 1:
            dist.all_reduce(torch.from_numpy(values), group=self.group)

    def broadcast(self, value: T, source: int = 0) -> T:
        box = [value]
        if self.size > 1:
            dist.broadcast_object_list(box, source, group=self.group, device=torch.device("cpu"))
        return box[0]

    def share(self, value: T, ranks: Sequence[int]) -> T:
        """Sends the value of the first of these ranks to the others. Only they call it.

        Each rank that has the value passes it on, so 32 ranks take 5 rounds.
        """
        box = [value]
        place = ranks.index(self.rank)
        holders = 1
        while holders < len(ranks):
            if place + holders < len(ranks) and place < holders:
                dist.send_object_list(box, ranks[place + holders], group=self.group, device=torch.device("cpu"))
            elif holders <= place < 2 * holders:
                dist.recv_object_list(box, ranks[place - holders], group=self.group, device=torch.device("cpu"))
            holders *= 2
        return box[0]

    def gather(self, value: T) -> list[T]:
        """Returns every rank's value, on every rank."""
        return self.on_each(lambda: value)

    def on_first(self, work: Callable[[], T]) -> T:
        """Runs on rank 0. Every rank gets its result, or its error."""
        outcome = _attempt(work) if self.rank == 0 else (None, None)
        return _unwrap(self.broadcast(outcome))

    def on_each(self, work: Callable[[], T]) -> list[T]:
        """Runs on every rank. Every rank gets all results, or the first error."""
        return self.collect(work, list)

    def collect(self, work: Callable[[], T], combine: Callable[[list[T]], U]) -> U:
        """Runs `work` on every rank, and `combine` on rank 0. Every rank gets that result, or the first error."""
        outcomes = [_attempt(work)] * self.size
        if self.size > 1:
            dist.gather_object(outcomes[0], outcomes if self.rank == 0 else None, 0, group=self.group)
        return self.on_first(lambda: combine([_unwrap(outcome) for outcome in outcomes]))


def own_store(cpu_group: CpuGroup, timeout: timedelta) -> Any:
    """Returns new keys in the job's key-value store. All ranks call it."""
    # A connection of its own, since waiting on the shared one would block NCCL's set-up. And keys of its own, since
    # a user's torchrun keeps its store across restarts.
    connection = dist.distributed_c10d._get_default_store().clone()  # type: ignore[attr-defined]
    connection.set_timeout(timeout)
    return dist.PrefixStore(cpu_group.broadcast(uuid.uuid4().hex), connection)


def poll_interval_s(cpu_group: CpuGroup) -> float:
    """Returns how often each rank may ask the store, because one thread on node 0 answers them all."""
    return max(_SHORTEST_POLL_S, cpu_group.size / _POLLS_PER_S)


@contextlib.contextmanager
def silent_stdout() -> Iterator[None]:
    """Discards all output to stdout. In torch 2.9, gloo's C++ code prints a line for each rank of each new group."""
    kept = os.dup(1)
    nowhere = os.open(os.devnull, os.O_WRONLY)
    os.dup2(nowhere, 1)
    try:
        yield
    finally:
        os.dup2(kept, 1)
        os.close(kept)
        os.close(nowhere)


def _attempt(work: Callable[[], Any]) -> tuple[Any, Exception | None]:
    """Returns a result and an error. Other ranks unpickle them, so they travel as a plain tuple."""
    try:
        return work(), None
    except (TrainerError, OSError) as error:
        return None, error


def _unwrap(outcome: tuple[Any, Exception | None]) -> Any:
    result, error = outcome
    if error:
        raise error
    return result
