"""Three keys can set a run's length. The one that was set last replaces the others, so each can override a recipe."""

from collections.abc import Sequence

from trainer.config.schema import AUTO
from trainer.config.sources import ALWAYS_SAVED, OVERRIDES, Setting
from trainer.config.values import is_null
from trainer.errors import InputError

MAX_STEPS = "train.max_steps"
MAX_TOKENS = "train.max_tokens"
EPOCHS = "train.epochs"
LENGTH_KEYS = (MAX_STEPS, MAX_TOKENS, EPOCHS)


def with_one_length(settings: Sequence[Setting]) -> list[Setting]:
    """Returns the settings without the lengths that a later one replaces. Refuses two that have no order."""
    newest = {setting.key: setting for setting in settings if setting.key in LENGTH_KEYS}
    in_force = [setting for setting in settings if newest.get(setting.key) is setting and not is_null(setting.value)]
    if not in_force:
        return list(settings)

    winner = _winner(in_force, settings)
    replaced = {setting.key for setting in in_force} - {winner}
    if winner == EPOCHS:  # Where the data is not at hand, `plan` falls back on the steps.
        replaced.discard(MAX_STEPS)
    return [setting for setting in settings if setting.key not in replaced]


def _winner(in_force: list[Setting], settings: Sequence[Setting]) -> str:
    """Returns the key that holds, of those that the last source has set."""
    last = in_force[-1]
    rivals = {setting.key: setting for setting in in_force if _place(setting) == _place(last)}
    if MAX_TOKENS not in rivals:
        return EPOCHS if EPOCHS in rivals and rivals[EPOCHS].source == last.source else last.key

    # A run's saved config has the budget, and beside it the step that followed from the budget.
    keys_of_source = {setting.key for setting in settings if setting.source == last.source}
    is_saved_config = keys_of_source >= set(ALWAYS_SAVED) - {OVERRIDES}  # Each override is a setting of its own.
    for key, setting in rivals.items():
        gives_way = key == MAX_STEPS and (is_saved_config or str(setting.value).strip().lower() == AUTO)
        if key != MAX_TOKENS and not gives_way:
            raise InputError(
                f"{MAX_TOKENS} ({rivals[MAX_TOKENS].value}) and {key} ({setting.value}) are both set in "
                f"{_place(setting)}, and each gives the run's length. Remove one."
            )
    return MAX_TOKENS


def _place(setting: Setting) -> str:
    """Each variable is named as a source of its own, but variables have no order."""
    return "the environment" if setting.source.startswith("TRAINER_") else setting.source
