"""A run's data: its training samples in order, and its held-out samples."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from trainer.config.phases import MASK
from trainer.config.schema import Config
from trainer.data.boundaries import Boundaries
from trainer.data.opened import OpenSources
from trainer.data.order import SampleOrder
from trainer.data.packing import Packing
from trainer.data.samples import PackedSamples, Sample, Samples
from trainer.data.source import Source
from trainer.data.tokenizer_checks import check_one_tokenizer
from trainer.errors import InputError
from trainer.formats import arrow
from trainer.model.shape import ModelShape


class Corpus:
    """The data of one phase. `RunData` has one for each."""

    def __init__(
        self,
        config: Config,
        vocab_size: int,
        opened: OpenSources | None = None,
        shape: ModelShape | None = None,
        auto_is_masked: bool = True,
    ) -> None:
        """Opens and checks the config's sources. A run's phases share those that are `opened`.

        Documents are found only if the model's `shape` is given, which names their begin and end tokens. Where
        `data.document_mask` is auto, examples are packed under a mask if `auto_is_masked`, and otherwise stand alone.
        """
        self.config = config
        data = config.data
        sources = opened or OpenSources()
        is_auto = MASK in config.undecided
        masks_examples = auto_is_masked if is_auto else data.document_mask
        packing = Packing(cuts_long=data.long_examples == "cut", alone=is_auto and not masks_examples)
        has_examples = any(sources.open(path).has_examples for path in data.path)

        def open_part(source: Source, tokens: range, name: str | None) -> Samples:
            samples = sources.samples(source, tokens, data.seq_len, vocab_size, packing)
            if isinstance(samples, PackedSamples):
                return replace(samples, given_name=name, document_mask=masks_examples)
            boundaries = Boundaries.of(source, shape, has_examples) if shape and data.document_mask else None
            return replace(samples, given_name=name, boundaries=boundaries)

        self.training: list[Samples] = []
        held_out: list[Samples] = []
        for path, name in itertools.zip_longest(data.path, data.names):
            source = sources.open(path)
            cut = sources.cut(source, data)
            self.training.append(open_part(source, range(cut), name))
            if data.val_fraction and cut < source.length:
                held_out.append(open_part(source, range(cut, source.length), name))
        for path, name in itertools.zip_longest(data.val_path, data.val_names):
            if arrow.has_splits(Path(sources.local_path(path))):
                raise InputError(f"data.val_path is {path}, which has several splits. Name one, such as {path}/test.")
            source = sources.open(path)
            held_out.append(open_part(source, range(source.length), name))

        self.held_out = limit_samples(held_out, config.eval.max_samples)
        self.order = SampleOrder([len(samples) for samples in self.training], data.weights, config.run.seed)
        if opened is None:  # Otherwise the caller does that, for all phases at once.
            check_one_tokenizer(self.training + self.held_out)

    def read(self, positions: range) -> np.ndarray:
        """Returns the samples at these positions of a run of one phase, as [len(positions), seq_len + 1] token ids."""
        rows = np.empty((len(positions), self.config.data.seq_len + 1), dtype=np.int64)
        for row, position in zip(rows, positions, strict=True):
            source, index = self.order[position]
            row[:] = self.training[source][index]
        return rows

    def sample(self, position: int, order: SampleOrder) -> Sample:
        """Reads the sample at a position of an order."""
        source, index = order[position]
        return self.training[source].read(index, source)

    @property
    def packed(self) -> list[PackedSamples]:
        return [samples for samples in self.training if isinstance(samples, PackedSamples)]

    def describe_examples(self) -> list[str]:
        return [samples.describe() for samples in self.packed]

    def example_warnings(self) -> Iterator[str]:
        packed_held_out = [samples for samples in self.held_out if isinstance(samples, PackedSamples)]
        for kind, sources in (("examples", self.packed), ("held-out examples", packed_held_out)):
            for samples in sources:
                if samples.packs.cut or samples.packs.left_out:
                    yield (
                        f"Some {kind} of {samples.name} are too long for data.seq_len={samples.seq_len}: "
                        f"{samples.packs.cut:,} are cut, and {samples.packs.left_out:,} are left out."
                    )
        mask_is_refused = MASK not in self.config.undecided and not self.config.data.document_mask
        if mask_is_refused and (self.packed or packed_held_out):
            yield "The examples in a sample see each other, because data.document_mask is false."

    def identity(self) -> dict[str, Any]:
        """Returns all that decides which tokens stand at a position. Sources count by their tokens, not their paths."""
        fingerprints = [samples.source.fingerprint for samples in self.training]
        identity = self.config.select("data_identity") | {"data.path": fingerprints}
        documents = [samples.boundaries.digest for samples in self.training if samples.boundaries]
        if documents:
            identity["documents"] = documents
        if self.packed:
            identity["examples"] = [samples.packs.digest for samples in self.packed]
        return identity

    def file_digests(self) -> list[list[str]]:
        """Returns a digest of each training file, by source.

        Those of the held-out files are taken too, and their sources keep them to notice a later change.
        """
        of_all_sources = [samples.source.file_digests for samples in self.training + self.held_out]
        return of_all_sources[: len(self.training)]

    def changed_file(self, digests: Sequence[Sequence[str]] | None) -> str | None:
        """Names a training file that holds other tokens than when `file_digests` gave these."""
        for samples, of_source in zip(self.training, digests or [], strict=False):
            changed = samples.source.changed_file(of_source)
            if changed:
                return changed
        return None

    def is_untouched(self) -> bool:
        return all(samples.source.is_untouched() for samples in self.training + self.held_out)


def limit_samples(sources: list[Samples], limit: int | None) -> list[Samples]:
    """Returns the first samples of each source, `limit` in all, shared out as evenly as their sizes allow."""
    if limit is None:
        return sources
    counts = {}
    smallest_first = sorted(range(len(sources)), key=lambda index: len(sources[index]))
    for done, index in enumerate(smallest_first):  # What a small source cannot fill goes to the larger ones.
        even_share = limit // (len(sources) - done)
        counts[index] = min(len(sources[index]), even_share)
        limit -= counts[index]
    return [samples.part(None, counts[index]) for index, samples in enumerate(sources) if counts[index]]
