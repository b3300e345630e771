"""Reads the tokens that `trainer.data.digests` names, from many files at once."""

import hashlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from trainer.data import digests
from trainer.data.stream import TokenStream
from trainer.util.background import map_in_background

_TOKENS_IN_A_READ = 2**20
_TOKENS_IN_FLIGHT = 2**24


class Scan(NamedTuple):
    """What one look at a file has found."""

    digest: str
    fingerprint: str


class _Chunk(NamedTuple):
    """As much of a digest's window as one read takes."""

    number: int  # Of its file.
    tokens: range


def scan_files(stream: TokenStream, spans: Sequence[range], files: int) -> list[Scan]:
    """Returns the digest and the fingerprint of each span, as of one of this many files.

    The digest covers a mask that has a file of its own. The fingerprint's tokens mostly lie within the digest's, and
    then take no request of their own.
    """

    def read(chunk: _Chunk) -> tuple[np.ndarray, list[np.ndarray]]:
        pieces = stream.pieces(chunk.tokens.start, chunk.tokens.stop)
        masks = [piece.counted() for piece in pieces if piece.part.mask_file]
        return stream.read(chunk.tokens.start, chunk.tokens.stop), masks

    chunks = list(_chunks_of(spans, files))
    longest = max((len(chunk.tokens) for chunk in chunks), default=1)
    threads = min(stream.scan_threads, _TOKENS_IN_FLIGHT // longest)
    hashes = [hashlib.sha256() for _ in spans]
    seen: dict[range, np.ndarray] = {}
    for chunk, (ids, masks) in zip(chunks, map_in_background(read, chunks, threads), strict=True):
        hashes[chunk.number].update(ids.astype("<u4").data)
        for mask in masks:
            hashes[chunk.number].update(mask.data)
        for window in digests.probe_windows(spans[chunk.number], digests.FILE_PROBES):
            first = window.start - chunk.tokens.start
            if first >= 0 and window.stop <= chunk.tokens.stop:
                seen[window] = ids[first : first + len(window)].copy()

    fingerprints = fingerprints_of(stream, spans, seen)
    return [Scan(each.hexdigest()[:16], fingerprint) for each, fingerprint in zip(hashes, fingerprints, strict=True)]


def fingerprints_of(stream: TokenStream, spans: Sequence[range], seen: dict[range, np.ndarray]) -> list[str]:
    """Returns the fingerprint of each span, as of a file. `seen` has the windows that need not be read again."""

    def ids_in(window: range) -> np.ndarray:
        return seen[window] if window in seen else stream.read(window.start, window.stop)

    def fingerprint(span: range) -> str:
        windows = digests.probe_windows(span, digests.FILE_PROBES)
        return digests.fingerprint_of(len(span), _as_probe([ids_in(window) for window in windows]))

    return list(map_in_background(fingerprint, spans, stream.scan_threads))


def probe_of(stream: TokenStream) -> np.ndarray:
    """Returns evenly spaced windows of a whole source, the first and last among them: a bounded sample of any size."""
    windows = digests.probe_windows(range(stream.length), digests.SOURCE_PROBES)
    read = map_in_background(lambda window: stream.read(window.start, window.stop), windows, stream.scan_threads)
    return _as_probe(list(read))


def _as_probe(windows: list[np.ndarray]) -> np.ndarray:
    return np.concatenate(windows).astype("<i8")


def _chunks_of(spans: Sequence[range], files: int) -> Iterator[_Chunk]:
    for number, span in enumerate(spans):
        for window in digests.digest_windows(span, files):
            for first in range(0, len(window), _TOKENS_IN_A_READ):
                yield _Chunk(number, window[first : first + _TOKENS_IN_A_READ])
