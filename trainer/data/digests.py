"""Which tokens the digests of a source cover, and how they are written down. Checkpoints depend on both.

A fingerprint recognises a source or a file by a few windows of its tokens. A file's digest covers many more, so that
it shows an edit.
"""

import hashlib
from dataclasses import dataclass

import numpy as np

SOURCE_PROBES = 64  # The windows in the fingerprint of a source.
FILE_PROBES = 4  # The windows in the fingerprint of a file.
_PROBE_TOKENS = 1024
# A source's files share out these tokens and windows for their digests. A file within its share is read whole.
_DIGEST_TOKENS = 2**26
_DIGEST_WINDOWS = 4096


@dataclass(frozen=True)
class FileDigest:
    """What a checkpoint records of a token file, as `tokens:digest:modified_s`."""

    tokens: int
    digest: str
    modified_s: str  # It is only compared, so it stays text.

    @classmethod
    def parse(cls, text: str) -> "FileDigest":
        tokens, _, rest = text.partition(":")
        digest, _, modified_s = rest.partition(":")
        return cls(int(tokens), digest, modified_s)

    def __str__(self) -> str:
        return f"{self.tokens}:{self.digest}:{self.modified_s}"


def fingerprint_of(length: int, probe: np.ndarray) -> str:
    """Returns the fingerprint of `length` tokens, of which `probe` holds those in the `probe_windows`."""
    return hashlib.sha256(str(length).encode() + probe.tobytes()).hexdigest()[:32]


def probe_windows(span: range, count: int) -> list[range]:
    """Returns the tokens that count in a fingerprint. A short span has fewer than `count` different windows."""
    windows = _evenly_spaced(span, count, size=min(_PROBE_TOKENS, len(span)))
    return list(dict.fromkeys(windows))


def digest_windows(span: range, files: int) -> list[range]:
    """Returns the tokens that count in the digest of one of this many files."""
    count = min(max(_DIGEST_WINDOWS // files, FILE_PROBES), SOURCE_PROBES)
    size = max(_DIGEST_TOKENS // files // count, _PROBE_TOKENS)
    if len(span) <= count * size:
        return [span]
    return _evenly_spaced(span, count, size)


def is_sampled(span: range, files: int) -> bool:
    """Whether the digest of one of this many files leaves out some of its tokens."""
    return len(digest_windows(span, files)) > 1


def _evenly_spaced(span: range, count: int, size: int) -> list[range]:
    """Returns `count` windows of `size` tokens. The first begins the span, and the last ends it."""
    last_start = len(span) - size
    starts = [last_start * index // (count - 1) for index in range(count)]
    return [span[start : start + size] for start in starts]
