"""Settles what a config leaves to the job: from the checkpoint if there is one, and else from the weights and the data.

The ranks do this at each start. The commands that only look ahead, such as `plan`, do the same.
"""

import json
from dataclasses import dataclass, replace

from trainer.checkpoint.optimizer_check import require_same_optimizer
from trainer.checkpoint.start_point import StartPoint
from trainer.checkpoint.upgrade import upgraded
from trainer.config.lengths import EPOCHS, LENGTH_KEYS, MAX_STEPS, MAX_TOKENS
from trainer.config.phases import (
    AFTER_STEP,
    MASK,
    SCHEDULE_KEYS,
    config_at,
    naming_the_phase,
    phases_from,
    phases_of,
    sources_of,
)
from trainer.config.schema import AUTO, KEYS_BY_JOB, Config
from trainer.config.validate import check_embeddings_train, check_min_lr
from trainer.data.opened import OpenSources
from trainer.data.run_data import RunData
from trainer.job import Job
from trainer.model.shape import ModelShape
from trainer.plan import defaults
from trainer.plan.auto_mask import HoldsExamples, with_masks
from trainer.plan.epochs import config_for_epochs
from trainer.plan.leaks import keep_held_out_apart
from trainer.plan.schedule_changes import refuse_a_rate_of_zero, with_schedule_from
from trainer.plan.token_budget import config_for_tokens


@dataclass(frozen=True)
class Decided:
    """A config whose `auto` keys have been decided, and where the values come from."""

    config: Config
    kind: defaults.JobKind
    stored_in: str | None  # The `run.dir` of the checkpoint from which the values come, if they do.

    def applied_to(self, given: Config) -> Config:
        """Returns a config with these decisions, and with its own paths. Those may differ between nodes."""
        values = self.config.flat()
        stages = {entry[AFTER_STEP]: entry for entry in given.stages}
        for entry in self.config.stages:
            decided = {key: value for key, value in entry.items() if key in (AFTER_STEP, MASK, *SCHEDULE_KEYS)}
            stages[entry[AFTER_STEP]] = stages.get(entry[AFTER_STEP], {}) | decided
        decisions = {key: values[key] for key in (*KEYS_BY_JOB, "optim.min_lr", *LENGTH_KEYS)}
        return given.updated(decisions | {"stages": [stages[step] for step in sorted(stages)]})

    def describe_choices(self, given: Config) -> str | None:
        """Says which values the keys have got that were `auto` in the config as it was given."""
        values = self.config.flat()
        keys = [key for key in values if key in given.undecided and values[key] not in (AUTO, [])]
        keys = [key for key in keys if key != "eval.at_start"]  # That evaluation shows itself.
        if values[EPOCHS] or values[MAX_TOKENS]:  # The start says at which step they end.
            keys = [key for key in keys if key != MAX_STEPS]
        keys += [key for key in (EPOCHS, MAX_TOKENS) if values[key] and not given.flat()[key]]
        if not keys:
            return None
        settings = " ".join(f"{key}={json.dumps(values[key], separators=(',', ':'))}" for key in keys)
        for phase in defaults.switches_of_weights(self.config):
            if "optim.lr" in keys and "optim.lr" in phase.changes:
                settings += f"; after step {phase.after_step}: optim.lr={phase.changes['optim.lr']:g}"
        if self.stored_in:
            return f"Kept from the run in {self.stored_in}: {settings}"
        return f"Chosen for {self.kind.name}: {settings}"


@dataclass(frozen=True)
class Settled(Decided):
    """The decisions, with the checkpoint and the open data from which they were made."""

    point: StartPoint  # With its manifest in the newest format.
    data: RunData


def settle_job(job: Job, point: StartPoint, opened: OpenSources, from_step: int) -> Settled:
    return settle(
        job.config,
        point,
        opened,
        vocab_size=job.shape.vocab_size,
        shape=job.shape,
        can_mask=job.layout.kind.has_document_mask,
        from_step=from_step,
    )


def settle(
    config: Config,
    point: StartPoint,
    opened: OpenSources,
    *,
    vocab_size: int,
    shape: ModelShape | None,
    can_mask: bool,
    from_step: int,
) -> Settled:
    """Opens the data of the phases from `from_step` on, and decides all keys."""
    for path in sources_of(config, from_step):
        opened.open(path)
    if point.saved:
        point = replace(point, saved=upgraded(point.saved, opened))
    opened.cuts.update(point.cuts)

    def holds_examples(path: str) -> bool:
        return opened.open(path).has_examples

    config = with_masks(config, point, holds_examples, can_mask, from_step)
    data = RunData.open(config, vocab_size, opened, shape, from_step)
    decided = _with_schedule(config, point, holds_examples, data)
    data = data.with_phases(phases_from(decided.config, from_step))
    keep_held_out_apart(data, point)
    return Settled(decided.config, decided.kind, decided.stored_in, point, data)


def settle_without_data(config: Config, point: StartPoint, holds_examples: HoldsExamples, can_mask: bool) -> Decided:
    """Decides all that shapes the graphs and the memory, as `settle` will. A length in epochs remains a stand-in."""
    config = with_masks(config, point, holds_examples, can_mask, point.step + 1)
    return _with_schedule(config, point, holds_examples, data=None)


def _with_schedule(config: Config, point: StartPoint, holds_examples: HoldsExamples, data: RunData | None) -> Decided:
    """Decides the learning rate, the length and the warm-up, and how the schedule goes on from the checkpoint."""
    require_same_optimizer(config, point)
    next_step = point.step + 1
    paths = config_at(config, next_step).data.path
    only_examples = bool(paths) and all(map(holds_examples, paths))
    kind = defaults.kind_of(config, point, only_examples)
    rate_is_open = "optim.lr" in config.undecided
    stored_in = None
    if point.saved and defaults.goes_on_with_its_job(point, only_examples):
        stored_in = point.saved.config["run.dir"]
        config = defaults.with_stored_values(config, point, only_examples)

    config = defaults.with_default_first_evaluation(config, point)
    config = defaults.with_default_also_train(config, point)
    check_embeddings_train(config)
    config = defaults.with_default_rate(config, kind)
    samples = sum(map(len, data.at(next_step).training)) if data else None
    config = defaults.with_default_length(config, point, kind, only_examples, samples)
    if config.train.max_tokens:
        config = config_for_tokens(config, point)
    if config.train.epochs and data:
        config = config_for_epochs(config, data, point)
    config = defaults.with_default_warm_up(config, point, kind)
    config = defaults.with_rates_of_stages(config, point, kind, rate_is_open)
    for phase in phases_of(config):
        with naming_the_phase(phase.after_step):
            check_min_lr(phase.config)

    if data or config.knows_its_length:
        config = with_schedule_from(config, point)
        refuse_a_rate_of_zero(config, point)
    return Decided(config, kind, stored_in)
