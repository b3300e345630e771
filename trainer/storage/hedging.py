"""Repeats the slowest requests, and takes the answer that comes first. The field calls these hedged requests.

A few of S3's answers take ten times as long as the rest, and a second request is seldom slow too.
"""

import collections
import statistics
import threading
import time
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, wait
from typing import TypeVar

from trainer.util.background import BackgroundPool

Answer = TypeVar("Answer")

_SLOW_FACTOR = 3  # A request is slow once it has taken this many times the median.
_SHORTEST_PATIENCE_S = 0.25
_FIRST_PATIENCE_S = 1.0  # Until there is a median.
_DURATIONS_KEPT = 64
_MOST_COPIES = 3
_MOST_THREADS = 1024  # More than all callers need, so that no request waits for a thread.
# Each request earns this share of a repeat, so a server that is slow for all requests gets hardly more of them.
_REPEATS_PER_REQUEST = 0.05
_MOST_SAVED_REPEATS = 10.0


class Hedger:
    """Makes requests of about one size, for any number of threads. They must be safe to make twice."""

    def __init__(self) -> None:
        self._durations_s: collections.deque[float] = collections.deque(maxlen=_DURATIONS_KEPT)
        self._saved_repeats = 1.0
        self._lock = threading.Lock()
        self._pool = BackgroundPool(_MOST_THREADS)

    def run(self, request: Callable[[], Answer]) -> Answer:
        """Returns the first answer, or raises the first error."""
        began = time.monotonic()
        patience_s = self._patience_s()
        copies = [self._pool.submit(request)]
        while True:
            done, _ = wait(copies, patience_s, return_when=FIRST_COMPLETED)
            if done:
                break
            if len(copies) < _MOST_COPIES and self._spend_a_repeat():
                copies.append(self._pool.submit(request))
        answer = done.pop().result()
        self._note_answer(time.monotonic() - began)
        return answer

    def _patience_s(self) -> float:
        with self._lock:
            if not self._durations_s:
                return _FIRST_PATIENCE_S
            return max(_SHORTEST_PATIENCE_S, _SLOW_FACTOR * statistics.median(self._durations_s))

    def _spend_a_repeat(self) -> bool:
        with self._lock:
            if self._saved_repeats < 1:
                return False
            self._saved_repeats -= 1
            return True

    def _note_answer(self, duration_s: float) -> None:
        with self._lock:
            self._durations_s.append(duration_s)
            self._saved_repeats = min(_MOST_SAVED_REPEATS, self._saved_repeats + _REPEATS_PER_REQUEST)
