"""Compares the stages of a config with those that a checkpoint's run had begun."""

from typing import Any

from trainer.checkpoint.manifest import Manifest
from trainer.config.phases import AFTER_STEP, MASK, SCHEDULE_KEYS, config_at
from trainer.config.schema import KEYS, Config
from trainer.config.sources import OVERRIDES
from trainer.errors import InputError

# A stage that has begun may change in these. Data is recognised by its tokens, and the others leave the weights alone.
# The mask is compared on its own, since a stage's `auto` may have been decided.
_FREE_IN_STAGES = {
    MASK,
    *("data.path", "data.names", "data.val_path", "data.val_names", "train.micro_batch_size", "train.recompute"),
    *(key for key in KEYS if key.startswith(("checkpoint.", "eval."))),
}
# A branch keeps its parent's schedule anyway, and the others leave the weights alone.
_MAY_GO_BACK = {*SCHEDULE_KEYS, *_FREE_IN_STAGES} - {"data.path"}


def require_same_stages(config: Config, manifest: Manifest) -> None:
    """Refuses a change to what the stages that have begun train on, and to their rates."""
    before = _begun_entries(manifest.run_config, manifest.step)
    now = _begun_entries(config, manifest.step)
    for after_step in sorted(before.keys() | now.keys()):
        if before.get(after_step) != now.get(after_step):
            raise InputError(
                f"The run is at step {manifest.step}, but its stage after step {after_step} was "
                f"{before.get(after_step, 'not there')}, and is now {now.get(after_step, 'gone')}. A stage that has "
                f"begun cannot change. Add one with after_step {manifest.step} or later, or branch into a new run.dir."
            )


def _begun_entries(config: Config, step: int) -> dict[int, dict[str, Any]]:
    """Returns the entries of `stages` that have begun by a step, with only the keys that must not change."""
    entries = {}
    for entry in config.stages:
        if entry[AFTER_STEP] < step:
            entries[entry[AFTER_STEP]] = {key: value for key, value in entry.items() if key not in _FREE_IN_STAGES}
    return entries


def refuse_dropped_stages(config: Config, parent: Manifest) -> None:
    """Refuses a branch that would go back to an earlier length, mix or RoPE only because it lacks a parent's stage."""
    own_steps = [entry[AFTER_STEP] for entry in config.stages if entry.keys() - {AFTER_STEP, *SCHEDULE_KEYS}]
    named = {key for entry in config.stages if entry[AFTER_STEP] <= parent.step for key in entry}
    at_first = parent.run_config.flat()
    now = config_at(config, parent.step + 1).flat()
    at_the_branch = config_at(parent.run_config, parent.step).flat()

    def goes_back(key: str) -> bool:
        if key not in KEYS:  # One of `model.overrides`.
            return now[OVERRIDES] == at_first[OVERRIDES]
        return now[key] == at_first[key] and now[key] != at_the_branch[key]

    for entry in parent.run_config.stages:
        after_step = entry[AFTER_STEP]
        if after_step >= parent.step or after_step in own_steps:
            continue
        lost = [key for key in entry if key not in (AFTER_STEP, *_MAY_GO_BACK, *named) and goes_back(key)]
        if now["data.path"] != at_the_branch["data.path"]:  # The parent's weights were for other sources.
            lost = [key for key in lost if key != "data.weights"]
        if lost:
            raise InputError(
                f"The checkpoint's run had a stage after step {after_step}, and this config has none. So "
                f"{', '.join(lost)} would go back to what they were before it. To keep them, list that stage too. "
                f"To go back, set them in a stage after step {parent.step}."
            )
