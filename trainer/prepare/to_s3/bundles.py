"""Divides the inputs into bundles, by their names and sizes. So the division is the same for any number of workers."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from trainer.prepare.chunks import chunk_characters
from trainer.prepare.inputs import Input
from trainer.prepare.options import Options
from trainer.prepare.output import bookmarked_request, request_digest
from trainer.tokens.tokenizer import Tokenizer

_MOST_SPILL_CHARACTERS = 2**25  # A core takes about ten seconds for them.
_WANTED_SPILLS = 1024  # A small corpus gets smaller spills, so that it still has work for many cores.
_SPILLS_IN_A_BUNDLE = 4
_BUNDLES_BETWEEN_ANCHORS = 4  # On average.
_MOST_FILES = 256  # A small file costs its requests, whatever its size.


@dataclass(frozen=True)
class Bundle:
    """Neighbouring input files that one reader reads: several small ones, or a single one of any size."""

    name: str  # A digest of all that decides its spills. They stay valid when the files of another bundle change.
    inputs: Sequence[Input]
    chunks_per_spill: int

    @property
    def size(self) -> int:
        return sum(source.size for source in self.inputs)


def divide(inputs: Sequence[Input], tokenizer: Tokenizer, options: Options) -> list[Bundle]:
    spill_characters = _spill_characters(inputs, options)
    chunks_per_spill = spill_characters // chunk_characters(options)
    bundles = []
    for files in _neighbours(inputs, most_bytes=_SPILLS_IN_A_BUNDLE * spill_characters):
        request = bookmarked_request(request_digest(files, tokenizer, options), tokenizer)
        name = short_digest([request, options.chat, spill_characters, chunks_per_spill])
        bundles.append(Bundle(name, files, chunks_per_spill))
    return bundles


def short_digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]


def _spill_characters(inputs: Sequence[Input], options: Options) -> int:
    """The size goes by doubling, so that a mended file seldom changes it."""
    total_bytes = sum(source.size for source in inputs)
    largest = min(total_bytes // _WANTED_SPILLS, _MOST_SPILL_CHARACTERS)
    characters = chunk_characters(options)
    while 2 * characters <= largest:
        characters *= 2
    return characters


def _neighbours(inputs: Sequence[Input], most_bytes: int) -> Iterator[list[Input]]:
    files: list[Input] = []
    size = 0
    for source in inputs:
        is_full = size + source.size > most_bytes or len(files) == _MOST_FILES
        if files and (is_full or _is_anchor(source, most_bytes)):
            yield files
            files = []
            size = 0
        files.append(source)
        size += source.size
    yield files


def _is_anchor(source: Input, most_bytes: int) -> bool:
    """Whether a file begins a bundle whatever comes before it. So a file that is added or removed moves few others."""
    share_of_a_bundle = max(source.size / most_bytes, 1 / _MOST_FILES)
    draw = int(short_digest(source.name.rpartition("/")[2]), 16) / 2**64
    return draw < share_of_a_bundle / _BUNDLES_BETWEEN_ANCHORS
