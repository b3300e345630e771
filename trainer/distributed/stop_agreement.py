"""Lets ranks agree on the micro-batch before which they stop, with no collective and no wait until a stop is wanted.

Ranks whose micro-batches share collectives must all run the same number of them, or some would wait for ever. So a
thread on each rank watches one key in the job's store. A rank that is asked to stop sets that key. Each rank then
reports how many micro-batches it has begun, and begins no more until it hears the largest count of its lockstep group.
It runs up to that count, and stops.
"""

import contextlib
import threading
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from trainer.distributed.cpu_group import CpuGroup

_SHORTEST_POLL_S = 0.05
_POLLS_PER_S = 4000  # By all ranks together, because one thread on node 0 answers them all.


@dataclass(frozen=True)
class LockstepGroup:
    """Ranks that wait for each other inside a micro-batch."""

    index: int
    size: int


class StopAgreement:
    """One rank's part in the agreement. All ranks create it together, and call `may_begin` before each micro-batch."""

    def __init__(
        self, cpu_group: CpuGroup, lockstep: LockstepGroup, requested: Callable[[], bool], timeout: timedelta
    ) -> None:
        # A connection of its own, since waiting on the shared one would block NCCL's set-up. And keys of its own, since
        # a user's torchrun keeps its store across restarts.
        connection = dist.distributed_c10d._get_default_store().clone()  # type: ignore[attr-defined]
        connection.set_timeout(timeout)
        self._store: Any = dist.PrefixStore(f"stop-{cpu_group.broadcast(uuid.uuid4().hex)}", connection)
        self._lockstep, self._requested = lockstep, requested
        self._begun = 0
        self._limit: int | None = None
        self._lock, self._closed = threading.Lock(), threading.Event()
        poll_s = max(_SHORTEST_POLL_S, cpu_group.size / _POLLS_PER_S)
        self._watcher = threading.Thread(target=self._watch, args=[poll_s], name="stop watch", daemon=True)
        self._watcher.start()

    def may_begin(self) -> bool:
        """Whether to run another micro-batch. Once it is false, it stays so."""
        if self._requested():
            self._agree()
        with self._lock:
            if self._begun == self._limit:
                return False
            self._begun += 1
            return True

    def close(self, wait: bool) -> None:
        """Ends the watch. Give `wait` only once no rank will begin another micro-batch, and all of them are alive."""
        self._closed.set()
        if wait:
            self._watcher.join()
            if self._limit is None:
                self._report()  # A peer's thread may be waiting for this rank's count.

    def _watch(self, poll_s: float) -> None:
        with contextlib.suppress(dist.DistError):  # The store's node is gone, which the next collective will report.
            while self._limit is None and not self._closed.wait(poll_s):
                if self._requested() or self._store.check(["wanted"]):
                    self._agree()

    def _agree(self) -> None:
        with self._lock:
            if self._limit is None:
                self._store.set("wanted", "")
                self._report()
                self._limit = int(self._store.get(f"{self._lockstep.index}/limit"))

    def _report(self) -> None:
        counts, reports, limit = (f"{self._lockstep.index}/{name}" for name in ("counts", "reports", "limit"))
        self._store.append(counts, f"{self._begun} ")
        if self._store.add(reports, 1) == self._lockstep.size:  # The last to report does the arithmetic.
            self._store.set(limit, str(max(map(int, self._store.get(counts).split()))))
