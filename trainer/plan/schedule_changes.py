"""How the learning rate's schedule goes on from a checkpoint.

A schedule counts from step 0, unless a phase begins another. So a schedule that is to begin at the checkpoint becomes
an entry of the config's `stages`, and later starts of the run keep that entry.
"""

import math
from collections.abc import Iterator
from typing import Any

from trainer.checkpoint.manifest import Manifest
from trainer.checkpoint.start_point import StartPoint
from trainer.config.phases import AFTER_STEP, SCHEDULE_KEYS, config_at, phases_of, with_stage
from trainer.config.schema import Config
from trainer.errors import InputError
from trainer.plan.defaults import warm_up_within
from trainer.plan.schedule import Schedule

_JUMP = 0.1  # A rate that differs by more than this share from the one that the run was heading for has jumped.


def schedule_after(config: Config, saved: Manifest | None) -> Schedule:
    """A schedule begins at the rate that the run really reached, which a new train.max_steps must not change."""
    if not saved:
        return Schedule(config)
    then = _saved_schedule(saved)
    steps = (entry[AFTER_STEP] for entry in config.stages if entry[AFTER_STEP] <= saved.step)
    return Schedule(config, {step: then.at(step) for step in steps})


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
    if point.is_branch:
        changes = _schedule_of_a_branch(config, saved, changes)
    elif not changes and _has_the_same_budget(config, saved) and _jumps(config, saved):
        changes = _rest_of_the_decay(config, saved.step)
    elif schedule_after(config, saved).schedule_start(saved.step) == 0:
        return config  # The run follows the config's own keys, so a change of them takes effect as it is.
    return with_stage(config, saved.step, changes) if changes else config


def _has_the_same_budget(config: Config, saved: Manifest) -> bool:
    """With the same tokens to go, a new last step only follows from another batch, and asks for no other rate."""
    budget = config.train.max_tokens
    return budget is not None and budget == saved.run_config.train.max_tokens


def _rest_of_the_decay(config: Config, step: int) -> dict[str, Any]:
    """Returns a schedule that falls from the rate which the run has reached. What is left of `wsd` is a line."""
    schedule = config_at(config, step + 1).optim.schedule
    return {"optim.schedule": "linear" if schedule == "wsd" else schedule}


def _schedule_of_a_branch(config: Config, parent: Manifest, changes: dict[str, Any]) -> dict[str, Any]:
    """Returns the schedule's keys for a branch's first phase. `changes` are those that differ from the parent's."""
    has_its_own_schedule = schedule_after(config, parent).schedule_start(parent.step + 1) == parent.step
    if has_its_own_schedule:
        return changes

    branch = config_at(config, parent.step + 1).updated(changes)
    optim = branch.optim
    if _needs_the_whole_schedule(branch, parent, sets_the_rate="optim.lr" in changes):
        warm_up = warm_up_within(config.train.max_steps - parent.step, optim.warmup_steps)
        return {"optim.lr": optim.lr, "optim.warmup_steps": warm_up} | changes
    if changes.get("optim.warmup_steps"):  # A warm-up rises to the peak, and not to the rate that was reached.
        return {"optim.lr": optim.lr} | changes
    if not changes and _jumps(config, parent):  # Only the length is new.
        return {"optim.schedule": optim.schedule}
    return changes


def _needs_the_whole_schedule(branch: Config, parent: Manifest, sets_the_rate: bool) -> bool:
    """Whether the parent's rate has decayed to its end, and the branch has more to learn than that rate allows."""
    parents_config = config_at(parent.run_config, parent.step)
    reached = _saved_schedule(parent).at(parent.step)
    has_decayed = parent.step >= parent.run_config.train.max_steps and reached < parents_config.optim.lr
    anneals_further = not sets_the_rate and (branch.optim.min_lr or 0.0) < reached
    if not has_decayed or anneals_further:
        return False
    return reached == 0 or branch.data.path != parents_config.data.path


def refuse_a_rate_of_zero(config: Config, point: StartPoint) -> None:
    """Refuses a phase that would take over a rate of 0, and so train nothing."""
    rates = schedule_after(config, point.saved)
    for phase in phases_of(config)[1:]:
        takes_over = phase.begins_a_schedule and "optim.lr" not in phase.changes
        is_ahead = phase.after_step >= point.step
        if takes_over and is_ahead and phase.config.optim.lr and not rates.peak_in(phase.steps):
            raise InputError(
                f"The schedule after step {phase.after_step} would begin at a rate of 0, and stay there. Give it a "
                f"rate: stages=[{{after_step: {phase.after_step}, optim.lr: RATE}}]."
            )


def schedule_warnings(config: Config, point: StartPoint) -> Iterator[str]:
    """Yields what the changes to a checkpoint's schedule will do that the user may not expect."""
    saved = point.saved
    if not saved or not 0 < saved.step < config.train.max_steps:
        return
    rates = schedule_after(config, saved)
    before = saved.run_config.optim
    now = config.optim
    expected = _saved_schedule(saved).at(saved.step + 1)
    rate = rates.at(saved.step + 1)
    jump = f"The rate jumps from {expected:.3g} to {rate:.3g}"
    if now.lr > before.lr and rate > (1 + _JUMP) * expected:
        yield f"{jump}, since optim.lr was {before.lr:g} and is now {now.lr:g}. If you did not mean that, set it again."

    began_after = rates.schedule_start(saved.step + 1)
    if began_after == saved.step:
        return
    remedy = f"A schedule that begins here is a stage: stages=[{{after_step: {saved.step}, optim.KEY: VALUE}}]."
    if now.warmup_steps != before.warmup_steps and 0 < now.warmup_steps <= saved.step:
        cause = f"it counts from step 0 and the run is at {saved.step}"
        yield f"optim.warmup_steps gives no warm-up, since {cause}. {remedy}"
    if now.lr == before.lr and _jumps(config, saved):
        yield f"{jump}, since the schedule counts from step {began_after}. {remedy}"


def _jumps(config: Config, saved: Manifest) -> bool:
    """Whether the next step's rate is far from the one that the run was heading for, with no phase that asks for it."""
    rates = schedule_after(config, saved)
    if rates.schedule_start(saved.step + 1) == saved.step:
        return False
    expected = _saved_schedule(saved).at(saved.step + 1)
    return not math.isclose(rates.at(saved.step + 1), expected, rel_tol=_JUMP)


def _saved_schedule(saved: Manifest) -> Schedule:
    return Schedule(saved.run_config, {int(step): rate for step, rate in saved.rates.items()})
