"""A run's phases. A stage is an entry of the `stages` key, and a phase is the steps that run under one config.

So a run with two stages has three phases. Messages and the manual say "stage" for both. A `PipelineStage` is unrelated.
"""

import bisect
import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from trainer.config.schema import KEYS, LORA_ALSO_TRAIN, PATHS, Config
from trainer.config.sources import OVERRIDES
from trainer.errors import InputError

AFTER_STEP = "after_step"
ALSO_TRAIN = "lora.also_train"
ALSO_TRAIN_BOTH = f"{ALSO_TRAIN}=[{','.join(LORA_ALSO_TRAIN)}]"  # As a user would type it.
MASK = "data.document_mask"
ONLY = "train.only"
SCHEDULE_KEYS = tuple(key for key in Config().select("in_stages") if key.startswith("optim."))
_NAMES_OF_PATHS = {"data.path": "data.names", "data.val_path": "data.val_names"}


@dataclass(frozen=True)
class Phase:
    """Steps that have one config. A run's first phase has the config as it stands."""

    after_step: int
    last_step: int
    changes: dict[str, Any]
    config: Config  # With the changes of this and all earlier phases, and no `stages` of its own.

    @property
    def steps(self) -> range:
        return range(self.after_step + 1, self.last_step + 1)

    def steps_between(self, after_step: int, last_step: int) -> range:
        """Returns the steps that this phase shares with a stretch of the run."""
        return range(max(after_step, self.after_step) + 1, min(last_step, self.last_step) + 1)

    @property
    def begins_a_schedule(self) -> bool:
        return any(key in SCHEDULE_KEYS for key in self.changes)

    @property
    def overrides(self) -> dict[str, Any]:
        """What this phase changes in the model's config."""
        overrides: dict[str, Any] = {}
        for key, value in self.changes.items():
            if key in KEYS:
                continue
            name, _, leaf = key.removeprefix(f"{OVERRIDES}.").partition(".")
            if not leaf:
                overrides[name] = value
                continue
            earlier = overrides.get(name)
            block = earlier if isinstance(earlier, dict) else {}
            overrides[name] = block | {leaf: value}
        return overrides


def phases_of(config: Config) -> list[Phase]:
    """Returns the phases that the run reaches, in order. While its length is undecided, it may reach them all."""
    max_steps = config.train.max_steps
    if config.stages and "train.max_steps" in config.undecided:
        max_steps = max(max_steps, config.stages[-1][AFTER_STEP] + 1)
    reached_entries = [entry for entry in config.stages if entry[AFTER_STEP] < max_steps]
    entries = [{AFTER_STEP: 0}, *reached_entries]
    last_steps = [entry[AFTER_STEP] for entry in reached_entries] + [max_steps]

    phases = []
    current = config.updated({"stages": []})
    source_names: dict[tuple[str, str], str] = {}
    for entry, last_step in zip(entries, last_steps, strict=True):
        changes = {key: value for key, value in entry.items() if key != AFTER_STEP}
        source_names |= _source_names(current)
        current = _changed(current, changes, source_names)
        phases.append(Phase(entry[AFTER_STEP], last_step, changes, current))
    return phases


def phase_index(phases: Sequence[Phase], step: int) -> int:
    """Finds the phase that has a step. The first also gets any earlier step, and the last any later one."""
    index = bisect.bisect_left(phases, step, key=lambda phase: phase.last_step)
    return min(index, len(phases) - 1)


def phases_from(config: Config, step: int) -> list[Phase]:
    """Returns the phase that has this step, and all later ones."""
    phases = phases_of(config)
    return phases[phase_index(phases, step) :]


def config_at(config: Config, step: int) -> Config:
    """Returns the config of the phase that has this step."""
    return phases_from(config, step)[0].config


def with_stage(config: Config, after_step: int, changes: dict[str, Any]) -> Config:
    """Returns the config with these changes after a step. What its own entry of `stages` sets there stays."""
    entries = {entry[AFTER_STEP]: entry for entry in config.stages}
    entries[after_step] = {AFTER_STEP: after_step} | changes | entries.get(after_step, {})
    return config.updated({"stages": [entries[step] for step in sorted(entries)]})


def keys_against_epochs(config: Config) -> list[str]:
    """Returns the keys that phases change and that leave an epoch no single size. The optimizer's keys do not."""
    return [key for entry in config.stages for key in entry if key not in (AFTER_STEP, ONLY, *SCHEDULE_KEYS)]


def values_of(config: Config, *keys: str, from_step: int = 0) -> list[str]:
    """Returns each path or name that these keys hold in any phase, once."""
    found: list[str] = []
    for phase in phases_from(config, from_step):
        values = phase.config.flat()
        for key in keys:
            found += values[key] if isinstance(values[key], list) else [values[key]]
    return list(dict.fromkeys(filter(None, found)))


def sources_of(config: Config, from_step: int = 0) -> list[str]:
    return values_of(config, "data.path", "data.val_path", from_step=from_step)


def without_paths(config: Config) -> list[dict[str, Any]]:
    """Returns `stages` as it must be on every node. Data may lie elsewhere on each."""
    return [{key: value for key, value in entry.items() if key not in PATHS} for entry in config.stages]


@contextlib.contextmanager
def naming_the_phase(after_step: int) -> Iterator[None]:
    """Adds to an error which phase it is about."""
    try:
        yield
    except InputError as error:
        if not after_step:
            raise
        raise InputError(f"In the stage after step {after_step}: {error}") from error


def _source_names(config: Config) -> dict[tuple[str, str], str]:
    """Returns the names that a config gives its sources, by the key that lists a source and by its path."""
    values = config.flat()
    names = {}
    for paths_key, names_key in _NAMES_OF_PATHS.items():
        for path, name in zip(values[paths_key], values[names_key], strict=False):
            names[paths_key, path] = name
    return names


def _changed(config: Config, changes: dict[str, Any], source_names: dict[tuple[str, str], str]) -> Config:
    """Applies a phase's changes, and what follows from them. A source keeps its name, also through a pause."""
    values = {key: value for key, value in changes.items() if key in KEYS}
    before = config.flat()
    for paths_key, names_key in _NAMES_OF_PATHS.items():
        if paths_key in values and names_key not in values and before[names_key]:
            values[names_key] = [source_names.get((paths_key, path), path) for path in values[paths_key]]
    if len(values.get("data.path", [])) == 1:
        values.setdefault("data.weights", [])
    if "optim.min_lr" in values and values["optim.min_lr"] is None:
        values["optim.min_lr"] = values.get("optim.lr", config.optim.lr) / 10
    return config.updated(values)
