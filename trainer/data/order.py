"""Which sample stands at each position of a run. It is computed, not stored, so resuming needs only counts.

Checkpoints depend on this order: a change to it needs a new checkpoint format version.
"""

import functools
import hashlib
import math
import struct
from collections.abc import Sequence
from fractions import Fraction

_LOW_64_BITS = 2**64 - 1
Reshuffle = tuple[int, str]  # From this draw on, what is left of each epoch is shuffled again with this key.


def shuffled(index: int, size: int, key: str) -> int:
    """Maps an index through the key's permutation of range(size).

    That is a Feistel network, applied until it lands inside the range.
    """
    half_bits = max(2, ((size - 1).bit_length() + 1) // 2)
    low_half = (1 << half_bits) - 1
    while True:
        left = index >> half_bits
        right = index & low_half
        for round_key in _round_keys(key):
            mixed = ((right ^ round_key) * 0x9E3779B97F4A7C15) & _LOW_64_BITS
            mixed = ((mixed ^ (mixed >> 32)) * 0xD6E8FEB86659FD93) & _LOW_64_BITS
            new_right = left ^ (mixed >> (64 - half_bits))
            left = right
            right = new_right
        index = (left << half_bits) | right
        if index < size:
            return index


@functools.lru_cache(maxsize=4096)
def _round_keys(key: str) -> tuple[int, ...]:
    return struct.unpack("<4Q", hashlib.sha256(key.encode()).digest())


class Mix:
    """Deals positions to sources by weight. After any number of draws, each count is within log2(sources) of exact.

    The sources are halved again and again, and each half gets its rounded share of the draws.
    """

    def __init__(self, weights: Sequence[float]) -> None:
        exact = [Fraction(str(weight)) for weight in weights]
        scale = math.lcm(*(weight.denominator for weight in exact))
        self._totals = [0]  # The running sum of the weights, as whole numbers.
        for weight in exact:
            self._totals.append(self._totals[-1] + int(weight * scale))

    def locate(self, position: int) -> tuple[int, int]:
        """Returns the source at this position, and how often it was drawn before."""
        low = 0
        high = len(self._totals) - 1
        while high - low > 1:
            middle = (low + high) // 2
            left_before = self._left_share(position, low, high)
            goes_left = self._left_share(position + 1, low, high) > left_before
            if goes_left:
                position = left_before
                high = middle
            else:
                position -= left_before
                low = middle
        return low, position

    def counts(self, draws: int, low: int = 0, high: int | None = None) -> list[int]:
        """Returns how many of the first `draws` positions go to each source."""
        high = len(self._totals) - 1 if high is None else high
        if high - low == 1:
            return [draws]
        middle = (low + high) // 2
        left = self._left_share(draws, low, high)
        return self.counts(left, low, middle) + self.counts(draws - left, middle, high)

    def _left_share(self, draws: int, low: int, high: int) -> int:
        """Returns the first half's share of the draws for sources low to high, rounded."""
        middle = (low + high) // 2
        left_weight = self._totals[middle] - self._totals[low]
        whole_weight = self._totals[high] - self._totals[low]
        return (2 * draws * left_weight + whole_weight) // (2 * whole_weight)


class SampleOrder:
    """An endless sequence of samples: the sources are mixed by weight, and each is shuffled anew in each epoch."""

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
        self.sizes = sizes
        self.seed = seed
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
