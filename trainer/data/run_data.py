"""The data of all phases that a run has yet to go through."""

from dataclasses import dataclass

from trainer.config.phases import Phase, naming_the_phase, phase_index, phases_from
from trainer.config.schema import Config
from trainer.data.corpus import Corpus
from trainer.data.opened import OpenSources
from trainer.data.samples import Samples
from trainer.data.tokenizer_checks import check_one_tokenizer
from trainer.model.shape import ModelShape


@dataclass(frozen=True)
class RunData:
    """A corpus for each phase. Phases that have a source in common share its files and its index."""

    phases: list[Phase]
    corpora: list[Corpus]

    @classmethod
    def open(
        cls,
        config: Config,
        vocab_size: int,
        opened: OpenSources | None = None,
        shape: ModelShape | None = None,
        from_step: int = 0,
    ) -> "RunData":
        """Opens each source once. Phases that end before `from_step` are over, and their data may be gone."""
        sources = opened or OpenSources()
        phases = phases_from(config, from_step)
        corpora = []
        for phase in phases:
            with naming_the_phase(phase.after_step):
                for path in phase.config.data.path:  # A new source is cut at the run's first length, in any phase.
                    sources.cut(sources.open(path), config.data)
                corpora.append(Corpus(phase.config, vocab_size, sources, shape, auto_is_masked=False))
        data = cls(phases, corpora)
        check_one_tokenizer([*data.training, *data.held_out])
        return data

    def with_phases(self, phases: list[Phase]) -> "RunData":
        """Returns this data for the phases of a config that differs only in its length and its schedule."""
        return RunData(phases, [self.at(phase.after_step + 1) for phase in phases])

    def at(self, step: int) -> Corpus:
        return self.corpora[phase_index(self.phases, step)]

    @property
    def is_read_from_s3(self) -> bool:
        return any(samples.source.stream.is_in_s3 for samples in self.training + self.held_out)

    @property
    def training(self) -> list[Samples]:
        """Each source that any phase trains on, once."""
        by_source = {id(samples.source): samples for corpus in self.corpora for samples in corpus.training}
        return list(by_source.values())

    @property
    def held_out(self) -> list[Samples]:
        """Each set of samples that any phase evaluates, once."""
        distinct = {}
        for corpus in self.corpora:
            for samples in corpus.held_out:
                distinct[id(samples.source), samples.indices, samples.seq_len] = samples
        return list(distinct.values())
