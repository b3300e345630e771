"""What `trainer render --vary` needs to know of a sweep, and the sweeps that no launch file can hold."""

import argparse
from dataclasses import dataclass
from typing import Any

from entrypoint.platforms.base import Platform
from entrypoint.sweep.deadline import refuse_a_passed_stop_at
from entrypoint.sweep.grid import resolve_combinations, varied_axes
from entrypoint.sweep.keys import changed_keys
from trainer.config.lengths import LENGTH_KEYS
from trainer.config.schema import PATHS, Config
from trainer.config.sources import OVERRIDES
from trainer.errors import InputError

_BY_HAND = "Start trainer sweep with a launch file of your own."


@dataclass(frozen=True)
class RenderedSweep:
    command: list[str]  # What follows `trainer`, up to the settings.
    configs: list[Config]  # One for each run.
    shared_config: Config  # The first of those, in which the varied keys are not set.


def rendered_sweep(options: argparse.Namespace, platform: Platform) -> RenderedSweep:
    if options.platform == "kuberay" and not options.single_job:
        raise InputError("On KubeRay, --vary needs --single-job.")
    axes = varied_axes(options)
    for axis in axes:
        if axis.key in PATHS or axis.key == "stages":
            raise InputError(f"--vary names {axis.key}, but a launch file provides the files of one run. {_BY_HAND}")

    configs = [combination.config for combination in resolve_combinations(axes, options, platform)]
    refuse_a_passed_stop_at(configs[0], platform)
    keys = [axis.key for axis in axes]
    shared_config, *others = (_without(config, keys) for config in configs)
    for other in others:
        for key in changed_keys(shared_config.flat(), other.flat()):
            raise InputError(f"{key} follows a varied key, but a launch file has one value for it. {_BY_HAND}")
    return RenderedSweep(["sweep", *(f"--vary={axis.as_argument()}" for axis in axes)], configs, shared_config)


def _without(config: Config, keys: list[str]) -> Config:
    """Sets keys back to their defaults, which a launch file leaves out. One key of the length replaces all three."""
    defaults = Config().flat()
    overrides = config.model.overrides
    changes: dict[str, Any] = {
        OVERRIDES: {name: overrides[name] for name in overrides if f"{OVERRIDES}.{name}" not in keys}
    }
    changes |= {key: defaults[key] for key in keys if key in defaults}
    if any(key in LENGTH_KEYS for key in keys):
        changes |= {key: defaults[key] for key in LENGTH_KEYS}
    return config.updated(changes)
