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

from trainer.data import digests
from trainer.data.digests import FileDigest
from trainer.data.source_files import find_prefixes, open_source_files
from trainer.errors import InputError
from trainer.formats import arrow
from trainer.formats.data_file import DataFile
from trainer.formats.megatron import MASK_SUFFIX
from trainer.formats.token_part import TokenPart
from trainer.util import console

_READ_TOKENS = 2**20  # A digest reads no more than this at a time.
_THREADS = 16  # Most of the time of a digest goes to waiting for the file system.


class KnownPart(NamedTuple):
    """A file of a source, or the whole source. The same tokens have the same fingerprint in any source."""

    fingerprint: str
    name: str
    span: range  # Its place in the source.


class Source:
    """The parts of a source, one after the other. Positions count from the first token of the first part."""

    def __init__(self, path: str, name: str) -> None:
        """Opens the token files or the Arrow set at `path`. `name` is what messages call it."""
        opened = open_source_files(path, name)
        self.name = name
        self.folder = opened.folder
        self.files = opened.real_paths
        self.parts = opened.parts
        self.manifests = list(opened.manifests.values())
        self.manifest_folders = list(opened.manifests)
        self.has_examples = opened.has_examples
        self.has_masks = any(part.has_masks for part in self.parts)
        self._ends = list(itertools.accumulate(part.length for part in self.parts))
        self.length = self._ends[-1]
        self._spans = self._find_spans()

    # Reading.

    def read(self, start: int, stop: int) -> np.ndarray:
        """Reads tokens, and refuses a file that has changed since `file_digests` was first asked for."""
        tokens = self._read(start, stop)
        was_touched = False
        for index in self._part_indices(start, stop):
            part = self.parts[index]
            if part.file and part.file.has_changed():
                self._accept_if_only_touched(part, part.file)
                was_touched = True
        return self._read(start, stop) if was_touched else tokens

    def counted(self, start: int, stop: int) -> np.ndarray:
        """Returns whether each of these tokens counts in the loss."""
        pieces = []
        for part, part_start, part_stop in self._pieces(start, stop):
            if part.mask_file and part.mask_file.has_changed():
                self._accept_if_only_touched(part, part.mask_file)
            pieces.append(part.counted(part_start, part_stop))
        return np.concatenate(pieces)

    def examples(self) -> tuple[np.ndarray, np.ndarray]:
        """Returns where each example begins, and its length."""
        all_starts = []
        all_lengths = []
        for part, end in zip(self.parts, self._ends, strict=True):
            starts, lengths = part.examples()
            offset = end - part.length
            all_starts.append(offset + starts.astype(np.int64))
            all_lengths.append(lengths)
        return np.concatenate(all_starts), np.concatenate(all_lengths)

    def stored_starts(self, start: int, stop: int) -> np.ndarray:
        """Returns the positions from `start` to `stop` at which the files begin a document, or a row."""
        found = [np.empty(0, np.int64)]
        for index in self._part_indices(start, stop):
            part = self.parts[index]
            if part.length:
                offset = self._ends[index] - part.length
                starts = part.starts(max(0, start - offset), min(stop - offset, part.length))
                found.append(offset + starts)
        return np.concatenate(found)

    def _read(self, start: int, stop: int) -> np.ndarray:
        pieces = [part.read(part_start, part_stop) for part, part_start, part_stop in self._pieces(start, stop)]
        return pieces[0] if len(pieces) == 1 else np.concatenate(pieces)

    def _part_indices(self, start: int, stop: int) -> range:
        first = bisect.bisect_right(self._ends, start)
        last = bisect.bisect_left(self._ends, stop)
        return range(first, last + 1)

    def _pieces(self, start: int, stop: int) -> Iterator[tuple[TokenPart, int, int]]:
        """Yields the parts that hold a stretch of the stream, each with the bounds of its share."""
        index = bisect.bisect_right(self._ends, start)
        while start < stop:
            part = self.parts[index]
            end = self._ends[index]
            offset = end - part.length
            if part.length:
                yield part, start - offset, min(stop, end) - offset
            start = end
            index += 1

    # Noticing that a file has changed.

    @functools.cached_property
    def file_digests(self) -> list[str]:
        """Each file's `FileDigest`, as text. The fingerprint alone would miss most of a thousand files."""
        times_ns = {file.path: file.version.modified_ns for file in self._data_files()}
        found = self._digests(list(self._spans.values()))
        texts = []
        for (path, span), digest in zip(self._spans.items(), found, strict=True):
            modified_s = times_ns.get(path, 0) // 10**9
            texts.append(str(FileDigest(len(span), digest, str(modified_s))))
        return texts

    def changed_file(self, earlier_digests: Sequence[str]) -> str | None:
        """Compares with `file_digests` of an earlier time, and names a file that differs.

        The same tokens may have been split into other files since then.
        """
        earlier = [FileDigest.parse(text) for text in earlier_digests]
        current = [FileDigest.parse(text) for text in self.file_digests]
        bounds = itertools.accumulate((file.tokens for file in earlier), initial=0)
        earlier_spans = [range(start, stop) for start, stop in itertools.pairwise(bounds)]
        if earlier_spans[-1].stop != self.length:
            return self.name

        is_same_split = earlier_spans == list(self._spans.values())
        found = [file.digest for file in current] if is_same_split else self._digests(earlier_spans)
        for span, file, digest in zip(earlier_spans, earlier, found, strict=True):
            if file.digest != digest:
                return next(path for path, own_span in self._spans.items() if span.start in own_span)
        if is_same_split:
            self._warn_of_new_times(earlier, current)
        return None

    def is_untouched(self) -> bool:
        """Whether all files are there, with the size and the time that they had."""
        try:
            return not any(file.has_changed() for file in self._data_files())
        except OSError:
            return False

    def _warn_of_new_times(self, earlier: list[FileDigest], current: list[FileDigest]) -> None:
        """Where a digest covers only a sample of a file, a new modification time may be the only sign of an edit."""
        files = len(self._spans)
        touched = []
        for (path, span), then, now in zip(self._spans.items(), earlier, current, strict=True):
            if then != now and digests.is_sampled(span, files):
                touched.append(path)
        if touched:
            console.warn(
                f"{len(touched):,} of {files:,} files have a new modification time, such as {touched[0]}. A "
                "sample of their tokens is as before. If they were edited and not just copied, restore them."
            )

    def _accept_if_only_touched(self, part: TokenPart, file: DataFile) -> None:
        """Goes on with the new version of a part's file or mask, if the part's digest proves that it is the same."""
        now = file.now()
        path = self._path_of(part)
        sharing = [other for other in self.parts if self._path_of(other) == path]
        for other in sharing:
            other.use_version(now)
        if now.size == file.size and self._has_recorded_digest(path):
            return
        for other in sharing:
            other.use_version(file)
        raise InputError(
            f"{file.path} has changed while it was in use. Restore it, unless it was only touched, "
            "and run the same command."
        )

    def _has_recorded_digest(self, path: str) -> bool:
        """Whether `file_digests` has covered all of a file's tokens, and the file still has that digest."""
        was_recorded = "file_digests" in vars(self)  # Digests that were taken only now would prove nothing.
        if not was_recorded or path not in self._spans:
            return False
        span = self._spans[path]
        files = len(self._spans)
        if digests.is_sampled(span, files):
            return False
        recorded = dict(zip(self._spans, self.file_digests, strict=True))
        return FileDigest.parse(recorded[path]).digest == self._digest(span, files)

    def _data_files(self) -> set[DataFile]:
        return {file for part in self.parts for file in (part.file, part.mask_file) if file}

    def _path_of(self, part: TokenPart) -> str:
        """Returns the file of a part. Those that are held in memory count as one file, named after the folder."""
        return part.file.path if part.file else str(self.folder)

    def _find_spans(self) -> dict[str, range]:
        """Returns each file's place in the stream, by its path."""
        spans: dict[str, range] = {}
        for part, end in zip(self.parts, self._ends, strict=True):
            if part.length:
                path = self._path_of(part)
                start = spans[path].start if path in spans else end - part.length
                spans[path] = range(start, end)
        return spans

    def _digests(self, spans: Sequence[range]) -> list[str]:
        with ThreadPoolExecutor(_THREADS, "digest") as pool:
            return list(pool.map(lambda span: self._digest(span, len(spans)), spans))

    def _digest(self, span: range, files: int) -> str:
        """Returns the digest of one of this many files. It covers a mask that has a file of its own."""
        digest = hashlib.sha256()
        for window in digests.digest_windows(span, files):
            for start in window[::_READ_TOKENS]:
                stop = min(start + _READ_TOKENS, window.stop)
                digest.update(self._read(start, stop).astype("<u4").data)
                for part, part_start, part_stop in self._pieces(start, stop):
                    if part.mask_file:
                        digest.update(part.counted(part_start, part_stop).data)
        return digest.hexdigest()[:16]

    # Recognising the tokens, and checking their ids.

    @functools.cached_property
    def fingerprint(self) -> str:
        """A digest that is the same for the same tokens, wherever they lie and however they are split into files."""
        return digests.fingerprint_of(self.length, self._probe)

    @functools.cached_property
    def known_parts(self) -> list[KnownPart]:
        """Each file, and then the whole source, which is recognised even if it was split into other files."""

        def known_file(path: str, span: range) -> KnownPart:
            probe = self._probe_of(span, digests.FILE_PROBES)
            return KnownPart(digests.fingerprint_of(len(span), probe), path, span)

        with ThreadPoolExecutor(_THREADS, "fingerprint") as pool:
            files = list(pool.map(known_file, self._spans, self._spans.values()))
        return [*files, KnownPart(self.fingerprint, self.name, range(self.length))]

    @property
    def largest_sampled_id(self) -> int:
        return int(self._probe.max())

    def check_vocabulary(self, vocab_size: int) -> None:
        """Refuses a source whose manifests, or a sample of whose ids, do not fit the model's vocabulary."""
        for manifest in self.manifests:
            self.check_ids(np.array([manifest.largest_id]), vocab_size)
        self.check_ids(self._probe, vocab_size)

    def check_ids(self, ids: np.ndarray, vocab_size: int) -> None:
        smallest = int(ids.min())
        largest = int(ids.max())
        if smallest < 0 or largest >= vocab_size:
            wrong_id = smallest if smallest < 0 else largest
            needed = self.manifests[0].vocab_size if self.manifests else "N"
            raise InputError(
                f"{self.name} holds the token id {wrong_id}, but the model's vocabulary "
                f"has ids 0 to {vocab_size - 1}. Use the model's own tokenizer. To train with more ids, start in a "
                f"new run.dir with model.overrides.vocab_size={needed}, and name any trained model or checkpoint in "
                "model.init_from."
            )

    @functools.cached_property
    def _probe(self) -> np.ndarray:
        """Evenly spaced windows, the first and last among them: a bounded sample of any corpus."""
        return self._probe_of(range(self.length), digests.SOURCE_PROBES)

    def _probe_of(self, span: range, count: int) -> np.ndarray:
        windows = [self._read(window.start, window.stop) for window in digests.probe_windows(span, count)]
        return np.concatenate(windows).astype("<i8")


def holds_examples(path: str) -> bool:
    """Does what `Source.has_examples` does for a local path, but opens no Megatron file."""
    if arrow.dataset_folder(Path(path)):
        return Source(path, path).has_examples
    first_prefix = find_prefixes(Path(path))[0]
    return Path(first_prefix + MASK_SUFFIX).exists()
