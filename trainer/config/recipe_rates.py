"""A recipe's learning rate suits the job that the recipe was written for. For another job, the defaults decide."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from trainer.config.lengths import MAX_TOKENS
from trainer.config.sources import Setting, recipes
from trainer.config.values import is_null
from trainer.storage.textfile import read_text

_RATE_KEYS = ("optim.lr", "optim.min_lr", "optim.warmup_steps", "optim.weight_decay")


def is_recipe(path: Path) -> bool:
    """Whether a file is a recipe, or an unchanged copy of one. The numbers in any other file are the user's."""
    return path.is_file() and read_text(path) in map(read_text, recipes().values())


def suiting_the_job(recipe: Sequence[Setting], later: Sequence[Setting]) -> list[Setting]:
    """Returns the recipe's settings, without those that no longer suit the job once `later` has changed it."""
    before = {setting.key: setting.value for setting in recipe}
    after = before | {setting.key: setting.value for setting in later}
    dropped: set[str] = set()
    if _uses_lora(before) != _uses_lora(after):
        dropped.update(_RATE_KEYS)
    if _has_weights(before) != _has_weights(after):
        dropped.update(_RATE_KEYS)
        if not after.get("stages"):  # Stages begin at steps that were chosen for the recipe's length.
            dropped.add("train.max_steps")
    if not is_null(after.get(MAX_TOKENS)):  # The recipe's warm-up could take up most of a smaller budget.
        dropped.add("optim.warmup_steps")
    return [setting for setting in recipe if setting.key not in dropped]


def _has_weights(values: dict[str, Any]) -> bool:
    return not is_null(values.get("model.init_from"))


def _uses_lora(values: dict[str, Any]) -> bool:
    return str(values.get("lora.rank", 0)).strip() != "0"
