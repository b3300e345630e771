"""The beginning that several texts or lists share. Python's own function for that is meant for paths."""

from collections.abc import Sequence
from typing import TypeVar

Items = TypeVar("Items", str, list[int])


def common_prefix(sequences: Sequence[Items]) -> Items:
    """Takes at least one sequence. What the first and the last in sorted order share, all share."""
    first = min(sequences)
    last = max(sequences)
    for index, (ours, theirs) in enumerate(zip(first, last, strict=False)):
        if ours != theirs:
            return first[:index]
    return first
