"""Decides `data.document_mask=auto` for each phase.

A phase that trains on examples gets the mask. Any other phase stays at `auto`, which from here on means: there is no
mask, so a sample holds only one example. That is also what a device that cannot mask gets.
"""

from collections.abc import Callable

from trainer.checkpoint.start_point import StartPoint
from trainer.config.phases import AFTER_STEP, MASK, Phase, config_at, phases_of, sources_of
from trainer.config.schema import AUTO, Config

HoldsExamples = Callable[[str], bool]  # Takes an item of `data.path`.


def with_masks(
    config: Config, point: StartPoint, holds_examples: HoldsExamples, can_mask: bool, from_step: int
) -> Config:
    """Writes each decision into the phase in which it changes. The data of phases before `from_step` may be gone."""
    still_in_use = sources_of(config, from_step)
    decided = config
    in_force: bool | str = AUTO
    for phase in phases_of(config):
        is_set_here = MASK in phase.changes
        if MASK not in phase.config.undecided:
            in_force = phase.config.data.document_mask
            continue
        if phase.after_step and not is_set_here and "data.path" not in phase.changes:
            continue

        paths = [path for path in phase.config.data.path if path in still_in_use]
        has_examples = any(map(holds_examples, paths))
        mask = _mask_for(phase, point, has_examples, can_mask)
        if not phase.after_step:
            decided = decided.updated({MASK: mask})
        elif is_set_here or mask != in_force:
            decided = _with_mask_after(decided, phase.after_step, mask)
        in_force = mask
    return decided


def _mask_for(phase: Phase, point: StartPoint, has_examples: bool, can_mask: bool) -> bool | str:
    fresh = True if has_examples and can_mask else AUTO
    if not point.saved:
        return fresh

    step = min(max(phase.after_step + 1, point.step), phase.last_step)
    stored = config_at(point.saved.run_config, step)
    has_begun = point.is_resume and phase.after_step < point.step
    has_its_data = has_begun or stored.data.path == phase.config.data.path
    masks_text = step == point.step and "examples" not in point.saved.data  # Only the user turns the mask on for text.
    if stored.data.document_mask and (has_its_data or masks_text):
        return True if can_mask else AUTO
    if point.is_resume and has_its_data and has_examples:  # It has packed them with no mask, or has had them alone.
        return stored.flat()[MASK]
    return fresh


def _with_mask_after(config: Config, after_step: int, mask: bool | str) -> Config:
    stages = [entry | {MASK: mask} if entry[AFTER_STEP] == after_step else entry for entry in config.stages]
    return config.updated({"stages": stages})
