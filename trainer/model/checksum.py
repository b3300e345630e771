"""The checksum by which a LoRA run knows its frozen weights. Checkpoints hold it, so it must never change."""

import hashlib
import math
from collections.abc import Callable, Iterable, Mapping

import torch

from trainer.model.growth import Weights
from trainer.model.partition import Tile

_BLOCK_VALUES = 2**24


def checksum_term(
    weights: Weights,
    sizes: Mapping[str, tuple[int, ...]],
    rank: int = 0,
    ranks: int = 1,
    on_progress: Callable[[], None] = lambda: None,
) -> int:
    """Returns a rank's term of the checksum, which is a sum of the SHA-256 digests of blocks of rows.

    It covers the values as fp32, so it is the same however they are stored, and whoever shares the work.
    """
    blocks = []
    for name, size in sizes.items():
        rows = max(1, _BLOCK_VALUES // math.prod(size[1:]))
        for start in range(0, size[0], rows):
            blocks.append((name, start, (min(rows, size[0] - start), *size[1:])))

    total = 0
    for name, start, size in blocks[rank::ranks]:
        values = torch.empty(size)
        offsets = (start,) if len(size) == 1 else (start, 0)
        weights.fill([Tile(name, offsets, values)])
        digest = hashlib.sha256(f"{name} {start} ".encode())
        digest.update(values.numpy().data)
        total += int.from_bytes(digest.digest())
        on_progress()
    return total


def text_term(text: str) -> int:
    """Returns the term by which a text enters the checksum."""
    return int.from_bytes(hashlib.sha256(text.encode()).digest())


def checksum(terms: Iterable[int]) -> str:
    """Adds up all terms, in any order, to 64 hexadecimal digits."""
    return f"{sum(terms) % 2**256:064x}"
