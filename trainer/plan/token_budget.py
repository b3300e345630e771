"""Turns `train.max_tokens` into a number of steps."""

import math
from fractions import Fraction

from trainer.checkpoint.start_point import StartPoint
from trainer.config.phases import phases_from
from trainer.config.schema import AUTO, Config


def config_for_tokens(config: Config, point: StartPoint) -> Config:
    """Sets `train.max_steps` to the first step by which the run has trained on `train.max_tokens`.

    The checkpoint has the count so far. So a past step counts with the batch that it had, unless it was discarded.
    """
    assert config.train.max_tokens
    tokens_done = point.saved.tokens if point.saved else 0
    tokens_left = max(0, config.train.max_tokens - tokens_done)
    step = point.step
    with_all_stages = config.updated({"train.max_steps": AUTO})
    phases = phases_from(with_all_stages, step + 1)
    for phase in phases:
        tokens_per_step = phase.config.train.global_batch_size * phase.config.data.seq_len
        steps = math.ceil(Fraction(tokens_left, tokens_per_step))
        if phase is not phases[-1]:  # The last phase goes on for as long as the budget lasts.
            steps = min(steps, phase.last_step - step)
        step += steps
        tokens_left = max(0, tokens_left - steps * tokens_per_step)
    return config.updated({"train.max_steps": step})
