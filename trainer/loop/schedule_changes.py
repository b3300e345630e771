"""How the learning rate's schedule goes on from a checkpoint. Needs no torch.

A schedule counts from step 0, unless a stage begins another. So a schedule that is to begin at the checkpoint becomes
a stage of the config, and later starts of the run keep that stage.
"""

import math
from collections.abc import Iterator
from typing import Any

from trainer.checkpoint.manifest import Manifest
from trainer.checkpoint.start_point import StartPoint
from trainer.config.schema import Config
from trainer.config.stages import AFTER_STEP, SCHEDULE_KEYS, stages_from, stages_of, with_stage
from trainer.errors import InputError
from trainer.optim.schedule import Rates

_JUMP = 0.1  # A rate that differs by more than this share from the one that the run was heading for has jumped.


def rates_after(config: Config, saved: Manifest | None) -> Rates:
    """A schedule begins at the rate that the run really reached, which a new train.max_steps must not change."""
    if not saved:
        return Rates(config)
    then = _saved_rates(saved)
    steps = (entry[AFTER_STEP] for entry in config.stages if entry[AFTER_STEP] <= saved.step)
    return Rates(config, {step: then.at(step) for step in steps})


def with_schedule_from(config: Config, point: StartPoint) -> Config:
    """Keeps the schedules that the checkpoint's run had begun, and begins a new one at the checkpoint if need be."""
    saved = point.saved
    if not saved or not saved.step:
        return config
    for entry in saved.run_config.stages:
        schedule = {key: value for key, value in entry.items() if key in SCHEDULE_KEYS}
        if schedule and entry[AFTER_STEP] < saved.step:
            config = with_stage(config, entry[AFTER_STEP], schedule)
    if saved.step >= config.train.max_steps:
        return config

    before = saved.run_config.flat()
    now = config.flat()
    changes = {key: now[key] for key in SCHEDULE_KEYS if now[key] != before[key]}
    # A stage's schedule overrides the config's own keys, so there a change would otherwise have no effect.
    follows_a_stage = rates_after(config, saved).schedule_of(saved.step) > 0
    if changes and (point.is_branch or follows_a_stage):
        return with_stage(config, saved.step, changes)
    if point.is_branch and _jumps(config, saved):
        return with_stage(config, saved.step, _schedule_for_a_new_length(config, saved))
    return config


def _schedule_for_a_new_length(config: Config, saved: Manifest) -> dict[str, Any]:
    """Returns the stage for a branch that changes only its length. It goes on from the rate that the run has reached.

    Where the parent's schedule has ended, little or no rate is left. So new data then gets the whole schedule anew.
    """
    stage = stages_from(config, saved.step + 1)[0].config
    parents_stage = stages_from(saved.run_config, saved.step)[0].config
    has_ended = saved.step >= saved.run_config.train.max_steps
    has_new_data = stage.data.path != parents_stage.data.path
    changes: dict[str, Any] = {"optim.schedule": stage.optim.schedule}
    if has_ended and (has_new_data or not _saved_rates(saved).at(saved.step)):
        changes["optim.lr"] = stage.optim.lr
        changes["optim.warmup_steps"] = min(stage.optim.warmup_steps, config.train.max_steps - saved.step)
    return changes


def refuse_a_rate_of_zero(config: Config, point: StartPoint) -> None:
    """Refuses a stage that would take over a rate of 0, and so train nothing."""
    rates = rates_after(config, point.saved)
    for stage in stages_of(config)[1:]:
        takes_over = stage.begins_a_schedule and "optim.lr" not in stage.changes
        is_ahead = stage.after_step >= point.step
        if takes_over and is_ahead and stage.config.optim.lr and not rates.peak_in(stage.steps):
            raise InputError(
                f"The schedule after step {stage.after_step} would begin at a rate of 0, and stay there. Give it a "
                f"rate: stages=[{{after_step: {stage.after_step}, optim.lr: RATE}}]."
            )


def schedule_warnings(config: Config, point: StartPoint) -> Iterator[str]:
    """Yields what a resume's changes to the schedule will not do, although they may seem to."""
    saved = point.saved
    if not saved or not 0 < saved.step < config.train.max_steps:
        return
    rates = rates_after(config, saved)
    first_step = rates.schedule_of(saved.step + 1)
    if first_step == saved.step:
        return

    before = saved.run_config.optim
    now = config.optim
    remedy = f"A schedule that begins here is a stage: stages=[{{after_step: {saved.step}, optim.KEY: VALUE}}]."
    if now.warmup_steps != before.warmup_steps and 0 < now.warmup_steps <= saved.step:
        cause = f"it counts from step 0 and the run is at {saved.step}"
        yield f"optim.warmup_steps gives no warm-up, since {cause}. {remedy}"
    if now.lr == before.lr and _jumps(config, saved):
        expected = _saved_rates(saved).at(saved.step + 1)
        jump = f"The rate jumps from {expected:.3g} to {rates.at(saved.step + 1):.3g}"
        yield f"{jump}, since the schedule counts from step {first_step}. {remedy}"


def _jumps(config: Config, saved: Manifest) -> bool:
    """Whether the next step's rate is far from the one that the run was heading for, with no stage that asks for it."""
    rates = rates_after(config, saved)
    if rates.schedule_of(saved.step + 1) == saved.step:
        return False
    expected = _saved_rates(saved).at(saved.step + 1)
    return not math.isclose(rates.at(saved.step + 1), expected, rel_tol=_JUMP)


def _saved_rates(saved: Manifest) -> Rates:
    return Rates(saved.run_config, {int(step): rate for step, rate in saved.rates.items()})
