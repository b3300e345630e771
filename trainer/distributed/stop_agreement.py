"""Lets ranks agree on where they stop, with no collective and no wait until a stop is wanted.

All ranks go through the same sequence of micro-batches and updates. Ranks whose micro-batches share collectives must
run the same number of them, and all ranks the same updates, or some would wait for ever. So a thread on each rank
watches one key in the job's store. A rank that is asked to stop sets that key. Each rank then reports how far it is,
and begins nothing more until it hears its limit. It runs up to that limit, and stops.
"""

import contextlib
import json
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import NamedTuple

import torch.distributed as dist

from trainer.distributed.cpu_group import CpuGroup, own_store, poll_interval_s


@dataclass(frozen=True)
class LockstepGroup:
    """Ranks that wait for each other inside a micro-batch."""

    index: int
    size: int


class StopAgreement:
    """One rank's part in the agreement. All ranks create it together, and ask it before each micro-batch and update.

    It watches for other ranks' stops within its `with` block.
    """

    def __init__(
        self, cpu_group: CpuGroup, lockstep: LockstepGroup, requested: Callable[[], bool], timeout: timedelta
    ) -> None:
        self._store = own_store(cpu_group, timeout)
        self._ranks = cpu_group.size
        self._lockstep = lockstep
        self._requested = requested
        self._is_wanted = False  # By any rank, as far as this one has heard.
        self._noticed_at: float | None = None
        # Places in the sequence: how much has been begun, and how much up to the last update and up to the next.
        self._begun = 0
        self._last_update = 0
        self._next_update = 0
        self._limit: int | None = None
        self._lock = threading.Lock()
        self._closed = threading.Event()
        self._watcher = threading.Thread(
            target=self._watch, args=[poll_interval_s(cpu_group)], name="stop watch", daemon=True
        )

    def __enter__(self) -> "StopAgreement":
        self._watcher.start()
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        self._closed.set()
        if error_type:  # Another rank may be dead, and the watcher would wait for it.
            return
        self._watcher.join()
        if self._limit is None:
            self._report()  # A peer's thread may be waiting for this rank's place.

    def noticed_at(self) -> float | None:
        """Returns when this rank learnt of a stop, by `time.monotonic`, if it has."""
        if self._noticed_at is None and (self._is_wanted or self._requested()):
            self._noticed_at = time.monotonic()
        return self._noticed_at

    def expect_update(self, micro_batches: int) -> None:
        """Announces a step. It is finished in spite of a stop once all ranks have begun its last micro-batch."""
        with self._lock:
            self._next_update = self._begun + micro_batches + 1

    def may_begin(self, update: bool = False) -> bool:
        """Whether to run another micro-batch, or the update. Once it is false, it stays so."""
        if self._requested():
            self._agree()
        with self._lock:
            if self._begun == self._limit:
                return False
            self._begun += 1
            if update:
                self._last_update = self._begun
            return True

    def _watch(self, poll_s: float) -> None:
        with contextlib.suppress(dist.DistError):  # The store's node is gone, which the next collective will report.
            while self._limit is None and not self._closed.wait(poll_s):
                if self._requested() or self._store.check(["wanted"]):
                    self._agree()

    def _agree(self) -> None:
        with self._lock:
            if self._limit is None:
                self._is_wanted = True
                self.noticed_at()
                self._store.set("wanted", "")
                self._report()
                self._limit = json.loads(self._store.get("limits"))[str(self._lockstep.index)]

    def _report(self) -> None:
        self._store.append("places", f"{self._lockstep.index} {self._begun} {self._last_update} {self._next_update}\n")
        if self._store.add("reports", 1) == self._ranks:  # The last to report does the arithmetic.
            places = [_Place(*map(int, line.split())) for line in self._store.get("places").splitlines()]
            self._store.set("limits", json.dumps(_limits(places)))


class _Place(NamedTuple):
    """Where one rank stood in the sequence when it heard of the stop."""

    lockstep_index: int
    begun: int
    last_update: int
    next_update: int


def _limits(places: list[_Place]) -> dict[int, int]:
    """Returns how far each lockstep group has to run: as far as its furthest rank, and to any update that has begun."""
    last_update = max(place.last_update for place in places)
    next_update = max(place.next_update for place in places)
    limits: dict[int, int] = {}
    for place in places:
        limits[place.lockstep_index] = max(limits.get(place.lockstep_index, last_update), place.begun)
    only_the_update_is_left = min(limits.values()) == next_update - 1
    if only_the_update_is_left:
        return {index: max(limit, next_update) for index, limit in limits.items()}
    return limits
