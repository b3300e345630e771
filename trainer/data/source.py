"""A source: one stream of tokens, from one or many files."""

import bisect
import functools
import hashlib
import itertools
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np

from trainer.errors import InputError
from trainer.formats import arrow, mds
from trainer.formats.data_file import DataFile
from trainer.formats.megatron import MASK_SUFFIX, TokenFile
from trainer.formats.token_manifest import PREFIX, TokenManifest
from trainer.prepare.writer import TokenWriter
from trainer.storage.walk import list_below
from trainer.util import console

_PROBES, _PROBE_TOKENS = 64, 1024
# A source's files share out these tokens and windows for their digests. A file within its share is read whole.
_DIGEST_TOKENS, _DIGEST_WINDOWS = 2**26, 4096
_READ_TOKENS = 2**20
_FILE_PROBES = 4
Part = TokenFile | arrow.RecordBatch | arrow.StoredBatch


class KnownPart(NamedTuple):
    """A file of a source, or the whole source. The same tokens have the same fingerprint in any source."""

    fingerprint: str
    name: str
    span: range  # Its place in the source.


class Source:
    parts: Sequence[Part]

    def __init__(self, path: str, name: str) -> None:
        """Opens the token files or the Arrow set at `path`. `name` is what messages call it."""
        self.name = name
        if saved := arrow.dataset_folder(Path(path)):
            self.folder, self.parts, prefixes = saved, arrow.open_batches(saved), []
        else:
            prefixes = _find_prefixes(Path(path))
            self.folder, self.parts = Path(prefixes[0]).parent, [TokenFile(prefix) for prefix in prefixes]
        self._ends = list(itertools.accumulate(part.length for part in self.parts))
        self.length = self._ends[-1]
        self._spans = self._find_spans()
        self.files = {Path(f"{prefix}.bin").resolve() for prefix in prefixes} or {self.folder.resolve()}
        self.manifests, self.manifest_folders = [], []
        for index, prefix in enumerate(map(Path, prefixes)):
            part = self.parts[index]
            if prefix.name == PREFIX and (manifest := TokenManifest.read(prefix.parent)):
                if manifest.tokens != part.length:
                    raise InputError(f"{prefix} has {part.length:,} tokens, but its manifest has {manifest.tokens:,}.")
                if manifest.has_examples and not getattr(part, "mask_file", None):
                    raise InputError(f"{prefix}{MASK_SUFFIX} is missing. It says which tokens count in the loss.")
                self.manifests.append(manifest)
                self.manifest_folders.append(prefix.parent)
        self._masked_files = [part for part in self.parts if isinstance(part, TokenFile) and part.mask_file]
        if 0 < len(self._masked_files) < len(self.parts):
            raise InputError(
                f"{name} holds both examples, such as {self._masked_files[0].path}, and plain text. "
                "Name each as a source of its own."
            )
        batches = [part for part in self.parts if not isinstance(part, TokenFile)]
        self.has_masks = bool(self._masked_files) or any(batch.masks for batch in batches)
        # Examples are packed whole, and all else is cut into samples.
        self.has_examples = arrow.holds_examples(batches) if batches else self.has_masks

    def read(self, start: int, stop: int) -> np.ndarray:
        """Reads tokens, and refuses a file that has changed since `file_digests` was first asked for."""
        tokens = self._read(start, stop)
        for part in self.parts[bisect.bisect_right(self._ends, start) : bisect.bisect_left(self._ends, stop) + 1]:
            if not isinstance(part, arrow.RecordBatch) and (now := part.file.now()) != part.file:
                self._recheck(part.file, now)
                return self._read(start, stop)
        return tokens

    def counted(self, start: int, stop: int) -> np.ndarray:
        """Returns whether each of these tokens counts in the loss."""
        pieces = []
        for part, first, last in self._pieces(start, stop):
            if isinstance(part, TokenFile) and part.mask_file and (now := part.mask_file.now()) != part.mask_file:
                part.mask_file = now
                self._recheck(part.file, part.file, now.path)  # The file's digest covers its mask.
            pieces.append(part.counted(first, last))
        return np.concatenate(pieces)

    def examples(self) -> tuple[np.ndarray, np.ndarray]:
        """Returns where each example begins, and its length."""
        found = [(part.examples(), end - part.length) for part, end in zip(self.parts, self._ends, strict=True)]
        starts = [starts.astype(np.int64) + first for (starts, _), first in found]
        return np.concatenate(starts), np.concatenate([lengths for (_, lengths), _ in found])

    def stored_starts(self, start: int, stop: int) -> np.ndarray:
        """Returns the positions from `start` to `stop` at which the files begin a document, or a row."""
        found = [np.empty(0, np.int64)]
        for index in range(bisect.bisect_right(self._ends, start), bisect.bisect_left(self._ends, stop) + 1):
            part = self.parts[index]
            if part.length:
                first = self._ends[index] - part.length
                found.append(first + part.starts(max(0, start - first), min(stop - first, part.length)))
        return np.concatenate(found)

    @functools.cached_property
    def file_digests(self) -> list[str]:
        """Each file's length, a digest of its tokens, and its time. The fingerprint misses most of a thousand files."""
        times = {file.path: file.modified_ns for file in self._data_files()}
        digests = zip(self._spans.items(), self._digests(list(self._spans.values())), strict=True)
        return [f"{len(span)}:{digest}:{times.get(path, 0) // 10**9}" for (path, span), digest in digests]

    def changed_file(self, digests: Sequence[str]) -> str | None:
        """Compares with `file_digests` of an earlier time, and names a file that differs. The split may be another."""
        then, now = ([text.split(":") for text in texts] for texts in (digests, self.file_digests))
        spans = [range(*ends) for ends in itertools.pairwise([0, *itertools.accumulate(int(each[0]) for each in then)])]
        if spans[-1].stop != self.length:
            return self.name
        same_split = spans == list(self._spans.values())
        found = [each[1] for each in now] if same_split else self._digests(spans)
        for span, before, digest in zip(spans, then, found, strict=True):
            if before[1] != digest:
                return str(next(path for path, own in self._spans.items() if span.start in own))
        if same_split:
            pairs = zip(self._spans.items(), then, now, strict=True)
            if touched := [path for (path, span), a, b in pairs if a != b and _is_sampled(span, len(spans))]:
                console.warn(
                    f"{len(touched):,} of {len(spans):,} files have a new modification time, such as {touched[0]}. A "
                    "sample of their tokens is as before. If they were edited and not just copied, restore them."
                )
        return None

    def is_untouched(self) -> bool:
        """Whether all files are there, with the size and the time that they had."""
        try:
            return all(file.now() == file for file in self._data_files())
        except OSError:
            return False

    def _data_files(self) -> set[DataFile]:
        masks = {part.mask_file for part in self._masked_files if part.mask_file}
        return masks | {part.file for part in self.parts if not isinstance(part, arrow.RecordBatch)}

    def _find_spans(self) -> dict[Path, range]:
        """Returns each file's place in the stream."""
        spans: dict[Path, range] = {}
        for part, end in zip(self.parts, self._ends, strict=True):
            if part.length:
                path = self.folder if isinstance(part, arrow.RecordBatch) else part.file.path
                spans[path] = range(spans[path].start if path in spans else end - part.length, end)
        return spans

    def _digests(self, spans: Sequence[range]) -> list[str]:
        with ThreadPoolExecutor(16, "digest") as pool:  # Most of the time goes to waiting for the file system.
            return list(pool.map(lambda span: self._digest(span, len(spans)), spans))

    def _digest(self, span: range, files: int) -> str:
        digest = hashlib.sha256()
        for window in _windows(span, files):
            for start in window[::_READ_TOKENS]:
                stop = min(start + _READ_TOKENS, window.stop)
                digest.update(self._read(start, stop).astype("<u4").data)
                for part, first, last in self._pieces(start, stop) if self._masked_files else []:
                    digest.update(part.counted(first, last).data)
        return digest.hexdigest()[:16]

    def _recheck(self, then: DataFile, now: DataFile, changed: Path | None = None) -> None:
        """Goes on with a file that has only been touched, where its digest covers all of it."""
        span, files = self._spans.get(then.path, range(0)), len(self._spans)
        known = dict(zip(self._spans, vars(self).get("file_digests", []), strict=False)).get(then.path, "")
        parts = [part for part in self.parts if not isinstance(part, arrow.RecordBatch) and part.file == then]
        for part in parts:
            part.file = now
        comparable = now.size == then.size and not _is_sampled(span, files)
        if not (comparable and known.startswith(f"{len(span)}:{self._digest(span, files)}")):
            for part in parts:
                part.file = then
            raise InputError(
                f"{changed or then.path} has changed while it was in use. Restore it, unless it was only touched, "
                "and run the same command."
            )

    def _read(self, start: int, stop: int) -> np.ndarray:
        pieces = [part.read(first, last) for part, first, last in self._pieces(start, stop)]
        return pieces[0] if len(pieces) == 1 else np.concatenate(pieces)

    def _pieces(self, start: int, stop: int) -> Iterator[tuple[Part, int, int]]:
        """Yields the parts that hold a stretch of the stream, each with the bounds of its share."""
        index = bisect.bisect_right(self._ends, start)
        while start < stop:
            part, end = self.parts[index], self._ends[index]
            first = end - part.length
            if part.length:
                yield part, start - first, min(stop, end) - first
            start, index = end, index + 1

    @functools.cached_property
    def _probe(self) -> np.ndarray:
        """Evenly spaced windows, the first and last among them: a bounded sample of any corpus."""
        return self._probe_of(range(self.length), _PROBES)

    def _probe_of(self, span: range, windows: int) -> np.ndarray:
        size = min(_PROBE_TOKENS, len(span))
        starts = sorted({span.start + (len(span) - size) * index // (windows - 1) for index in range(windows)})
        return np.concatenate([self._read(start, start + size) for start in starts]).astype("<i8")

    @functools.cached_property
    def fingerprint(self) -> str:
        """A digest that is the same for the same tokens, wherever they lie and however they are split into files."""
        return _fingerprint(self.length, self._probe)

    @functools.cached_property
    def known_parts(self) -> list[KnownPart]:
        """Each file, and then the whole source, which is recognised even if it was split into other files."""

        def known_file(path: Path, span: range) -> KnownPart:
            return KnownPart(_fingerprint(len(span), self._probe_of(span, _FILE_PROBES)), str(path), span)

        with ThreadPoolExecutor(16, "fingerprint") as pool:
            files = list(pool.map(known_file, self._spans, self._spans.values()))
        return [*files, KnownPart(self.fingerprint, self.name, range(self.length))]

    @property
    def largest_sampled_id(self) -> int:
        return int(self._probe.max())

    def check_vocabulary(self, vocab_size: int) -> None:
        for manifest in self.manifests:
            self.check_ids(np.array([manifest.largest_id]), vocab_size)
        self.check_ids(self._probe, vocab_size)

    def check_ids(self, ids: np.ndarray, vocab_size: int) -> None:
        smallest, largest = int(ids.min()), int(ids.max())
        if smallest < 0 or largest >= vocab_size:
            needed = self.manifests[0].vocab_size if self.manifests else "N"
            raise InputError(
                f"{self.name} holds the token id {smallest if smallest < 0 else largest}, but the model's vocabulary "
                f"has ids 0 to {vocab_size - 1}. Use the model's own tokenizer, or model.overrides.vocab_size={needed}."
            )


def holds_examples(path: str) -> bool:
    """Does what `Source.has_examples` does for a local path, but opens no token file."""
    if arrow.dataset_folder(Path(path)):
        return Source(path, path).has_examples
    return Path(_find_prefixes(Path(path))[0] + MASK_SUFFIX).exists()


def _fingerprint(length: int, probe: np.ndarray) -> str:
    return hashlib.sha256(str(length).encode() + probe.tobytes()).hexdigest()[:32]


def _windows(span: range, files: int) -> list[range]:
    """Returns the tokens that count in the digest of one of this many files. Checkpoints depend on this choice."""
    count = min(max(_DIGEST_WINDOWS // files, 4), _PROBES)
    size = max(_DIGEST_TOKENS // files // count, _PROBE_TOKENS)
    if len(span) <= count * size:
        return [span]
    starts = ((len(span) - size) * index // (count - 1) for index in range(count))
    return [span[start : start + size] for start in starts]


def _is_sampled(span: range, files: int) -> bool:
    return len(_windows(span, files)) > 1


def _find_prefixes(path: Path) -> list[str]:
    if path.is_dir():
        listing = list_below(path)
        for folder in {file.parent for file in listing.hidden}:  # The writer's working files are hidden.
            if TokenWriter.left_unfinished(folder) and not TokenManifest.read(folder):
                raise InputError(f"{folder} is unfinished. Run its trainer prepare command again, or delete it.")
        halves = [file for file in listing.files if file.suffix in (".bin", ".idx")]
        if prefixes := sorted({str(file.with_suffix("")) for file in halves}):
            return prefixes
        mds.refuse_splits(str(path), (str(file.relative_to(path)) for file in listing.files))
    elif Path(f"{path}.bin").exists() or Path(f"{path}.idx").exists():
        return [str(path)]
    elif not path.exists():
        raise InputError(f"The data {path} does not exist. In a container, is its folder mounted?")
    elif path.suffix in (".bin", ".idx"):
        return [str(path.with_suffix(""))]
    raise InputError(
        f"{path} holds no .bin/.idx token files. Make them from text with: "
        "trainer prepare INPUT --tokenizer TOKENIZER --out DIR"
    )
