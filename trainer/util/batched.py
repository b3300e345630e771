"""Takes items a few at a time. Python has `itertools.batched` only from version 3.12."""

import itertools
from collections.abc import Iterable, Iterator
from typing import TypeVar

T = TypeVar("T")


def batched(items: Iterable[T], size: int) -> Iterator[list[T]]:
    """Yields lists of `size` items, and then the rest. It reads no item before its list is asked for."""
    remaining = iter(items)
    while True:
        batch = list(itertools.islice(remaining, size))
        if not batch:
            return
        yield batch
