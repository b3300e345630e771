"""How long a job will train, by the estimate that `plan` prints."""

import contextlib
import io

from entrypoint.planning.phases import Outlook
from entrypoint.planning.stop_time import ASSUMED_MFU
from trainer.checkpoint.start_point import StartPoint
from trainer.config.phases import phases_of
from trainer.errors import InputError
from trainer.job import Job


def planned_hours(job: Job, point: StartPoint, peak_flops_per_rank: float) -> float | None:
    """Returns the hours of one command that starts at `point`, without compiling, evaluating or saving.

    Returns None if the run's length depends on data that is not on this machine.
    """
    steps_allowed = job.config.train.stop_after_steps
    decided = _with_its_length(job, point)
    if not decided and not steps_allowed:
        return None

    last_steps = [decided.config.train.max_steps] if decided else []
    if steps_allowed:
        last_steps.append(point.step + steps_allowed)
    flops = _flops(decided or job, after_step=point.step, last_step=min(last_steps))
    flops_per_s = ASSUMED_MFU * peak_flops_per_rank * job.layout.world_size
    return flops / flops_per_s / 3600


def _with_its_length(job: Job, point: StartPoint) -> Job | None:
    """Returns the job with its `train.max_steps` decided, or None if this machine cannot decide it."""
    if job.config.knows_its_length:
        return job
    try:
        # Its remarks and refusals are for `plan` and the start, which make them in their own place.
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            outlook = Outlook.of(job, point)
    except (InputError, OSError):
        return None
    depends_on_data = job.config.train.epochs or job.config.model.init_from or job.config.checkpoint.resume != "auto"
    if depends_on_data and not outlook.has_data:
        return None
    return outlook.job


def _flops(job: Job, after_step: int, last_step: int) -> float:
    """Returns what all ranks together compute in these steps."""
    total = 0.0
    # Where the run's length is not known yet, `last_step` may lie beyond the config's stand-in for it.
    for phase in phases_of(job.config.updated({"train.max_steps": last_step})):
        steps = phase.steps_between(after_step, last_step)
        if not steps:
            continue
        workload = job.workload_at(steps[0])
        seq_len = workload.config.data.seq_len
        tokens = len(steps) * workload.config.train.global_batch_size * seq_len
        total += tokens * workload.shape.flops_per_token(seq_len)
    return total
