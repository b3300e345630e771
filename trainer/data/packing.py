"""Packs whole examples into samples of one length.

Checkpoints depend on the packs: a change to them needs a new checkpoint format version.
"""

import bisect
import functools
import hashlib
from dataclasses import dataclass

import numpy as np

from trainer.data.source import Source
from trainer.util.background import map_in_background

_TOKENS_READ = 2**22
_READS_AT_ONCE = 8


@dataclass(frozen=True)
class Packing:
    """The choices that decide how examples are packed."""

    cuts_long: bool = True  # Whether an example that is too long is cut, if that leaves it a label, or left out.
    alone: bool = False  # Whether a pack holds one example. That keeps examples apart where there is no mask.


@dataclass(frozen=True, eq=False)
class Packs:
    """The examples' places in their source, one pack after the other."""

    starts: np.ndarray
    lengths: np.ndarray
    bounds: np.ndarray  # Pack i has the examples from bounds[i] to bounds[i + 1].
    cut: int  # How many examples were too long, and have lost their end.
    left_out: int  # How many others were too long.

    @classmethod
    def of(cls, source: Source, starts: np.ndarray, lengths: np.ndarray, room: int, packing: Packing) -> "Packs":
        """Fills packs of `room` tokens."""
        too_long = np.flatnonzero(lengths > room)
        is_kept = lengths > 0
        is_kept[too_long] = _have_labels(source, starts[too_long], room) if packing.cuts_long else False
        cut = int(is_kept[too_long].sum())

        starts = starts[is_kept]
        lengths = np.minimum(lengths[is_kept], room).astype(np.int32)
        members, sizes = _each_alone(len(lengths)) if packing.alone else pack(lengths, room)
        bounds = np.append(0, sizes.cumsum())
        return cls(starts[members], lengths[members], bounds, cut=cut, left_out=len(too_long) - cut)

    def __len__(self) -> int:
        return len(self.bounds) - 1

    def __getitem__(self, index: int) -> list[tuple[int, int]]:
        """Returns the start and the stop of each example in a pack."""
        members = slice(self.bounds[index], self.bounds[index + 1])
        starts = self.starts[members]
        stops = starts + self.lengths[members]
        return list(zip(starts.tolist(), stops.tolist(), strict=True))

    @functools.cached_property
    def digest(self) -> str:
        arrays = (array.astype("<i8").tobytes() for array in (self.starts, self.lengths, self.bounds))
        return hashlib.sha256(b"".join(arrays)).hexdigest()[:16]


def pack(lengths: np.ndarray, room: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns the examples' numbers, pack by pack, and how many each pack has.

    This is first-fit decreasing. It works on the lengths' histogram, so its time hardly grows with the examples.
    """
    if not len(lengths):
        return np.empty(0, np.int64), np.empty(0, np.int64)
    unused = _by_length(lengths)
    available = list(unused)  # The lengths that still have examples, shortest first.
    blocks = []  # Each has a row of examples for each of its packs.
    while available:
        # One pack is filled, and then as many more with the same lengths as there are examples for.
        counts = _fill_one_pack(available, unused, room)
        repeats = min(len(unused[length]) // count for length, count in counts.items())
        columns = []
        for length, count in counts.items():
            taken = repeats * count
            columns.append(unused[length][:taken].reshape(repeats, count))
            unused[length] = unused[length][taken:]
            if not len(unused[length]):
                del available[bisect.bisect_left(available, length)]
        blocks.append(np.hstack(columns))
    members = np.concatenate([block.ravel() for block in blocks])
    sizes = np.concatenate([np.full(len(block), block.shape[1]) for block in blocks])

    # The packs are in the order of their lengths, but the first few have to stand for all in an evaluation.
    keys = _scattered(len(sizes))
    member_order = np.argsort(keys.repeat(sizes), kind="stable")
    return members[member_order], sizes[np.argsort(keys)]


def _by_length(lengths: np.ndarray) -> dict[int, np.ndarray]:
    """Returns the numbers of the examples of each length, in a mixed order. The shortest length comes first."""
    ranked = np.lexsort((_scattered(len(lengths)), lengths))
    distinct, firsts = np.unique(lengths[ranked], return_index=True)
    return dict(zip(distinct.tolist(), np.split(ranked, firsts[1:]), strict=True))


def _fill_one_pack(available: list[int], unused: dict[int, np.ndarray], room: int) -> dict[int, int]:
    """Returns how many examples of each length a pack takes, if it always takes the longest that still fits."""
    counts: dict[int, int] = {}
    candidates = len(available)  # Only this many of the shortest lengths have not been tried.
    while True:
        fitting = bisect.bisect_right(available, room, hi=candidates)
        if not fitting:
            return counts
        length = available[fitting - 1]
        counts[length] = min(len(unused[length]), room // length)
        room -= length * counts[length]
        candidates = fitting - 1


def _each_alone(count: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns what `pack` does, for packs of one example."""
    return np.argsort(_scattered(count)), np.ones(count, np.int64)


def _scattered(count: int) -> np.ndarray:
    """Returns distinct keys that sort into a mixed order. numpy's own shuffles may change between its releases."""
    keys = np.arange(1, count + 1, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    return (keys ^ (keys >> np.uint64(32))) * np.uint64(0xD6E8FEB86659FD93)


def _have_labels(source: Source, starts: np.ndarray, length: int) -> np.ndarray:
    """Returns whether the `length` tokens from each of these rising starts hold a label. Neighbours share a read."""

    def of_group(group: np.ndarray) -> np.ndarray:
        counted = source.counted(int(group[0]), int(group[-1]) + length)
        labels_at = group[0] + np.flatnonzero(counted)
        # An example's first token is never a label, since nothing comes before it.
        return np.searchsorted(labels_at, group + length) > np.searchsorted(labels_at, group + 1)

    if not len(starts):
        return np.empty(0, dtype=bool)
    group_starts = 1 + np.flatnonzero(np.diff(starts // _TOKENS_READ))
    return np.concatenate(list(map_in_background(of_group, np.split(starts, group_starts), _READS_AT_ONCE)))
