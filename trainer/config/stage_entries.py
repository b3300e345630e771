"""Reads the entries of the `stages` key as users write them."""

from typing import Any

from trainer.config.phases import AFTER_STEP, MASK
from trainer.config.schema import AUTO, KEYS, Config
from trainer.config.sources import OVERRIDES, from_mapping
from trainer.config.values import read_value
from trainer.errors import InputError

_MAX_ENTRIES = 256
# They change no weight's shape.
_ROPE_KEYS = [
    f"{OVERRIDES}.{name}" for name in ("rope_theta", "rope_scaling", "rope_parameters", "max_position_embeddings")
]


def read_stages(label: str, entries: tuple[dict[str, Any], ...]) -> tuple[dict[str, Any], ...]:
    """Gives each entry dotted keys and typed values."""
    if len(entries) > _MAX_ENTRIES:
        raise InputError(f"{label} has {len(entries):,} entries, and the limit is {_MAX_ENTRIES}.")
    typed_entries = []
    previous_step = 0
    for number, entry in enumerate(entries, 1):
        source = f"entry {number} of {label}"
        if AFTER_STEP not in entry:
            raise InputError(f"There is no {AFTER_STEP} in {source}. Write, say, {{after_step: 500, optim.lr: 1e-4}}.")
        after_step = read_value(f"{AFTER_STEP} in {source}", entry[AFTER_STEP], int, {"at_least": 1})
        if after_step <= previous_step:
            raise InputError(
                f"{AFTER_STEP} in {source} is {after_step}, but must be above the {previous_step} before it."
            )
        previous_step = after_step

        settings = from_mapping({key: value for key, value in entry.items() if key != AFTER_STEP}, source)
        changes = {setting.key: _read_change(setting.key, setting.value, source) for setting in settings}
        typed_entries.append({AFTER_STEP: after_step, **changes})
    return tuple(typed_entries)


def _read_change(key: str, value: Any, source: str) -> Any:
    block = key.rpartition(".")[0]
    if key in _ROPE_KEYS or block in _ROPE_KEYS:  # The model's config reads these.
        return value
    if not (key in KEYS and KEYS[key].metadata.get("in_stages")):
        allowed = ", ".join([*Config().select("in_stages"), *_ROPE_KEYS[:2]])
        raise InputError(f"{key} is set in {source}, but cannot change during a run. A stage may set {allowed}.")
    if key == MASK and str(value).strip().lower() == AUTO:
        return AUTO
    typed = read_value(f"{key} (in {source})", value, KEYS[key].type, KEYS[key].metadata["bounds"])
    return list(typed) if isinstance(typed, tuple) else typed
