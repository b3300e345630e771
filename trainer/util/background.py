"""Work in threads that do not keep the process from ending.

Python waits for a ThreadPoolExecutor's threads at exit, so a request to a server that is out would delay a stop.
"""

import collections
import functools
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from typing import Any, TypeVar

from trainer.util.prefetch import prefetch

Item = TypeVar("Item")
Result = TypeVar("Result")


def in_background(work: Callable[[], Result]) -> Future[Result]:
    """Starts work in a thread of its own."""
    return BackgroundPool(1).submit(work)


def map_in_background(work: Callable[[Item], Result], items: Iterable[Item], threads: int) -> Iterator[Result]:
    """Yields the results in order. It works ahead of the caller, by at most twice as many items as it has threads."""
    if threads == 1:
        yield from map(work, items)
        return
    pool = BackgroundPool(threads)
    try:
        yield from prefetch(lambda item: pool.submit(functools.partial(work, item)), items, depth=2 * threads)
    finally:
        pool.cancel()


class BackgroundPool:
    """Does work in the order in which it came, in at most `threads` threads. A thread ends when no work is waiting."""

    def __init__(self, threads: int) -> None:
        self._spare_threads = threads
        self._waiting: collections.deque[tuple[Callable[[], Any], Future[Any]]] = collections.deque()
        self._lock = threading.Lock()

    def submit(self, work: Callable[[], Result]) -> Future[Result]:
        result: Future[Result] = Future()
        with self._lock:
            self._waiting.append((work, result))
            if not self._spare_threads:
                return result
            self._spare_threads -= 1
        threading.Thread(target=self._work_off, name="background", daemon=True).start()
        return result

    def cancel(self) -> None:
        """Drops the work that has not begun. It does not wait for the rest."""
        with self._lock:
            while self._waiting:
                _, result = self._waiting.popleft()
                result.cancel()

    def _work_off(self) -> None:
        while True:
            with self._lock:
                if not self._waiting:
                    self._spare_threads += 1
                    return
                work, result = self._waiting.popleft()
            try:
                result.set_result(work())
            except BaseException as error:
                result.set_exception(error)
