"""Makes many small requests at once, since each spends its time waiting for S3."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from trainer.util.prefetch import prefetch

Item = TypeVar("Item")
Result = TypeVar("Result")

_THREADS = 32


def in_threads(request: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """Yields the results in order."""
    with ThreadPoolExecutor(_THREADS, "request") as pool:
        yield from prefetch(lambda item: pool.submit(request, item), items, _THREADS)


def for_each(request: Callable[[Item], object], items: Iterable[Item]) -> None:
    for _ in in_threads(request, items):
        pass
