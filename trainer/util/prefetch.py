"""Work done ahead of its use, in order and in bounded memory."""

import collections
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


def prefetch(submit: Callable[[Item], Future[Result]], items: Iterable[Item], depth: int) -> Iterator[Result]:
    """Yields the results in order, with at most `depth` items submitted early. Executor.map would submit them all."""
    queued: collections.deque[Future[Result]] = collections.deque()
    for item in items:
        queued.append(submit(item))
        if len(queued) > depth:
            yield queued.popleft().result()
    while queued:
        yield queued.popleft().result()
