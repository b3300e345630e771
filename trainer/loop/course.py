"""A run's course from where a start begins: which samples and which rate each step gets. Needs no torch."""

import collections
import math
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from fractions import Fraction
from typing import Any

from trainer.checkpoint.manifest import FILE_DIGESTS, Manifest
from trainer.checkpoint.rollbacks import Rollback
from trainer.checkpoint.upgrade import segments_of
from trainer.config.schema import Config
from trainer.config.stages import AFTER_STEP, stages_from, stages_of
from trainer.data.run_data import RunData
from trainer.data.segments import Segment, reached, segment_of, trained_on, until
from trainer.optim.schedule import Rates

_JUMP = 0.1  # A rate that differs by more than this share from the one that the run was heading for has jumped.


@dataclass(frozen=True)
class Course:
    config: Config
    segments: list[Segment]  # To the run's end.
    rates: Rates

    @classmethod
    def of(cls, config: Config, data: RunData, saved: Manifest | None, pending: Sequence[Rollback] = ()) -> "Course":
        """Plans on from a checkpoint, past the data that the `pending` rollbacks skip."""
        first = step = saved.step if saved else 0
        history = segments_of(saved, data) if saved else []
        for rollback in pending:
            end = rollback.to_step + rollback.skip_steps
            ran = min(rollback.from_step, end)
            planned = data.planned(history, step, max(step, ran) + 1)
            history, step = until(planned, ran), rollback.to_step
            # What is skipped beyond the steps that ran comes out of their stage, and not out of later ones.
            if end > ran and (last := segment_of(planned, max(ran, step + 1))):
                history.append(
                    replace(last, after_step=ran, last_step=end, position=last.position_after(ran), skipped=True)
                )
        return cls(config, data.planned(history, first, config.train.max_steps), rates_after(config, saved))

    def segment_of(self, step: int) -> Segment:
        segment = segment_of(self.segments, step)
        assert segment, f"Step {step} lies outside the run."
        return segment

    def position_after(self, step: int) -> int:
        return self.segment_of(step).position_after(step)

    def state_at(self, step: int, data: RunData) -> dict[str, Any]:
        """Returns the fields with which a manifest says where the data and the schedule stand."""
        history, corpus = until(self.segments, step), data.at(step)
        return {
            "data": corpus.identity() | {FILE_DIGESTS: corpus.file_digests()},
            "segments": [asdict(segment) for segment in history],
            "rates": {str(at): rate for at, rate in self.rates.reached.items()},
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


def config_for_epochs(config: Config, data: RunData, saved: Manifest | None) -> Config:
    """Sets `train.max_steps` to the step that completes `train.epochs`. An epoch has as many samples as all sources.

    What the run has trained on counts, so a resume or a rollback keeps the end. A branch on new data begins anew.
    """
    step, history = (saved.step, segments_of(saved, data)) if saved else (0, [])
    segment, done = data.planned([], step, step + 1)[-1], trained_on(history)
    wanted = Fraction(str(config.train.epochs)) * sum(stream.samples for stream in segment.streams)
    left = max(0, math.ceil((wanted - sum(done[key] for key in segment.keys())) / segment.batch_size))  # noqa: SIM118
    return config.updated({"train.max_steps": step + left})


def rates_after(config: Config, saved: Manifest | None) -> Rates:
    """A schedule begins at the rate that the run really reached, which a new train.max_steps must not change."""
    if not saved:
        return Rates(config)
    then = _saved_rates(saved)
    steps = (entry[AFTER_STEP] for entry in config.stages if entry[AFTER_STEP] <= saved.step)
    return Rates(config, {step: then.at(step) for step in steps})


def schedule_warnings(config: Config, saved: Manifest | None) -> Iterator[str]:
    """Yields what a resume's or a branch's changes to the schedule will not do, although they may seem to."""
    rates = rates_after(config, saved)
    for stage in stages_of(config)[1:]:
        if stage.begins_a_schedule and "optim.lr" not in stage.changes and not rates.peak_in(stage.steps):
            yield f"The stage after step {stage.after_step} begins at a rate of 0, and stays there. Give it optim.lr."
    if not saved or not 0 < saved.step < config.train.max_steps:
        return
    yield from _dropped_stages(config, saved)
    step, before = saved.step, saved.run_config.optim
    own_schedule, optim = rates.schedule_of(step + 1), config.optim
    remedy = f"A schedule that begins here is a stage: stages=[{{after_step: {step}, optim.KEY: VALUE}}]."
    if optim.warmup_steps != before.warmup_steps and (own_schedule or 0 < optim.warmup_steps <= step):
        yield f"optim.warmup_steps gives no warm-up, since it counts from step 0 and the run is at {step}. {remedy}"
    if optim.lr != before.lr and own_schedule:
        yield f"optim.lr has no effect, since the stage after step {own_schedule} has a schedule of its own. {remedy}"
    peak, is_branch = (
        rates.peak_in(range(step + 1, config.train.max_steps + 1)),
        config.run.dir != saved.config["run.dir"],
    )
    if is_branch and optim.lr != before.lr and not own_schedule and peak < optim.lr / 2:
        yield f"The rate is at most {peak:.3g} from here, and not optim.lr, since it counts from step 0. {remedy}"
    expected, rate = _saved_rates(saved).at(step + 1), rates.at(step + 1)
    if own_schedule != step and optim.lr == before.lr and not math.isclose(rate, expected, rel_tol=_JUMP):
        jump = f"The rate jumps from {expected:.3g} to {rate:.3g}"
        yield f"{jump}, since the schedule counts from step {own_schedule}. {remedy}"


def _dropped_stages(config: Config, saved: Manifest) -> Iterator[str]:
    """Finds what a branch loses because its config lacks a stage that its parent had begun."""
    steps = [entry[AFTER_STEP] for entry in config.stages]
    named = {key for entry in config.stages if entry[AFTER_STEP] <= saved.step for key in entry}
    first, now = saved.run_config.flat(), stages_from(config, saved.step + 1)[0].config.flat()
    for entry in (entry for entry in saved.run_config.stages if entry[AFTER_STEP] < saved.step):
        lost = [key for key in entry if key not in named and key != AFTER_STEP and now.get(key) == first.get(key)]
        if entry[AFTER_STEP] not in steps and lost:
            yield (
                f"The checkpoint's run had a stage after step {entry[AFTER_STEP]}, and this config has none. So "
                f"{', '.join(lost)} go back to what they were before it. To keep them, list that stage too."
            )


def _saved_rates(saved: Manifest) -> Rates:
    return Rates(saved.run_config, {int(step): rate for step, rate in saved.rates.items()})
