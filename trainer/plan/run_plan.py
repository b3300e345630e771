"""A run's course from where a start begins: which samples and which rate each step gets."""

import collections
import math
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any

from trainer.checkpoint.manifest import FILE_DIGESTS, Manifest
from trainer.checkpoint.rollbacks import Rollback
from trainer.checkpoint.start_point import StartPoint
from trainer.config.schema import Config
from trainer.data.held_out import TrainedFiles, trained_files
from trainer.data.run_data import RunData
from trainer.data.segments import Segment, reached, segment_of, trained_on, until
from trainer.plan.schedule import Schedule
from trainer.plan.schedule_changes import schedule_after


@dataclass(frozen=True)
class Course:
    config: Config
    segments: list[Segment]  # To the run's end.
    rates: Schedule
    trained_before: TrainedFiles  # By the checkpoint.

    @classmethod
    def of(cls, config: Config, data: RunData, point: StartPoint) -> "Course":
        """Plans on from a checkpoint, past the data that the pending rollbacks skip."""
        saved = point.saved
        history = saved.history if saved else []
        step = point.step
        for rollback in point.pending_rollbacks:
            history = _past_the_discarded(history, step, rollback, data)
            step = rollback.to_step
        segments = data.planned(history, point.step, config.train.max_steps)
        return cls(config, segments, schedule_after(config, saved), saved.trained_files if saved else {})

    def segment_of(self, step: int) -> Segment:
        segment = segment_of(self.segments, step)
        assert segment, f"Step {step} lies outside the run."
        return segment

    def position_after(self, step: int) -> int:
        return self.segment_of(step).position_after(step)

    def state_at(self, step: int, data: RunData) -> dict[str, Any]:
        """Returns the fields with which a manifest says where the data and the schedule stand."""
        corpus = data.at(step)
        begun = [each for stage, each in zip(data.stages, data.corpora, strict=True) if stage.after_step < step]
        cuts = [(samples.source, samples.tokens.stop) for each in begun for samples in each.training]
        return {
            "data": corpus.identity() | {FILE_DIGESTS: corpus.file_digests()},
            "segments": [segment.to_json() for segment in until(self.segments, step)],
            "rates": {str(at): rate for at, rate in self.rates.reached.items()},
            "trained_files": trained_files(cuts, self.trained_before),
        }

    def usage(self, data: RunData, step: int | None = None) -> dict[str, tuple[int, float]]:
        """Returns the tokens and the passes that the run has taken from each source by a step, or by its end."""
        names = {samples.source.name: samples.name for samples in data.training}
        totals = collections.defaultdict[str, tuple[int, float]](lambda: (0, 0.0))
        for key, stream in reached(self.segments if step is None else until(self.segments, step)).items():
            if stream.path in names:
                tokens, passes = totals[names[stream.path]]
                totals[names[stream.path]] = tokens + stream.drawn * key.seq_len, passes + stream.drawn / stream.samples
        return {name: totals[name] for name in names.values()}


def _past_the_discarded(history: list[Segment], step: int, rollback: Rollback, data: RunData) -> list[Segment]:
    """Returns the history with the data that a rollback passes over. The one that is given ends after `step`."""
    if rollback.history:
        history = list(rollback.history)
        step = min(history[-1].last_step, rollback.from_step)  # It may end with steps that were discarded before.
    last_skipped = rollback.to_step + rollback.skip_steps
    last_read = min(rollback.from_step, last_skipped)
    # Only a run of an earlier release has steps that left no record. Today's config has to stand in for theirs.
    planned = data.planned(history, step, max(step, last_read) + 1)
    history = until(planned, last_read)
    if last_skipped == last_read:
        return history

    # What is skipped beyond the steps that ran comes out of their stage, and not out of later ones.
    if last_read > rollback.to_step:
        last = history[-1]
        position = last.position_after(last.last_step)
    else:
        last = planned[-1]
        position = last.position_after(last_read)
    return [*history, replace(last, after_step=last_read, last_step=last_skipped, position=position, skipped=True)]


def config_for_epochs(config: Config, data: RunData, saved: Manifest | None) -> Config:
    """Sets `train.max_steps` to the step that completes `train.epochs`. An epoch has as many samples as all sources.

    What the run has trained on counts, so a resume or a rollback keeps the end. A branch on new data begins anew.
    """
    step, history = (saved.step, saved.history) if saved else (0, [])
    segment, done = data.planned([], step, step + 1)[-1], trained_on(history)
    wanted = Fraction(str(config.train.epochs)) * sum(stream.samples for stream in segment.streams)
    left = max(0, math.ceil((wanted - sum(done[key] for key in segment.keys())) / segment.batch_size))  # noqa: SIM118
    return config.updated({"train.max_steps": step + left})
