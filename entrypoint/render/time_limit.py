"""Compares a job's time limit with its planned length, and keeps a launch file from outlasting `run.stop_at`."""

import math

from entrypoint.render.request import Request
from trainer.config.moments import unix_time_of
from trainer.job.deadline import seconds_left
from trainer.util import console


def jobs_needed(request: Request, limit_s: float) -> int | None:
    """Returns how many jobs of this length the run takes, or None if its length cannot be estimated here."""
    if request.planned_hours is None:
        return None
    return max(1, math.ceil(request.planned_hours * 3600 / limit_s))


def deadline_is_near(request: Request) -> str | None:
    """Returns a condition for bash, which holds once a further job would have next to no time before `run.stop_at`.

    The run chooses its own margin, which a script cannot know. That is about two stops, each within the grace period.
    """
    stop_at = request.config.run.stop_at
    if not stop_at:
        return None
    last_start = int(unix_time_of(stop_at) - 2 * request.options.grace_s)
    return f"(($(date +%s) >= {last_start}))"


def describe_estimate(request: Request) -> str:
    return f"At the speed that `trainer plan` assumes, the run takes an estimated {request.planned_hours:,.1f} hours"


def report_jobs(request: Request, limit_s: float, advice: str) -> None:
    """Says how many jobs the run takes, unless one is enough. `advice` says how the next job comes about."""
    if request.config.mode == "precompile":
        return
    hours_left = seconds_left(request.config) / 3600
    if request.planned_hours and request.planned_hours > hours_left:
        console.warn(f"{describe_estimate(request)}. run.stop_at is {hours_left:,.1f} hours away, and ends it sooner.")
        return
    jobs = jobs_needed(request, limit_s)
    limit = f"A job trains for at most {limit_s / 3600:,.1f} hours"
    if jobs is None and request.instance:
        console.note(f"{limit}. The run's length cannot be estimated here, so it may take several jobs. {advice}")
    elif jobs and jobs > 1:
        console.warn(f"{describe_estimate(request)}. {limit}, so it will take {jobs:,} jobs. {advice}")
