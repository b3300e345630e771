"""Combinations of keys that cannot work, or can have no effect, on any device."""

import itertools
import math
import time
from collections.abc import Iterator
from typing import Any

from trainer.config.load import with_default_min_lr
from trainer.config.moments import moment_at, unix_time_of
from trainer.config.phases import (
    AFTER_STEP,
    ALSO_TRAIN,
    ALSO_TRAIN_BOTH,
    ONLY,
    Phase,
    keys_against_epochs,
    naming_the_phase,
    phases_of,
    values_of,
)
from trainer.config.schema import LORA_ALSO_TRAIN, LORA_TARGETS, Config, LoraConfig, OptimConfig
from trainer.errors import InputError, hint
from trainer.metric_table import SCORES, flat_name, score_named
from trainer.util import console

_ONE_FOR_EACH = {"data.weights": "data.path", "data.names": "data.path", "data.val_names": "data.val_path"}
_WARM_UP_OF_A_TRIAL = 100  # In steps. A run that is mostly such a warm-up is too short to be meant for a model.
_NOTHING_TO_EVALUATE = "there is nothing to evaluate. Set data.val_path, data.val_fraction or eval.tasks."


def check_config(config: Config) -> None:
    """Refuses a config that cannot work, and warns of settings that have no effect."""
    if not (config.model.config or config.model.init_from):
        raise InputError("model.config is not set. Give a built-in name such as llama3.1-8b, or a config.json.")
    other_keys = keys_against_epochs(config)
    if config.train.epochs and other_keys:
        raise InputError(
            f"With train.epochs, a stage can change only the schedule and train.only, and not {other_keys[0]}. "
            "Set train.max_steps."
        )
    _check_lora(config)
    phases = phases_of(with_default_min_lr(config))
    for phase in phases:
        with naming_the_phase(phase.after_step):
            _check_phase(phase)
    _check_keep_best(config.checkpoint.keep_best, phases)
    for warning in (*_idle_settings(config, phases), *_idle_in_phases(phases)):
        console.warn(warning)
    if config.knows_its_length:  # Otherwise the start warns, once it has opened the data.
        for warning in length_warnings(config):
            console.warn(warning)


def evaluates(config: Config) -> bool:
    """Whether a phase with this config has anything to evaluate."""
    return bool(config.data.val_path or config.data.val_fraction or config.eval.tasks)


def check_min_lr(config: Config) -> None:
    optim = config.optim
    if "optim.lr" in config.undecided or optim.min_lr is None:
        return
    if optim.min_lr > optim.lr and not math.isclose(optim.min_lr, optim.lr):  # A tenth of 3e-3 rounds to above 3e-4.
        raise InputError(f"optim.min_lr is {optim.min_lr}, above optim.lr ({optim.lr}). Use at most {optim.lr}.")


def check_embeddings_train(config: Config) -> None:
    is_frozen = config.lora.rank and ALSO_TRAIN not in config.undecided and not config.lora.also_train
    if is_frozen and "embeddings" in values_of(config, ONLY):
        raise InputError(
            "train.only=embeddings would train nothing, because LoRA freezes the embedding and the head. "
            f"Set {ALSO_TRAIN_BOTH} in a new run."
        )


def length_warnings(config: Config, steps_done: int = 0) -> Iterator[str]:
    """Finds the settings for which the run is too short. Its length must be decided."""
    max_steps = config.train.max_steps
    if any(step > max_steps for step in config.train.profile_steps):
        yield f"train.profile_steps names a step beyond the run's last, {max_steps}."
    late = [str(entry[AFTER_STEP]) for entry in config.stages if entry[AFTER_STEP] >= max_steps]
    if late:
        yield f"The run ends at step {max_steps}, so no stage after step {' or '.join(late)} begins."
    yield from _idle_warm_ups(config, steps_done)


def check_lists(config: Config) -> None:
    """Checks the keys that have a value for each source."""
    flat = config.flat()
    for key, sources in _ONE_FOR_EACH.items():
        if flat[key] and len(flat[key]) != len(flat[sources]):
            raise InputError(
                f"{key} has {len(flat[key])} values for the {len(flat[sources])} sources in {sources}. "
                "Give one for each."
            )
        if key.endswith("names") and len(set(filter(None, flat[key]))) != len(flat[key]):
            raise InputError(f"{key} is {flat[key]}, but each source needs a name of its own.")


def check_stop_at(config: Config) -> None:
    """A time that has passed is bad input, and no stop. Whatever starts a stopped job again would do so for ever."""
    stop_at = config.run.stop_at
    now = time.time()
    if stop_at and unix_time_of(stop_at) <= now:
        raise InputError(
            f"run.stop_at is {stop_at}, which has passed: it is now {moment_at(now)}. "
            "To go on, give a later time, or run.stop_at=null."
        )


def _check_lora(config: Config) -> None:
    lora = config.lora
    known = ", ".join(LORA_TARGETS)
    for target in lora.targets:
        if target not in LORA_TARGETS:
            raise InputError(f"lora.targets names {target}.{hint(target, LORA_TARGETS)} Adapters can go on {known}.")
    for name in lora.also_train:
        if name not in LORA_ALSO_TRAIN:
            raise InputError(
                f"lora.also_train names {name}.{hint(name, LORA_ALSO_TRAIN)} It takes {' and '.join(LORA_ALSO_TRAIN)}."
            )
    check_embeddings_train(config)
    if lora.rank and not lora.targets:
        raise InputError(f"lora.targets is empty. Name some of {known}.")
    if lora.rank and config.optim.name == "muon":
        raise InputError("optim.name is muon, but LoRA freezes the matrices that Muon updates. Use optim.name=adamw.")
    if lora.rank and not config.model.init_from:
        raise InputError(f"lora.rank is {lora.rank}, but there are no weights to adapt. Set model.init_from.")


def _check_keep_best(name: str | None, phases: list[Phase]) -> None:
    """The start checks the name of the source or task, once it has opened those."""
    if not name:
        return
    if not score_named(name):
        forms = [flat_name(metric.key, "TASK") if metric.per == "task" else metric.key for metric in SCORES]
        raise InputError(
            f"checkpoint.keep_best is {name}, which is no score of an evaluation. "
            f"Give one of {', '.join(forms)}, or one source's score, as in val_loss_of/SOURCE."
        )
    if not any(evaluates(phase.config) for phase in phases):
        raise InputError(f"checkpoint.keep_best is {name}, but {_NOTHING_TO_EVALUATE}")


def _check_phase(phase: Phase) -> None:
    data = phase.config.data
    check_lists(phase.config)
    if phase.changes.get("data.path") == []:
        raise InputError("data.path is empty, so there would be nothing to train on.")
    if data.val_path and data.val_fraction:
        raise InputError(f"data.val_path and data.val_fraction ({data.val_fraction}) are both set. Choose one.")
    check_min_lr(phase.config)


def _idle_settings(config: Config, phases: list[Phase]) -> Iterator[str]:
    """Finds the config's own keys that no phase heeds."""
    schedules = {phase.config.optim.schedule for phase in phases}
    if config.eval.at_start and not any(evaluates(phase.config) for phase in phases):
        yield f"eval.at_start has no effect, because {_NOTHING_TO_EVALUATE}"
    if config.model.scaled_init and config.model.init_from:
        yield "model.scaled_init has no effect, because model.init_from gives the weights."
    if not config.lora.rank and config.lora != LoraConfig():
        yield "lora.alpha, lora.targets and lora.also_train have no effect, because lora.rank is 0."
    if len(config.data.weights) == 1:
        yield "data.weights has no effect on a single source."
    if config.optim.decay_fraction != OptimConfig().decay_fraction and "wsd" not in schedules:
        yield "optim.decay_fraction has no effect, because optim.schedule is not wsd."
    optim = config.optim
    is_chosen = optim.min_lr is not None and not math.isclose(optim.min_lr, optim.lr / 10) and optim.min_lr < optim.lr
    if is_chosen and schedules == {"constant"}:
        yield "optim.min_lr has no effect, because optim.schedule is constant."


def _idle_in_phases(phases: list[Phase]) -> Iterator[str]:
    """Finds the entries of `stages` that change nothing, that have a key with no effect, or that lack a rate."""
    for before, phase in itertools.pairwise(phases):
        where = f"the stage after step {phase.after_step}"
        if not phase.changes:
            yield f"There is nothing to change in {where}."
        rest_joins_in = before.config.train.only == "embeddings" and phase.config.train.only == "all"
        if rest_joins_in and "optim.lr" not in phase.changes and "optim.lr" not in phase.config.undecided:
            yield (
                f"In {where}, all weights join in at the learning rate of the embeddings, with no warm-up. "
                "They usually need a far lower one. Set optim.lr in that stage, or leave optim.lr out altogether."
            )
        values_before = before.config.flat()
        for key in phase.changes:
            reason = _why_idle(key, phase, values_before)
            if reason:
                yield f"{key} has no effect in {where}: {reason}."


def _why_idle(key: str, phase: Phase, values_before: dict[str, Any]) -> str | None:
    schedule = phase.config.optim.schedule
    if key == "optim.decay_fraction" and schedule != "wsd":
        return "optim.schedule is not wsd"
    if key == "optim.min_lr" and schedule == "constant":
        return "optim.schedule is constant"
    if key == "data.weights" and len(phase.config.data.path) == 1:
        return "there is a single source"
    is_unchanged = key in values_before and values_before[key] == phase.changes[key]
    if is_unchanged and not key.startswith("optim."):  # Those begin a new schedule even so.
        return "it has that value already"
    return None


def _idle_warm_ups(config: Config, steps_done: int) -> Iterator[str]:
    """Finds each warm-up that the next schedule or the run's end cuts short, or soon follows."""
    phases = phases_of(config)
    openers = [phases[0], *(phase for phase in phases[1:] if phase.begins_a_schedule)]
    ends = [phase.after_step for phase in openers[1:]] + [phases[-1].last_step]
    for phase, end in zip(openers, ends, strict=True):
        warm_up = phase.changes.get("optim.warmup_steps", 0) if phase.after_step else phase.config.optim.warmup_steps
        if end <= steps_done:
            continue
        steps = end - phase.after_step
        length = f"the run's {end} steps" if len(openers) == 1 else f"its schedule, from step {phase.steps[0]} to {end}"
        if warm_up > steps:
            effect = "so the learning rate will not reach its peak"
            yield f"optim.warmup_steps ({warm_up}) is longer than {length}, {effect}."
        elif warm_up > max(steps / 2, _WARM_UP_OF_A_TRIAL):
            yield f"optim.warmup_steps ({warm_up}) takes up most of {length}. A tenth or less is usual."
