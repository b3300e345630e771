"""The learning rate, warm-up, weight decay, length and first evaluation that a job gets where the user sets none."""

import itertools
from dataclasses import dataclass
from typing import Any

from trainer.checkpoint.start_point import StartPoint
from trainer.config.load import with_default_min_lr
from trainer.config.phases import (
    AFTER_STEP,
    ALSO_TRAIN,
    ONLY,
    SCHEDULE_KEYS,
    Phase,
    config_at,
    keys_against_epochs,
    phases_of,
    values_of,
    with_stage,
)
from trainer.config.schema import LORA_ALSO_TRAIN, Config
from trainer.config.validate import evaluates
from trainer.errors import InputError

_EPOCHS_OF_EXAMPLES = 3.0
_EMBEDDINGS_LR = 2e-4  # As with LoRA, few weights have to make all of the change.
_LONGEST_WARM_UP = 0.1  # As a share of the run's steps.


@dataclass(frozen=True)
class JobKind:
    """One kind of training, with the defaults that suit it."""

    name: str
    lr: float
    warmup_steps: int
    weight_decay: float
    steps_on_text: int


# The values are those of the recipes for Llama 3.1 8B. Only the length from scratch is that of a trial.
FROM_SCRATCH = JobKind("pretraining from scratch", lr=3e-4, warmup_steps=2000, weight_decay=0.1, steps_on_text=1000)
CONTINUING = JobKind(
    "continuing from trained weights", lr=1.5e-5, warmup_steps=100, weight_decay=0.1, steps_on_text=2000
)
FINE_TUNING = JobKind("full fine-tuning", lr=2e-5, warmup_steps=10, weight_decay=0.0, steps_on_text=2000)
LORA = JobKind("LoRA", lr=2e-4, warmup_steps=10, weight_decay=0.0, steps_on_text=2000)


def kind_of(config: Config, point: StartPoint, only_examples: bool) -> JobKind:
    """`only_examples` says whether all sources of the next step hold examples."""
    if config.lora.rank:
        return LORA
    if not (config.model.init_from or point.is_branch):
        return FROM_SCRATCH
    return FINE_TUNING if only_examples else CONTINUING


def goes_on_with_its_job(point: StartPoint, only_examples: bool) -> bool:
    """Whether a start keeps the checkpoint's values. A branch from text to examples, or back, is another job."""
    assert point.saved
    return point.is_resume or point.saved.trains_only_on_examples == only_examples


def with_stored_values(config: Config, point: StartPoint, only_examples: bool) -> Config:
    """Gives the undecided keys the values that they have in the checkpoint."""
    assert point.saved
    stored = point.saved.run_config
    values: dict[str, Any] = {
        "optim.lr": stored.optim.lr,
        "optim.warmup_steps": stored.optim.warmup_steps,
        "optim.weight_decay": stored.optim.weight_decay,
    }
    has_switched = any(phase.after_step <= point.step for phase in switches_of_weights(config))
    if config.train.only != stored.train.only and not has_switched:  # That rate was for other weights.
        del values["optim.lr"]
    values = {key: value for key, value in values.items() if key in config.undecided}
    sets_the_same_rate = "optim.lr" not in config.undecided and config.optim.lr == stored.optim.lr
    keeps_its_rate = "optim.lr" in values or sets_the_same_rate
    if config.optim.min_lr is None and keeps_its_rate:
        values["optim.min_lr"] = stored.optim.min_lr

    counts_epochs_anew = point.is_branch and only_examples
    if _length_is_open(config) and not counts_epochs_anew:
        values["train.max_steps"] = stored.train.max_steps
        values["train.max_tokens"] = stored.train.max_tokens
        if not keys_against_epochs(config):
            values["train.epochs"] = stored.train.epochs
    return config.updated(values)


def with_default_rate(config: Config, kind: JobKind) -> Config:
    """Decides the keys that do not depend on the size of the data."""
    values = {"optim.lr": _rate_of(config, kind), "optim.weight_decay": kind.weight_decay}
    config = config.updated({key: value for key, value in values.items() if key in config.undecided})
    return with_default_min_lr(config)


def with_default_length(
    config: Config, point: StartPoint, kind: JobKind, only_examples: bool, samples: int | None
) -> Config:
    """Sets `train.epochs` or `train.max_steps`, if no length is set. `samples` is an epoch's size, if it is known."""
    if not _length_is_open(config):
        return config
    other_keys = keys_against_epochs(config)
    if only_examples and other_keys:
        raise InputError(
            f"A stage changes {other_keys[0]}, so the run's length cannot be counted in epochs. Set train.max_steps."
        )
    if only_examples:
        return config.updated({"train.epochs": _EPOCHS_OF_EXAMPLES})

    steps = kind.steps_on_text
    if kind is not FROM_SCRATCH and samples and not other_keys:  # Trained weights soon learn repeated text by heart.
        one_pass = max(1, samples // config.train.global_batch_size)
        steps = min(steps, one_pass)
    return config.updated({"train.max_steps": point.step + steps})


def with_default_warm_up(config: Config, point: StartPoint, kind: JobKind) -> Config:
    if "optim.warmup_steps" not in config.undecided:
        return config
    steps = max(0, config.train.max_steps - point.step)
    switches = switches_of_weights(config)
    if switches and switches[0].after_step > point.step:  # The learning rate has to peak before that.
        steps = switches[0].after_step - point.step
    return config.updated({"optim.warmup_steps": warm_up_within(steps, kind.warmup_steps)})


def with_rates_of_stages(config: Config, point: StartPoint, kind: JobKind, rate_is_open: bool) -> Config:
    """Gives a schedule of its own to each stage that changes `train.only`, if the user has left `optim.lr` open.

    The embeddings alone take a rate that would ruin the other weights, and those join in with no moments yet. A stage
    that the checkpoint's run had keeps its schedule in any case.
    """
    stored = {entry[AFTER_STEP]: entry for entry in point.saved.run_config.stages} if point.saved else {}
    for phase in switches_of_weights(config):
        earlier = stored.get(phase.after_step, {})
        if earlier.get(ONLY) == phase.config.train.only:
            schedule = {key: value for key, value in earlier.items() if key in SCHEDULE_KEYS}
        elif rate_is_open:
            rate = phase.changes.get("optim.lr", _rate_of(phase.config, kind))
            floor = min(rate / 10, config.optim.min_lr or 0.0)
            warm_up = warm_up_within(len(phase.steps), kind.warmup_steps)
            schedule = {"optim.lr": rate, "optim.min_lr": floor, "optim.warmup_steps": warm_up}
        else:
            continue
        config = with_stage(config, phase.after_step, schedule)
    return config


def switches_of_weights(config: Config) -> list[Phase]:
    """Returns the phases that update other weights than the phase before."""
    pairs = itertools.pairwise(phases_of(config))
    return [phase for before, phase in pairs if phase.config.train.only != before.config.train.only]


def _rate_of(config: Config, kind: JobKind) -> float:
    return max(kind.lr, _EMBEDDINGS_LR) if config.train.only == "embeddings" else kind.lr


def with_default_first_evaluation(config: Config, point: StartPoint) -> Config:
    """Trained weights are evaluated before the first step, since only that can show what the run costs them."""
    if "eval.at_start" not in config.undecided:
        return config
    if point.saved and point.is_resume:
        return config.updated({"eval.at_start": point.saved.run_config.eval.at_start})
    is_trained = bool(config.model.init_from) or point.is_branch
    return config.updated({"eval.at_start": is_trained and evaluates(config_at(config, point.step + 1))})


def with_default_also_train(config: Config, point: StartPoint) -> Config:
    """Decides `lora.also_train`, unless that depends on the weights. `trainer.loop.also_train` then does."""
    if ALSO_TRAIN not in config.undecided:
        return config
    if not config.lora.rank:
        return config.updated({ALSO_TRAIN: ()})
    if point.saved:
        return config.updated({ALSO_TRAIN: point.saved.run_config.lora.also_train})
    if "embeddings" in values_of(config, ONLY):
        return config.updated({ALSO_TRAIN: LORA_ALSO_TRAIN})
    return config


def warm_up_within(steps: int, warmup_steps: int) -> int:
    """Shortens a warm-up that was meant for a longer run."""
    return min(warmup_steps, int(_LONGEST_WARM_UP * steps))


def _length_is_open(config: Config) -> bool:
    return "train.max_steps" in config.undecided and not (config.train.epochs or config.train.max_tokens)
