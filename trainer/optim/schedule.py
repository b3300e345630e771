"""The learning rate is a function of the step alone, so a resume has no scheduler state to lose."""

import math

from trainer.config.schema import OptimConfig


def learning_rate(optim: OptimConfig, step: int, max_steps: int) -> float:
    """Returns the rate of a step, counted from 1. It peaks at the end of the warm-up, and ends at `min_lr`."""
    if step <= optim.warmup_steps:
        return optim.lr * step / optim.warmup_steps
    decay_start = optim.warmup_steps
    if optim.schedule == "wsd":
        decay_start = max(decay_start, max_steps - max(1, round(optim.decay_fraction * max_steps)))
    if optim.schedule == "constant" or step <= decay_start:
        return optim.lr
    if step >= max_steps:
        return optim.min_lr or 0.0
    progress = (step - decay_start) / (max_steps - decay_start)
    remaining = (1 + math.cos(math.pi * progress)) / 2 if optim.schedule == "cosine" else 1 - progress
    floor = optim.min_lr or 0.0
    return floor + (optim.lr - floor) * remaining
