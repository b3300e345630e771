"""How far a job gets by its deadline, as `plan --json` prints that under `deadline`."""

import time
from typing import Any

from entrypoint.planning.stop_time import StopTime
from entrypoint.planning.timeline import Timeline
from entrypoint.platforms.deadline import Deadline
from trainer.config.phases import config_at, phases_of
from trainer.job.deadline import margin_s
from trainer.plan.defaults import warm_up_within

TIME_TO_SPARE = 0.05


def reach(timeline: Timeline, deadline: Deadline, stop: StopTime) -> dict[str, Any]:
    """The job is taken to start now, at the timeline's point. Where its speed is not known, nor is its last step."""
    job = timeline.job
    seconds_left = deadline.unix_time - time.time()
    margin = margin_s(job, stop.micro_batches_s, stop.save_s)
    # The timeline counts the last save, which lies within the margin.
    reached = timeline.reached_within(seconds_left - margin + stop.save_s)
    return {
        "stop_at": deadline.moment,
        "set_by": deadline.set_by,
        "hours_left": seconds_left / 3600,
        "margin_s": margin,
        "step": reached.step if reached else None,
        "tokens": reached.tokens if reached else None,
        "finishes": reached.step >= job.config.train.max_steps if reached else None,
        "settings": _settings_to_finish(timeline, reached.step) if reached else None,
    }


def _settings_to_finish(timeline: Timeline, reached_step: int) -> list[str] | None:
    """Returns the settings of a run whose schedule ends in time, or None if a shorter run would be no better."""
    config = timeline.job.config
    point = timeline.point
    steps = int((1 - TIME_TO_SPARE) * (reached_step - point.step))
    last_step = point.step + steps
    is_cut_short = reached_step < timeline.last_step_of_one_command
    would_lose_a_stage = phases_of(config)[-1].after_step >= last_step
    decays = config_at(config, last_step).optim.schedule != "constant"
    if not (steps and is_cut_short and decays) or would_lose_a_stage:
        return None

    tokens_before = point.saved.tokens if point.saved else 0
    tokens_added = sum(stretch.tokens for stretch in timeline.stretches(last_step))
    tokens = tokens_before + tokens_added
    budget = f"{tokens // 10**6}M" if tokens_added >= 10**9 else str(tokens)
    settings = [f"train.max_tokens={budget}"]
    warmup_steps = warm_up_within(last_step, config.optim.warmup_steps)
    if point.step < warmup_steps < config.optim.warmup_steps:
        settings.append(f"optim.warmup_steps={warmup_steps}")
    return settings
