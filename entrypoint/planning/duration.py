"""How long one command will run, by the estimate that `plan` prints."""

import contextlib
import io
from collections.abc import Iterator
from dataclasses import replace

from entrypoint.planning.phases import Outlook
from entrypoint.planning.step_time import step_seconds
from entrypoint.planning.timeline import Timeline
from trainer.checkpoint.start_point import StartPoint
from trainer.config.phases import phases_of
from trainer.errors import InputError
from trainer.job import Job
from trainer.plan.defaults import with_default_first_evaluation


def planned_hours(job: Job, point: StartPoint) -> float | None:
    """Returns the hours of one command that starts at `point`, with compiling, evaluating and saving.

    Returns None if the device's speed is not known, or if they depend on files that this machine cannot read.
    """
    decided = _with_its_length(job, point)
    if not decided:
        return None
    config = with_default_first_evaluation(decided.config, point)
    with _quietly():
        timeline = Timeline.of(replace(decided, config=config), point)
        if not timeline.peak_flops:
            return None
        return timeline.duration(timeline.last_step_of_one_command).hours
    return None


def training_hours(job: Job, point: StartPoint, peak_flops_per_rank: float) -> float | None:
    """Returns the hours of that command's steps alone, or None if their number depends on data that is not here."""
    decided = _with_its_length(job, point)
    if not decided:
        return None
    train = decided.config.train
    last_step = point.step + (train.stop_after_steps or train.max_steps)
    seconds = 0.0
    for phase in phases_of(decided.config):
        steps = phase.steps_between(point.step, last_step)
        if steps:
            seconds += len(steps) * step_seconds(decided.workload_at(steps[0]), peak_flops=peak_flops_per_rank)
    return seconds / 3600


def _with_its_length(job: Job, point: StartPoint) -> Job | None:
    """Returns the job with a `train.max_steps` that holds for this command, or None if this machine cannot tell one."""
    if job.config.knows_its_length:
        return job
    config = job.config
    has_trained_weights = config.model.init_from or config.checkpoint.resume != "auto"
    depends_on_data = config.train.epochs or (has_trained_weights and not config.train.max_tokens)
    with _quietly():
        outlook = Outlook.of(job, point)
        if outlook.has_data or not depends_on_data:
            return outlook.job

    steps_allowed = job.config.train.stop_after_steps
    if not steps_allowed:
        return None
    return replace(job, config=job.config.updated({"train.max_steps": point.step + steps_allowed}))


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """Drops remarks and refusals. They are for `plan` and the start, which make them in their own place."""
    with (
        contextlib.suppress(InputError, OSError),
        contextlib.redirect_stdout(io.StringIO()),
        contextlib.redirect_stderr(io.StringIO()),
    ):
        yield
