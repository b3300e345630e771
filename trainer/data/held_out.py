"""Keeps held-out text apart from the text that a run trains on.

A run records how much of each token file it trains on. Files are known by their tokens, so the record holds wherever
they lie, and whichever source includes them.
"""

import math
from collections.abc import Iterable, Mapping
from fractions import Fraction

from trainer.data.source import Source

# By a file's fingerprint: how many tokens, from its start, belong to the training data.
TrainedFiles = dict[str, int]


def cut_for(source: Source, val_fraction: float, seq_len: int) -> int:
    """Returns the token at which a source's held-out part begins, between two samples or two examples."""
    if not val_fraction:
        return source.length
    if source.has_examples:
        starts, _ = source.stream.examples()
        if not len(starts):
            return 0
        return int(starts[_kept(len(starts), val_fraction)])
    samples = (source.length - 1) // seq_len
    return _kept(samples, val_fraction) * seq_len


def _kept(count: int, val_fraction: float) -> int:
    """Returns how many of `count` samples or examples are left for training."""
    return count - math.ceil(count * Fraction(str(val_fraction)))


def trained_files(cuts: Iterable[tuple[Source, int]], earlier: Mapping[str, int]) -> TrainedFiles:
    """Adds to an earlier record the tokens of these sources that lie before their cuts."""
    trained = dict(earlier)
    for source, cut in cuts:
        for fingerprint, _, span in source.known_parts:
            tokens = min(cut, span.stop) - span.start
            if tokens > trained.get(fingerprint, 0):
                trained[fingerprint] = tokens
    return trained


def leaking_file(source: Source, first_token: int, trained: Mapping[str, int]) -> str | None:
    """Names a file in which the part of a source from `first_token` on overlaps the training data."""
    for fingerprint, name, span in source.known_parts:
        held_out_from = max(first_token - span.start, 0)
        if held_out_from < trained.get(fingerprint, 0):
            return name
    return None
