"""How far a job gets by its deadline, as `plan --json` prints that under `deadline`."""

import time
from typing import Any

from entrypoint.planning.stop_time import StopTime
from entrypoint.planning.timeline import Timeline
from entrypoint.platforms.deadline import Deadline
from trainer.job.deadline import margin_s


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
        "tokens_before": timeline.point.saved.tokens if timeline.point.saved else 0,
        "step": reached.step if reached else None,
        "tokens": reached.tokens if reached else None,
        "finishes": reached.step >= job.config.train.max_steps if reached else None,
    }
