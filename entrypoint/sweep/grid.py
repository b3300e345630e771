"""Makes the config of each combination of the varied keys."""

import argparse
import contextlib
import io
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from entrypoint import aws_flags
from entrypoint.platforms.base import Platform
from entrypoint.resolve import resolve_config
from entrypoint.sweep.axes import Axis, Choice, read_axes
from entrypoint.sweep.definition import TRAIN_LOSS, Member, Sweep
from entrypoint.sweep.names import run_name
from trainer.config.callback_entries import CALLBACKS, CLASS_PATH
from trainer.config.interpolation import escape
from trainer.config.lengths import LENGTH_KEYS
from trainer.config.phases import phases_of
from trainer.config.schema import Config
from trainer.config.sources import from_arguments
from trainer.config.values import is_null
from trainer.errors import InputError
from trainer.util import console

_OF_THE_WHOLE_SWEEP = ("run.dir", "checkpoint.dir")


@dataclass(frozen=True)
class Grid:
    sweep: Sweep
    job_config: Config  # The first combination, with the sweep's own folders. It has what all runs share.
    configs: dict[str, Config]  # By the run's name.


@dataclass(frozen=True)
class Combination:
    """One choice for each varied key, and the config that `train` would make of them."""

    choices: dict[str, Choice]
    config: Config


def resolve_grid(options: argparse.Namespace, platform: Platform) -> Grid:
    """Refuses the whole sweep if any combination's config is wrong."""
    axes = varied_axes(options)
    combinations = resolve_combinations(axes, options, platform)
    job_config = combinations[0].config

    members = []
    configs = {}
    for combination in combinations:
        values = {key: choice.value for key, choice in combination.choices.items()}
        name = run_name(values)
        config = _in_its_own_folders(combination.config, name)
        if config.train.callbacks:  # Their arguments may name files under ${run.dir}.
            own_folder = f"run.dir={escape(config.run.dir)}"
            with contextlib.redirect_stderr(io.StringIO()):
                as_its_own = _resolve(combination.choices, options, platform, own_folder)
            config = config.updated({CALLBACKS: as_its_own.train.callbacks})
        members.append(Member(name, values, config.run.dir, config.checkpoint.dir))
        configs[name] = config

    checkpoints_are_inside = Path(job_config.checkpoint.dir).is_relative_to(job_config.run.dir)
    sweep = Sweep(
        folder=job_config.run.dir,
        checkpoint_dir=None if checkpoints_are_inside else job_config.checkpoint.dir,
        arguments=_other_arguments(options),
        axes=axes,
        metric=_metric(list(configs.values())),
        members=members,
    )
    return Grid(sweep, job_config, configs)


def varied_axes(options: argparse.Namespace) -> list[Axis]:
    settings = from_arguments(options.settings)
    set_keys = [each.key for each in settings if not (each.key in LENGTH_KEYS and is_null(each.value))]
    if options.aws_flags:
        set_keys += aws_flags.translate(options.aws_flags).given
    return read_axes(options.vary, set_keys)


def resolve_combinations(axes: Sequence[Axis], options: argparse.Namespace, platform: Platform) -> list[Combination]:
    """Resolves each combination from the settings anew, so that references and defaults follow the varied keys."""
    keys = [axis.key for axis in axes]
    combinations: list[Combination] = []
    printed: set[str] = set()
    for chosen in itertools.product(*(axis.choices for axis in axes)):
        choices = dict(zip(keys, chosen, strict=True))
        with _printing_only_news(printed):
            combination = Combination(choices, _resolve(choices, options, platform))
        _refuse_early_stopping(combination.config)
        _compare_with_earlier(combination, combinations)
        combinations.append(combination)
    return combinations


def _resolve(choices: dict[str, Choice], options: argparse.Namespace, platform: Platform, *further: str) -> Config:
    """Lets a `run.stop_at` pass that lies in the past, since only the runs' folders show whether that matters."""
    settings = [*options.settings, *_as_settings(choices), *further]
    try:
        return resolve_config(options.config, settings, platform, options.aws_flags, checks_stop_at=False)
    except InputError as error:
        raise InputError(f"With {' '.join(_as_settings(choices))}: {error}") from error


def _as_settings(choices: dict[str, Choice]) -> list[str]:
    return [f"{key}={choice.text}" for key, choice in choices.items()]


@contextlib.contextmanager
def _printing_only_news(printed: set[str]) -> Iterator[None]:
    """Most warnings about a config hold for all combinations, and once is enough."""
    with contextlib.redirect_stderr(io.StringIO()) as warnings:
        yield
    text = warnings.getvalue().rstrip()
    if text and text not in printed:
        printed.add(text)
        console.note(text)


def _refuse_early_stopping(config: Config) -> None:
    """Such a sweep would end with no result, and each further command would train on past the early stops."""
    for entry in config.train.callbacks:
        if entry[CLASS_PATH].endswith("EarlyStopping"):
            raise InputError(
                f"{CALLBACKS} has {entry[CLASS_PATH]}, but a sweep ranks only runs that finish their schedule. "
                f"Remove that entry, or set '{CALLBACKS}=[]'. To try shorter runs, vary their length."
            )


def _compare_with_earlier(combination: Combination, earlier: Sequence[Combination]) -> None:
    if not earlier:
        return
    settings = combination.config.flat()
    first_settings = earlier[0].config.flat()
    for key in _OF_THE_WHOLE_SWEEP:
        if settings[key] != first_settings[key]:
            raise InputError(
                f"{key} refers to a varied key, but a sweep has one {key} and gives each run a folder under it. "
                f"Set {key} to a plain path."
            )
    for other in earlier:
        if other.config == combination.config:
            both = [" ".join(_as_settings(each.choices)) for each in (other, combination)]
            raise InputError(f"{both[0]} and {both[1]} give the same run. Remove one value from --vary.")


def _in_its_own_folders(config: Config, name: str) -> Config:
    """Gives a run its own place for all that it writes. The caches stay where they are, so the runs share them."""
    sweep_folder = Path(config.run.dir)

    def own(place: str) -> str:
        if Path(place).is_relative_to(sweep_folder):
            return str(sweep_folder / name / Path(place).relative_to(sweep_folder))
        return f"{place}/{name}"

    places = {key: config.flat()[key] for key in (*_OF_THE_WHOLE_SWEEP, "log.tensorboard_dir")}
    return config.updated({key: own(place) for key, place in places.items() if place})


def _other_arguments(options: argparse.Namespace) -> list[str]:
    """Returns what a later command has to repeat. The deadline is this job's, and would refuse the next."""
    config = ["--config", options.config] if options.config else []
    flags = [f"{flag}={value}" for flag, value in options.aws_flags.items()]
    settings = [setting for setting in options.settings if not setting.startswith("run.stop_at=")]
    return [*config, *flags, *settings]


def _metric(configs: Sequence[Config]) -> str:
    at_the_end = [phases_of(config)[-1].config.data for config in configs]
    holds_data_out = any(data.val_path or data.val_fraction for data in at_the_end)
    return configs[0].checkpoint.keep_best or ("val_loss" if holds_data_out else TRAIN_LOSS)
