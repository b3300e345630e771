"""Adds up the time that a thread spends on each of several things."""

import collections
import contextlib
import time
from collections.abc import Iterator


class Stopwatch(collections.defaultdict[str, float]):
    """Seconds by name. They only grow, so each reader subtracts what it has seen before."""

    def __init__(self) -> None:
        super().__init__(float)

    @contextlib.contextmanager
    def timing(self, name: str) -> Iterator[None]:
        began = time.perf_counter()
        try:
            yield
        finally:
            self[name] += time.perf_counter() - began


class Laps:
    """One reader's view of a stopwatch."""

    def __init__(self, stopwatch: Stopwatch) -> None:
        self._stopwatch = stopwatch
        self._seen = dict(stopwatch)

    def take(self) -> collections.defaultdict[str, float]:
        """Returns the seconds since the last call."""
        before = self._seen
        self._seen = dict(self._stopwatch)
        added = {name: total - before.get(name, 0) for name, total in self._seen.items()}
        return collections.defaultdict(float, added)
