"""Lets ranks agree on where they stop, with no collective and no wait until a stop is wanted.

All ranks go through the same sequence of micro-batches and updates. Ranks that share a collective must all reach it,
or some would wait for ever. Three kinds of group share them:

- A copy of the model is the tp x cp x pp ranks that work on the same samples. They share every micro-batch.
- The copies in one replica share the micro-batches in which FSDP gathers the weights or sums the gradients.
- All ranks share the updates.

So a thread on each rank watches one key in the job's store. A rank that is asked to stop sets that key. Each rank then
reports how far it is, and begins nothing more until it hears its limit. It runs up to that limit, and stops.
"""

import contextlib
import json
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from datetime import timedelta
from typing import NamedTuple

import torch.distributed as dist

from trainer.distributed.cpu_group import CpuGroup, own_store, poll_interval_s


class StopAgreement:
    """One rank's part in the agreement. All ranks create it together, and ask it before each micro-batch and update.

    It watches for other ranks' stops within its `with` block. `model_copy` and `replica` number this rank's groups.
    """

    def __init__(
        self, cpu_group: CpuGroup, requested: Callable[[], bool], timeout: timedelta, *, model_copy: int, replica: int
    ) -> None:
        self._store = own_store(cpu_group, timeout)
        self._ranks = cpu_group.size
        self._model_copy = model_copy
        self._replica = replica
        self._requested = requested
        self._is_wanted = False  # By any rank, as far as this one has heard.
        self._noticed_at: float | None = None
        # Places in the sequence, each as a count of the micro-batches and updates up to there.
        self._begun = 0
        self._last_meeting = 0  # Of the replica's copies.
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

    def may_begin(self, update: bool = False, copies_meet: bool = True) -> bool:
        """Whether to run another micro-batch, or the update. Once it is false, it stays so.

        `copies_meet` is false for a micro-batch that has no collective between the copies in a replica.
        """
        if self._requested():
            self._agree()
        with self._lock:
            if self._begun == self._limit:
                return False
            self._begun += 1
            if copies_meet:
                self._last_meeting = self._begun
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
                self._limit = json.loads(self._store.get("limits"))[str(self._model_copy)]

    def _report(self) -> None:
        place = _Place(
            model_copy=self._model_copy,
            replica=self._replica,
            begun=self._begun,
            last_meeting=self._last_meeting,
            last_update=self._last_update,
            next_update=self._next_update,
        )
        self._store.append("places", json.dumps(place) + "\n")
        if self._store.add("reports", 1) == self._ranks:  # The last to report does the arithmetic.
            places = [_Place(*json.loads(line)) for line in self._store.get("places").splitlines()]
            self._store.set("limits", json.dumps(_limits(places)))


class _Place(NamedTuple):
    """Where one rank stood in the sequence when it heard of the stop."""

    model_copy: int
    replica: int
    begun: int
    last_meeting: int
    last_update: int
    next_update: int


def _limits(places: list[_Place]) -> dict[int, int]:
    """Returns how far each copy of the model has to run.

    That is as far as its furthest rank, and through any meeting of its replica or any update that a rank has begun.
    """
    last_update = max(place.last_update for place in places)
    next_update = max(place.next_update for place in places)
    last_meetings: dict[int, int] = defaultdict(int)  # By replica.
    for place in places:
        last_meetings[place.replica] = max(last_meetings[place.replica], place.last_meeting)

    limits: dict[int, int] = defaultdict(int)
    for place in places:
        needed = max(place.begun, last_meetings[place.replica], last_update)
        limits[place.model_copy] = max(limits[place.model_copy], needed)
    only_the_update_is_left = min(limits.values()) == next_update - 1
    if only_the_update_is_left:
        return {model_copy: max(limit, next_update) for model_copy, limit in limits.items()}
    return limits
