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

_IDLE_S = 300  # After this long with no work, a pool's thread ends.


def in_background(work: Callable[[], Result]) -> Future[Result]:
    """Starts work in a thread of its own."""
    result: Future[Result] = Future()
    threading.Thread(target=_fulfil, args=(result, work), daemon=True).start()
    return result


def map_in_background(work: Callable[[Item], Result], items: Iterable[Item], threads: int) -> Iterator[Result]:
    """Yields the results in order. It works ahead of the caller, by at most twice as many items as it has threads."""
    if threads == 1:
        yield from map(work, items)
        return
    pool = BackgroundPool(threads)
    try:
        yield from prefetch(lambda item: pool.submit(functools.partial(work, item)), items, depth=2 * threads)
    finally:
        pool.close()


class BackgroundPool:
    """Does work in the order in which it came, in at most `threads` threads."""

    def __init__(self, threads: int) -> None:
        self._spare_threads = threads
        self._idle_threads = 0
        self._waiting: collections.deque[tuple[Future[Any], Callable[[], Any]]] = collections.deque()
        self._is_closed = False
        self._change = threading.Condition(threading.Lock())

    def submit(self, work: Callable[[], Result]) -> Future[Result]:
        result: Future[Result] = Future()
        with self._change:
            self._waiting.append((result, work))
            self._change.notify()
            if len(self._waiting) <= self._idle_threads or not self._spare_threads:
                return result
            self._spare_threads -= 1
        threading.Thread(target=self._work_off, name="background", daemon=True).start()
        return result

    def close(self) -> None:
        """Drops the work that has not begun. It does not wait for the rest."""
        with self._change:
            self._is_closed = True
            self._waiting.clear()
            self._change.notify_all()

    def _work_off(self) -> None:
        while True:
            with self._change:
                self._idle_threads += 1
                self._change.wait_for(lambda: self._waiting or self._is_closed, _IDLE_S)
                self._idle_threads -= 1
                if not self._waiting:
                    self._spare_threads += 1
                    return
                result, work = self._waiting.popleft()
            _fulfil(result, work)


def _fulfil(result: Future[Result], work: Callable[[], Result]) -> None:
    try:
        result.set_result(work())
    except BaseException as error:
        result.set_exception(error)
