"""A source: one stream of tokens, from one or many files."""

import copy
import functools
import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from trainer.data import digests, scanning
from trainer.data.digests import FileDigest
from trainer.data.source_files import find_prefixes, open_source_files
from trainer.data.stream import TokenStream
from trainer.errors import InputError
from trainer.formats import arrow
from trainer.formats.data_file import DataFile
from trainer.formats.megatron import MASK_SUFFIX
from trainer.formats.token_part import TokenPart
from trainer.util import console


class KnownPart(NamedTuple):
    """A file of a source, or the whole source. The same tokens have the same fingerprint in any source."""

    fingerprint: str
    name: str
    span: range  # Its place in the source.


class Source:
    """The tokens of one item of `data.path`, and what tells whether they are still the same."""

    def __init__(self, path: str, name: str) -> None:
        """Opens the token files or the Arrow set at `path`. `name` is what messages call it."""
        opened = open_source_files(path, name)
        self.name = name
        self.folder = opened.folder
        self.parts = opened.parts
        self.manifests = list(opened.manifests.values())
        self.manifest_folders = list(opened.manifests)
        self.is_prepared = opened.is_prepared
        self.has_examples = opened.has_examples
        self.has_masks = any(part.has_masks for part in self.parts)
        self.stream = TokenStream(self.parts, is_in_s3=path.startswith("s3://"))
        self.length = self.stream.length
        self._spans = self._find_spans()
        self._scans: list[scanning.Scan] | None = None  # Of each file, once `file_digests` has been asked for.

    # Reading. In S3, a read of a changed file fails by itself.

    def read(self, start: int, stop: int) -> np.ndarray:
        """Reads tokens, and refuses a file that has changed since `file_digests` was first asked for."""
        tokens = self.stream.read(start, stop)
        was_touched = False
        for part, _, _ in self.stream.pieces(start, stop):
            if part.file and part.file.has_changed():
                self._accept_if_only_touched(part, part.file)
                was_touched = True
        return self.stream.read(start, stop) if was_touched else tokens

    def counted(self, start: int, stop: int) -> np.ndarray:
        """Returns whether each of these tokens counts in the loss."""
        for part, _, _ in self.stream.pieces(start, stop):
            if part.mask_file and part.mask_file.has_changed():
                self._accept_if_only_touched(part, part.mask_file)
        return self.stream.counted(start, stop)

    # Noticing that a file has changed.

    @functools.cached_property
    def file_digests(self) -> list[str]:
        """Each file's `FileDigest`, as text. The fingerprint alone would miss most of a thousand files."""
        times_ns = {file.path: file.version.modified_ns for file in self._data_files()}
        self._scans = scanning.scan_files(self.stream, list(self._spans.values()), len(self._spans))
        texts = []
        for (path, span), scan in zip(self._spans.items(), self._scans, strict=True):
            modified_s = times_ns.get(path, 0) // 10**9
            texts.append(str(FileDigest(len(span), scan.digest, str(modified_s))))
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
        if is_same_split:
            found = [file.digest for file in current]
        else:
            found = [scan.digest for scan in scanning.scan_files(self.stream, earlier_spans, len(earlier_spans))]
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
        if now.size == file.size and self._has_recorded_digest(path, now):
            for other in self.parts:
                other.use_version(now)
            return
        raise InputError(
            f"{file.path} has changed while it was in use. Restore it, unless it was only touched, "
            "and run the same command."
        )

    def _has_recorded_digest(self, path: str, now: DataFile) -> bool:
        """Whether `file_digests` has covered all of a file's tokens, and its new version has that digest."""
        if not self._scans or path not in self._spans:  # Digests that were taken only now would prove nothing.
            return False
        span = self._spans[path]
        files = len(self._spans)
        if digests.is_sampled(span, files):
            return False
        trial_parts = [copy.copy(part) for part in self.parts]  # Other threads must not read this version yet.
        for part in trial_parts:
            part.use_version(now)
        [scan] = scanning.scan_files(TokenStream(trial_parts, self.stream.is_in_s3), [span], files)
        recorded = dict(zip(self._spans, self._scans, strict=True))
        return scan.digest == recorded[path].digest

    def _data_files(self) -> set[DataFile]:
        return {file for part in self.parts for file in (part.file, part.mask_file) if file}

    def _path_of(self, part: TokenPart) -> str:
        """Returns the file of a part. Those that are held in memory count as one file, named after the folder."""
        return part.file.path if part.file else str(self.folder)

    def _find_spans(self) -> dict[str, range]:
        """Returns each file's place in the stream, by its path."""
        spans: dict[str, range] = {}
        for part, span in self.stream.spans():
            if span:
                path = self._path_of(part)
                start = spans[path].start if path in spans else span.start
                spans[path] = range(start, span.stop)
        return spans

    # Recognising the tokens, and checking their ids.

    @functools.cached_property
    def fingerprint(self) -> str:
        """A digest that is the same for the same tokens, wherever they lie and however they are split into files."""
        return digests.fingerprint_of(self.length, self._probe)

    @functools.cached_property
    def known_parts(self) -> list[KnownPart]:
        """Each file, and then the whole source, which is recognised even if it was split into other files."""
        if self._scans:
            fingerprints = [scan.fingerprint for scan in self._scans]
        else:
            fingerprints = scanning.fingerprints_of(self.stream, list(self._spans.values()), seen={})
        files = map(KnownPart, fingerprints, self._spans, self._spans.values())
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
        return scanning.probe_of(self.stream)


def holds_examples(path: str) -> bool:
    """Does what `Source.has_examples` does for a local path, but opens no Megatron file."""
    if arrow.dataset_folder(Path(path)):
        return Source(path, path).has_examples
    first_prefix = find_prefixes(Path(path))[0]
    return Path(first_prefix + MASK_SUFFIX).exists()
