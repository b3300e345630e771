"""Which sample stands at each position of a run. It is computed, not stored, so resuming needs only counts.

Checkpoints depend on this order: a change to it needs a new checkpoint format version.
"""

import functools
import hashlib
import math
import struct
from collections.abc import Sequence
from fractions import Fraction

_MASK = 2**64 - 1
Reshuffle = tuple[int, str]  # From this draw on, what is left of each epoch is shuffled again with this key.


def shuffled(index: int, size: int, key: str) -> int:
    """Maps an index through the key's permutation of range(size).

    That is a Feistel network, applied until it lands inside the range.
    """
    half_bits = max(2, ((size - 1).bit_length() + 1) // 2)
    low_half = (1 << half_bits) - 1
    while True:
        left, right = index >> half_bits, index & low_half
        for round_key in _round_keys(key):
            mixed = (right ^ round_key) * 0x9E3779B97F4A7C15 & _MASK
            mixed = (mixed ^ mixed >> 32) * 0xD6E8FEB86659FD93 & _MASK
            left, right = right, left ^ mixed >> 64 - half_bits
        index = left << half_bits | right
        if index < size:
            return index


@functools.lru_cache(maxsize=4096)
def _round_keys(key: str) -> tuple[int, ...]:
    return struct.unpack("<4Q", hashlib.sha256(key.encode()).digest())


class Mix:
    """Deals positions to sources by weight. After any number of draws, each count is within log2(sources) of exact."""

    def __init__(self, weights: Sequence[float]) -> None:
        exact = [Fraction(str(weight)) for weight in weights]
        scale = math.lcm(*(weight.denominator for weight in exact))
        self._totals = [0]
        for weight in exact:
            self._totals.append(self._totals[-1] + int(weight * scale))

    def locate(self, position: int) -> tuple[int, int]:
        """Returns the source at this position, and how often it was drawn before."""
        low, high = 0, len(self._totals) - 1
        while high - low > 1:
            middle = (low + high) // 2
            before = self._left_share(position, low, high)
            if self._left_share(position + 1, low, high) > before:
                position, high = before, middle
            else:
                position, low = position - before, middle
        return low, position

    def counts(self, draws: int, low: int = 0, high: int | None = None) -> list[int]:
        """How many of the first `draws` positions go to each source."""
        high = len(self._totals) - 1 if high is None else high
        if high - low == 1:
            return [draws]
        left, middle = self._left_share(draws, low, high), (low + high) // 2
        return self.counts(left, low, middle) + self.counts(draws - left, middle, high)

    def _left_share(self, draws: int, low: int, high: int) -> int:
        """Returns the first half's share of the draws for sources low to high, rounded."""
        left, both = (self._totals[end] - self._totals[low] for end in ((low + high) // 2, high))
        return (2 * draws * left + both) // (2 * both)


class SampleOrder:
    def __init__(
        self,
        sizes: Sequence[int],
        weights: Sequence[float],
        seed: int,
        shuffles: Sequence[str] = (),
        drawn: Sequence[int] = (),
        reshuffles: Sequence[Sequence[Reshuffle]] = (),
    ) -> None:
        """Orders sources of these sizes. With no weights, every sample of every source comes once in each epoch.

        Sources that an earlier mix has used bring their `shuffles` and `reshuffles`, and the number of samples `drawn`.
        """
        self.sizes, self.seed = sizes, seed
        self.shuffles = shuffles or [f"{seed}/{source}" for source in range(len(sizes))]
        self.drawn = drawn or [0] * len(sizes)
        self.reshuffles = reshuffles or [()] * len(sizes)
        self.mix = Mix(weights or sizes)

    def __getitem__(self, position: int) -> tuple[int, int]:
        """Returns the source at a position, and the sample of it."""
        source, draw = self.mix.locate(position)
        size = self.sizes[source]
        epoch, index = divmod(self.drawn[source] + draw, size)
        for first_draw, key in reversed(self.reshuffles[source]):
            already_read = max(0, first_draw - epoch * size)
            index = already_read + shuffled(index - already_read, size - already_read, f"{key}/{epoch}")
        return source, shuffled(index, size, f"{self.shuffles[source]}/{epoch}")
