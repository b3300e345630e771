"""Packs whole examples into samples of one length.

Checkpoints depend on the packs: a change to them needs a new checkpoint format version.
"""

import bisect
import functools
import hashlib
from dataclasses import dataclass

import numpy as np

from trainer.data.source import Source

_TOKENS_READ = 2**22


@dataclass(frozen=True)
class Packing:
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
        kept, long = lengths > 0, np.flatnonzero(lengths > room)
        kept[long] = _have_labels(source, starts[long], room) if packing.cuts_long else False
        cut = int(kept[long].sum())
        starts, lengths = starts[kept], np.minimum(lengths[kept], room).astype(np.int32)
        members, sizes = _each_alone(len(lengths)) if packing.alone else pack(lengths, room)
        return cls(starts[members], lengths[members], np.append(0, sizes.cumsum()), cut, len(long) - cut)

    def __len__(self) -> int:
        return len(self.bounds) - 1

    def __getitem__(self, index: int) -> list[tuple[int, int]]:
        """Returns the start and the stop of each example in a pack."""
        members = slice(self.bounds[index], self.bounds[index + 1])
        return list(
            zip(self.starts[members].tolist(), (self.starts[members] + self.lengths[members]).tolist(), strict=True)
        )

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
    ranked = np.lexsort((_scattered(len(lengths)), lengths))
    available, firsts, counts = (each.tolist() for each in np.unique(lengths[ranked], True, return_counts=True))
    unused = {length: ranked[at : at + count] for length, at, count in zip(available, firsts, counts, strict=True)}
    blocks = []
    while available:
        recipe, left, below = {}, room, len(available)
        while below := bisect.bisect_right(available, left, hi=below):
            length = available[below := below - 1]
            recipe[length] = min(len(unused[length]), left // length)
            left -= length * recipe[length]
        repeats, columns = min(len(unused[length]) // count for length, count in recipe.items()), []
        for length, count in recipe.items():
            columns.append(unused[length][: repeats * count].reshape(repeats, count))
            unused[length] = unused[length][repeats * count :]
            if not len(unused[length]):
                del available[bisect.bisect_left(available, length)]
        blocks.append(np.hstack(columns))
    members = np.concatenate([block.ravel() for block in blocks])
    sizes = np.concatenate([np.full(len(block), block.shape[1]) for block in blocks])
    # The packs are in the order of their lengths, but the first few have to stand for all in an evaluation.
    keys = _scattered(len(sizes))
    return members[np.argsort(keys.repeat(sizes), kind="stable")], sizes[np.argsort(keys)]


def _each_alone(count: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns what `pack` does, for packs of one example."""
    return np.argsort(_scattered(count)), np.ones(count, np.int64)


def _scattered(count: int) -> np.ndarray:
    """Returns distinct keys that sort into a mixed order. numpy's own shuffles may change between its releases."""
    keys = np.arange(1, count + 1, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    return (keys ^ keys >> np.uint64(32)) * np.uint64(0xD6E8FEB86659FD93)


def _have_labels(source: Source, starts: np.ndarray, length: int) -> np.ndarray:
    """Returns whether the `length` tokens from each of these rising starts hold a label. Neighbours share a read."""
    found = [np.empty(0, dtype=bool)]
    for near in filter(len, np.split(starts, 1 + np.flatnonzero(np.diff(starts // _TOKENS_READ)))):
        labels = near[0] + np.flatnonzero(source.counted(int(near[0]), int(near[-1]) + length))
        found.append(np.searchsorted(labels, near + length) > np.searchsorted(labels, near + 1))
    return np.concatenate(found)
