"""The sources that a start has opened. Its phases share them, with their held-out cuts and their packs."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from trainer.config.schema import DataConfig
from trainer.data.held_out import cut_for
from trainer.data.samples import Packing, Samples, open_samples
from trainer.data.source import Source


@dataclass
class OpenSources:
    """Opens each source once, however many phases use it."""

    local_copies: Mapping[str, str] = field(default_factory=dict)  # Their paths, for the sources that need one.
    cuts: dict[str, int] = field(default_factory=dict)  # By fingerprint: where a source's held-out part begins.
    by_path: dict[str, Source] = field(default_factory=dict)
    _samples: dict[tuple, Samples] = field(default_factory=dict)

    def local_path(self, path: str) -> str:
        return self.local_copies.get(path, path)

    def open(self, path: str) -> Source:
        if path not in self.by_path:
            self.by_path[path] = Source(self.local_path(path), path)
        return self.by_path[path]

    def cut(self, source: Source, data: DataConfig) -> int:
        """Returns where a source's held-out part begins. `data` decides that only if nothing has done so before."""
        if source.fingerprint not in self.cuts:
            self.cuts[source.fingerprint] = cut_for(source, data.val_fraction, data.seq_len)
        return self.cuts[source.fingerprint]

    def samples(self, source: Source, tokens: range, seq_len: int, vocab_size: int, packing: Packing) -> Samples:
        """Does what `open_samples` does, but only once, because packing takes time and memory."""
        key = source.name, tokens, seq_len, packing
        if key not in self._samples:
            self._samples[key] = open_samples(source, tokens, seq_len, vocab_size, packing)
        return self._samples[key]
