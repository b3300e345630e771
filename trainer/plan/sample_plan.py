"""Which samples each step of a run reads. Past steps are as the checkpoint has recorded them."""

import collections
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from trainer.checkpoint.manifest import FILE_DIGESTS, DataState
from trainer.checkpoint.rollbacks import Rollback
from trainer.checkpoint.start_point import StartPoint
from trainer.data.corpus import Corpus
from trainer.data.held_out import TrainedFiles, trained_files
from trainer.data.run_data import RunData
from trainer.data.segments import Segment, Stream, StreamKey, extended, segment_of, shuffle_key, streams_at_end, until


class StepSamples(NamedTuple):
    """One step's global batch: these positions in the segment's order of the corpus."""

    corpus: Corpus
    segment: Segment
    positions: range


class Usage(NamedTuple):
    """How much a run has taken from one source."""

    tokens: int = 0
    passes: float = 0.0


@dataclass(frozen=True)
class SamplePlan:
    data: RunData
    segments: list[Segment]  # The run's history, and then the segments of the steps that are yet to run.
    trained_before: TrainedFiles  # By the checkpoint.

    @classmethod
    def of(cls, data: RunData, point: StartPoint, max_steps: int) -> "SamplePlan":
        """Plans on from a checkpoint, past the data that the pending rollbacks skip."""
        history = point.saved.history if point.saved else []
        step = point.step
        for rollback in point.pending_rollbacks:
            history = _past_the_discarded(history, step, rollback, data)
            step = rollback.to_step
        segments = with_steps(history, data, point.step, max_steps)
        return cls(data, segments, point.saved.trained_files if point.saved else {})

    def at(self, step: int) -> StepSamples:
        segment = segment_of(self.segments, step)
        assert segment, f"Step {step} lies outside the run."
        positions = range(segment.position_after(step - 1), segment.position_after(step))
        return StepSamples(self.data.at(step), segment, positions)

    def state_after(self, step: int) -> DataState:
        """Returns where the data stands after a step, for a checkpoint's manifest."""
        cuts = []
        for phase, corpus in zip(self.data.phases, self.data.corpora, strict=True):
            if phase.after_step < step:
                cuts += [(samples.source, samples.tokens.stop) for samples in corpus.training]
        corpus = self.data.at(step)
        return DataState(
            identity=corpus.identity() | {FILE_DIGESTS: corpus.file_digests()},
            segments=[segment.to_json() for segment in until(self.segments, step)],
            trained_files=trained_files(cuts, self.trained_before),
        )

    def usage(self) -> dict[str, Usage]:
        """Returns what the run takes from each source by its end, under the source's name."""
        by_path = _usage_by_path(streams_at_end(self.segments))
        return {samples.name: by_path[samples.source.name] for samples in self.data.training}

    def passes_between(self, bounds: Sequence[int]) -> Iterator[dict[str, float]]:
        """Yields the passes over each source, by its path, from each of these rising steps to the next."""
        before = None
        for streams in self._streams_after(bounds):
            now = _usage_by_path(streams)
            if before is not None:
                yield {path: usage.passes - before[path].passes for path, usage in now.items()}
            before = now

    def _streams_after(self, steps: Sequence[int]) -> Iterator[dict[StreamKey, Stream]]:
        """Yields how the streams stand after each of these rising steps. It goes through each segment only once."""
        finished: dict[StreamKey, Stream] = {}
        finished_count = 0
        for step in steps:
            so_far = until(self.segments, step)
            finished |= streams_at_end(so_far[finished_count:-1])
            finished_count = max(0, len(so_far) - 1)
            yield finished | streams_at_end(so_far[-1:])


def with_steps(history: Sequence[Segment], data: RunData, after_step: int, last_step: int) -> list[Segment]:
    """Returns a history with these steps added. Steps beyond the run's end count as its last phase's."""
    fresh = []
    for phase, corpus in zip(data.phases, data.corpora, strict=True):
        first = max(after_step, phase.after_step)
        last = last_step if phase is data.phases[-1] else min(last_step, phase.last_step)
        if first < last:
            fresh.append(_fresh_segment(corpus, first, last))
    return extended(history, *fresh)


def _fresh_segment(corpus: Corpus, after_step: int, last_step: int) -> Segment:
    """Returns the segment that these steps would have if the run began with them."""
    config = corpus.config
    streams = tuple(
        Stream(
            fingerprint=samples.source.fingerprint,
            path=samples.source.name,
            samples=len(samples),
            shuffle=shuffle_key(config.run.seed, index),
            cut=samples.tokens.stop,
        )
        for index, samples in enumerate(corpus.training)
    )
    return Segment(
        after_step=after_step,
        last_step=last_step,
        position=0,
        batch_size=config.train.global_batch_size,
        seq_len=config.data.seq_len,
        seed=config.run.seed,
        weights=config.data.weights,
        streams=streams,
    )


def _usage_by_path(streams: dict[StreamKey, Stream]) -> collections.defaultdict[str, Usage]:
    totals = collections.defaultdict[str, Usage](Usage)
    for key, stream in streams.items():
        total = totals[stream.path]
        totals[stream.path] = Usage(
            tokens=total.tokens + stream.drawn * key.seq_len,
            passes=total.passes + stream.drawn / stream.samples,
        )
    return totals


def _past_the_discarded(history: list[Segment], history_end: int, rollback: Rollback, data: RunData) -> list[Segment]:
    """Extends a history that ends with step `history_end` by the data that a rollback passes over.

    `skip_steps` counts two kinds of step. Discarded steps have run, and are undone. Further steps have never run, and
    their numbers only measure how much more data to jump over. Only the second kind gets a segment marked `skipped`.

    Suppose that a run goes back from step 120 to step 100, with `skip_steps` 36. Steps 101 to 120 are discarded, and
    keep their segments. A skipped segment for steps 121 to 136 follows. The caller adds the new step 101 after that.
    """
    if rollback.history:
        history = list(rollback.history)
        history_end = min(history[-1].last_step, rollback.from_step)  # It may end with steps discarded earlier.
    last_passed_over = rollback.to_step + rollback.skip_steps
    last_read = min(rollback.from_step, last_passed_over)
    # Where the rollback has no record of the steps that ran, today's config has to stand in for theirs.
    # One further step is planned, so that there is a segment to skip in even if no step is discarded.
    planned = with_steps(history, data, history_end, max(history_end, last_read) + 1)
    already_read = until(planned, last_read)
    if last_passed_over == last_read:
        return already_read

    # The further data comes from the mix of the last discarded step, and not from a later phase's.
    has_discarded_steps = last_read > rollback.to_step
    if has_discarded_steps:
        last_segment = already_read[-1]
        position = last_segment.position_after(last_segment.last_step)
    else:
        last_segment = planned[-1]
        position = last_segment.position_after(last_read)
    skipped = replace(last_segment, after_step=last_read, last_step=last_passed_over, position=position, skipped=True)
    return [*already_read, skipped]
