"""The learning rate, as a function of the step and the config.

A checkpoint stores only the rates from which later schedules have begun, since the config may change at a resume.
"""

import math
from collections.abc import Mapping
from dataclasses import replace

from trainer.config.phases import Phase, phases_of
from trainer.config.schema import Config, OptimConfig


def learning_rate(optim: OptimConfig, step: int, max_steps: int) -> float:
    """Returns the rate of a step, counted from 1. It peaks at the end of the warm-up, and ends at `min_lr`."""
    if step <= optim.warmup_steps:
        return optim.lr * step / optim.warmup_steps
    decay_start = optim.warmup_steps
    if optim.schedule == "wsd":
        decay_steps = max(1, round(optim.decay_fraction * max_steps))
        decay_start = max(decay_start, max_steps - decay_steps)
    if optim.schedule == "constant" or step <= decay_start:
        return optim.lr
    floor = optim.min_lr or 0.0
    if step >= max_steps:
        return floor
    progress = (step - decay_start) / (max_steps - decay_start)
    remaining = (1 + math.cos(math.pi * progress)) / 2 if optim.schedule == "cosine" else 1 - progress
    return floor + (optim.lr - floor) * remaining


class Schedule:
    """The learning rates of a whole run. A phase that sets a key of the schedule begins a schedule of its own."""

    def __init__(self, config: Config, fixed_rates: Mapping[int, float] | None = None) -> None:
        """`fixed_rates` has the rates that steps really had, where an earlier config may have decided them."""
        self.fixed_rates = dict(fixed_rates or {})
        self._max_steps = config.train.max_steps
        self._schedules = {0: config.optim}  # By the step after which each begins.
        for phase in phases_of(config):
            if phase.begins_a_schedule:
                self._schedules[phase.after_step] = self._begun_by(phase)

    def _begun_by(self, phase: Phase) -> OptimConfig:
        """Returns a phase's schedule. By default, it goes on from the last rate and has no warm-up."""
        optim = phase.config.optim
        peak = phase.changes.get("optim.lr", self.at(phase.after_step))
        floor = min(optim.min_lr or 0.0, peak)
        return replace(optim, lr=peak, min_lr=floor, warmup_steps=phase.changes.get("optim.warmup_steps", 0))

    def at(self, step: int) -> float:
        if step in self.fixed_rates:
            return self.fixed_rates[step]
        after_step = self.schedule_start(step)
        return learning_rate(self._schedules[after_step], step - after_step, self._max_steps - after_step)

    def schedule_start(self, step: int) -> int:
        """Returns the step after which this step's schedule has begun."""
        return max((after_step for after_step in self._schedules if after_step < step), default=0)

    def peak_in(self, steps: range) -> float:
        """Returns the highest rate among steps that have one schedule."""
        after_step = self.schedule_start(steps[0])
        end_of_warm_up = after_step + self._schedules[after_step].warmup_steps
        nearest_step = min(max(steps[0], end_of_warm_up), steps[-1])
        return self.at(nearest_step)
