"""Work of some ranks that can take hours, such as fetching data, while the others wait."""

import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar

from trainer.distributed.cpu_group import CpuGroup, own_store, poll_interval_s
from trainer.errors import OutageError

T = TypeVar("T")
_REPORT_EVERY_S = 0.5


class _AbandonedError(Exception):
    """Ends a rank's work, because another's has failed."""


def wait_for_all(
    cpu_group: CpuGroup, work: Callable[[Callable[[], None]], T], beat: Callable[[], None], timeout: timedelta
) -> T:
    """Runs `work` on every rank, and returns this rank's result once all are done. All get the first error.

    The work calls its argument as it gets on. That makes every rank `beat`, so no node takes the wait for a hang, and
    no collective is under way that could time out.
    """
    store = own_store(cpu_group, timeout)
    results = []
    reported_at = 0.0

    def on_progress() -> None:
        nonlocal reported_at
        if time.monotonic() - reported_at > _REPORT_EVERY_S:
            reported_at = time.monotonic()
            store.add("progress", 1)
            beat()
            if store.check(["failed"]):
                raise _AbandonedError

    def work_and_wait() -> None:
        try:
            results.append(work(on_progress))
        except _AbandonedError:
            pass
        except Exception:
            store.set("failed", "")
            raise
        finally:
            store.add("done", 1)
        _wait_for_the_others(cpu_group, store, beat, timeout.total_seconds())

    cpu_group.on_each(work_and_wait)
    return results[0]


def _wait_for_the_others(cpu_group: CpuGroup, store: Any, beat: Callable[[], None], timeout_s: float) -> None:
    """Returns once all ranks are done, and beats whenever any of them has got on."""
    seen = 0
    seen_at = time.monotonic()
    pause_s = poll_interval_s(cpu_group) / 4
    longest_pause_s = 2 * poll_interval_s(cpu_group)
    while store.add("done", 0) < cpu_group.size:
        pause_s = min(2 * pause_s, longest_pause_s)
        time.sleep(pause_s)
        progress = store.add("progress", 0)
        if progress > seen:
            seen = progress
            seen_at = time.monotonic()
            beat()
        elif time.monotonic() - seen_at > timeout_s:
            raise OutageError(f"Another node's fetch has stood still for {timeout_s:g} s.")
