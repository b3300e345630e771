"""The data of all stages that a run has yet to go through."""

from collections.abc import Sequence

from trainer.config.phases import naming_the_phase, phases_from
from trainer.config.schema import Config
from trainer.data.corpus import Corpus
from trainer.data.opened import OpenSources
from trainer.data.samples import Samples
from trainer.data.segments import Segment, Stream, extended, shuffle_key
from trainer.data.tokenizer_checks import check_one_tokenizer
from trainer.model.shape import ModelShape


class RunData:
    def __init__(
        self,
        config: Config,
        vocab_size: int,
        opened: OpenSources | None = None,
        shape: ModelShape | None = None,
        from_step: int = 0,
    ) -> None:
        """Opens each source once. Stages that end before `from_step` are over, and their data may be gone."""
        sources = opened or OpenSources()
        self.stages = phases_from(config, from_step)
        self.corpora: list[Corpus] = []
        for stage in self.stages:
            with naming_the_phase(stage.after_step):
                for path in stage.config.data.path:  # A new source is cut at the run's first length, in any stage.
                    sources.cut(sources.open(path), config.data)
                self.corpora.append(Corpus(stage.config, vocab_size, sources, shape, auto_is_masked=False))
        check_one_tokenizer([*self.training, *self.held_out])

    def follow(self, config: Config, from_step: int) -> None:
        """Takes the stages of a config that differs from the first one only in its length and its schedule."""
        stages = phases_from(config, from_step)
        self.corpora = [self.at(stage.after_step + 1) for stage in stages]
        self.stages = stages

    def at(self, step: int) -> Corpus:
        return self.corpora[sum(stage.last_step < step for stage in self.stages[:-1])]

    @property
    def training(self) -> list[Samples]:
        """Each source that any stage trains on, once."""
        return list({id(samples.source): samples for corpus in self.corpora for samples in corpus.training}.values())

    @property
    def held_out(self) -> list[Samples]:
        """Each set of samples that any stage evaluates, once."""
        found = (samples for corpus in self.corpora for samples in corpus.held_out)
        return list({(id(samples.source), samples.indices, samples.seq_len): samples for samples in found}.values())

    def planned(self, history: Sequence[Segment], after_step: int, last_step: int) -> list[Segment]:
        """Adds these steps to a history. Steps beyond the run's end count as its last stage's."""
        history = list(history)
        for stage, corpus in zip(self.stages, self.corpora, strict=True):
            first = max(after_step, stage.after_step)
            last = last_step if stage is self.stages[-1] else min(last_step, stage.last_step)
            if first < last:
                history = extended(history, _fresh_segment(corpus, first, last))
        return history


def _fresh_segment(corpus: Corpus, after_step: int, last_step: int) -> Segment:
    data, seed = corpus.config.data, corpus.config.run.seed
    streams = tuple(
        Stream(
            fingerprint=samples.source.fingerprint,
            path=samples.source.name,
            samples=len(samples),
            shuffle=shuffle_key(seed, index),
            cut=samples.tokens.stop,
        )
        for index, samples in enumerate(corpus.training)
    )
    batch_size = corpus.config.train.global_batch_size
    return Segment(after_step, last_step, 0, batch_size, data.seq_len, seed, data.weights, streams)
