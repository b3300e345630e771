"""The `stages` key: changes to the config during one run."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from trainer.config.schema import AUTO, KEYS, PATHS, Config
from trainer.config.sources import OVERRIDES, from_mapping
from trainer.config.values import read_value
from trainer.errors import InputError

AFTER_STEP = "after_step"
MASK = "data.document_mask"
SCHEDULE_KEYS = tuple(key for key in Config().select("in_stages") if key.startswith("optim."))
# They change no weight's shape.
_ROPE_KEYS = [
    f"{OVERRIDES}.{name}" for name in ("rope_theta", "rope_scaling", "rope_parameters", "max_position_embeddings")
]
_NAMES = {"data.path": "data.names", "data.val_path": "data.val_names"}
_MAX_STAGES = 256


@dataclass(frozen=True)
class Phase:
    """The steps from one entry of `stages` to the next. A run's first stage has the config as it stands."""

    after_step: int
    last_step: int
    changes: dict[str, Any]
    config: Config  # With the changes of this and all earlier stages, and no `stages` of its own.

    @property
    def steps(self) -> range:
        return range(self.after_step + 1, self.last_step + 1)

    @property
    def begins_a_schedule(self) -> bool:
        return any(key in SCHEDULE_KEYS for key in self.changes)

    @property
    def overrides(self) -> dict[str, Any]:
        """What this stage changes in the model's config."""
        return _overrides(self.changes)


def phases_of(config: Config) -> list[Phase]:
    """Returns the stages that the run reaches, in order. While its length is undecided, it may reach them all."""
    now = config.updated({"stages": []})
    max_steps = config.train.max_steps
    if config.stages and "train.max_steps" in config.undecided:
        max_steps = max(max_steps, config.stages[-1][AFTER_STEP] + 1)
    entries = [{AFTER_STEP: 0}, *(entry for entry in config.stages if entry[AFTER_STEP] < max_steps)]
    ends, stages = [*(entry[AFTER_STEP] for entry in entries[1:]), max_steps], []
    names: dict[str, str] = {}  # By key and path. A name stays with its source, also through a pause.
    for entry, last_step in zip(entries, ends, strict=True):
        changes = {key: value for key, value in entry.items() if key != AFTER_STEP}
        now = _changed(now, changes, names)
        stages.append(Phase(entry[AFTER_STEP], last_step, changes, now))
    return stages


def phases_from(config: Config, step: int) -> list[Phase]:
    """Returns the stage that has this step, and all later ones."""
    stages = phases_of(config)
    return stages[sum(stage.last_step < step for stage in stages[:-1]) :]


def with_stage(config: Config, after_step: int, changes: dict[str, Any]) -> Config:
    """Returns the config with these changes after a step. What the config's own stage sets there stays."""
    entries = {entry[AFTER_STEP]: entry for entry in config.stages}
    entries[after_step] = {AFTER_STEP: after_step} | changes | entries.get(after_step, {})
    return config.updated({"stages": [entries[step] for step in sorted(entries)]})


def keys_beyond_the_schedule(config: Config) -> list[str]:
    """Returns the keys that stages change, other than those of the learning rate's schedule."""
    return [key for entry in config.stages for key in entry if key not in (AFTER_STEP, *SCHEDULE_KEYS)]


def values_of(config: Config, *keys: str, from_step: int = 0) -> list[str]:
    """Returns each path or name that these keys hold in any stage, once."""
    found = [stage.config.flat()[key] for stage in phases_from(config, from_step) for key in keys]
    return list(dict.fromkeys(item for each in found for item in (each if isinstance(each, list) else [each]) if item))


def sources_of(config: Config, from_step: int = 0) -> list[str]:
    return values_of(config, "data.path", "data.val_path", from_step=from_step)


def without_paths(config: Config) -> list[dict[str, Any]]:
    """Returns `stages` as it must be on every node. Data may lie elsewhere on each."""
    return [{key: value for key, value in entry.items() if key not in PATHS} for entry in config.stages]


@contextlib.contextmanager
def naming_the_phase(after_step: int) -> Iterator[None]:
    """Adds to an error which stage it is about."""
    try:
        yield
    except InputError as error:
        if not after_step:
            raise
        raise InputError(f"In the stage after step {after_step}: {error}") from error


def read_stages(label: str, entries: tuple[dict[str, Any], ...]) -> tuple[dict[str, Any], ...]:
    """Gives each entry dotted keys and typed values."""
    if len(entries) > _MAX_STAGES:
        raise InputError(f"{label} has {len(entries):,} entries, and the limit is {_MAX_STAGES}.")
    stages: list[dict[str, Any]] = []
    for number, entry in enumerate(entries, 1):
        source = f"entry {number} of {label}"
        if AFTER_STEP not in entry:
            raise InputError(f"There is no {AFTER_STEP} in {source}. Write, say, {{after_step: 500, optim.lr: 1e-4}}.")
        after_step = read_value(f"{AFTER_STEP} in {source}", entry[AFTER_STEP], int, {"at_least": 1})
        if stages and after_step <= (before := stages[-1][AFTER_STEP]):
            raise InputError(f"{AFTER_STEP} in {source} is {after_step}, but must be above the {before} before it.")
        settings = from_mapping({key: value for key, value in entry.items() if key != AFTER_STEP}, source)
        changes = dict(_read_change(setting.key, setting.value, source) for setting in settings)
        stages.append({AFTER_STEP: after_step, **changes})
    return tuple(stages)


def _read_change(key: str, value: Any, source: str) -> tuple[str, Any]:
    block = key.rpartition(".")[0]
    if key in _ROPE_KEYS or block in _ROPE_KEYS:  # The model's config reads these.
        return key, value
    if not (key in KEYS and KEYS[key].metadata.get("in_stages")):
        allowed = ", ".join([*Config().select("in_stages"), *_ROPE_KEYS[:2]])
        raise InputError(f"{key} is set in {source}, but cannot change during a run. A stage may set {allowed}.")
    if key == MASK and str(value).strip().lower() == AUTO:
        return key, AUTO
    typed = read_value(f"{key} (in {source})", value, KEYS[key].type, KEYS[key].metadata["bounds"])
    return key, list(typed) if isinstance(typed, tuple) else typed


def _overrides(changes: dict[str, Any]) -> dict[str, Any]:
    overrides: dict[str, Any] = {}
    for key in (key for key in changes if key not in KEYS):
        name, _, leaf = key.removeprefix(f"{OVERRIDES}.").partition(".")
        earlier = overrides.get(name)
        overrides[name] = (
            (earlier if isinstance(earlier, dict) else {}) | {leaf: changes[key]} if leaf else changes[key]
        )
    return overrides


def _changed(config: Config, changes: dict[str, Any], known: dict[str, str]) -> Config:
    values, before = {key: value for key, value in changes.items() if key in KEYS}, config.flat()
    for paths, names in _NAMES.items():
        known.update(zip((f"{paths} {path}" for path in before[paths]), before[names], strict=False))
        if paths in values and names not in values and before[names]:
            values[names] = [known.get(f"{paths} {path}", path) for path in values[paths]]
    if len(values.get("data.path", [])) == 1:
        values.setdefault("data.weights", [])
    if values.get("optim.min_lr", 0) is None:
        values["optim.min_lr"] = values.get("optim.lr", config.optim.lr) / 10
    return config.updated(values)
