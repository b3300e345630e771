"""How long before `run.stop_at` a job has to begin its stop."""

import math
import time
from collections.abc import Iterable

from trainer.config.moments import unix_time_of
from trainer.config.schema import Config
from trainer.job import Job
from trainer.metric_table import Record

DEADLINE_IS_NEAR = "The job's deadline is near"  # The reason for the stop, in messages.
# It holds for a platform's time limit too, which the ranks cannot tell from the user's own deadline.
CONTINUE_LATER = "To continue, start a job with a later deadline: if you set run.stop_at, give a later time, or null."
EXIT_S = 10.0  # For the ranks and the launcher to end. The entrypoint stops this early, whatever the ranks do.
LAST_MOMENT_S = 5.0  # With so little left, a job waits only for steps that it would otherwise lose.
RECENT = 3  # How many of the newest saves and steps count. The slowest of them decides.
_EXIT_ON_ACCELERATORS_S = 30.0  # An allowance, not a measurement. Their runtimes have to let go of the devices.
_SAVES_IN_A_STOP = 2  # One that is under way has to end before the stop's own begins.
_SAFETY = 1.25


def seconds_left(config: Config) -> float:
    """Returns the time until `run.stop_at` by this node's clock. It is infinite for a job with no deadline."""
    stop_at = config.run.stop_at
    return unix_time_of(stop_at) - time.time() if stop_at else math.inf


def how_to_continue(config: Config, has_stopped_for_deadline: bool = False) -> str:
    """Says what continues a stopped run. Near its `run.stop_at`, the same command would be refused."""
    if has_stopped_for_deadline or seconds_left(config) <= EXIT_S:
        return CONTINUE_LATER
    if config.checkpoint.resume == "never":  # That would refuse the run that this job has begun.
        return "To continue, run the same command with checkpoint.resume=auto."
    return "Run the same command to continue."


def stopped_before_training(config: Config) -> str:
    """Returns the last line of a job that was stopped before its first step."""
    return f"Stopped before training began or resumed. {how_to_continue(config)}"


def margin_s(job: Job, micro_batches_s: float, save_s: float) -> float:
    """Returns how long before its deadline a job stops. `micro_batches_s` is for those that are under way."""
    exit_s = EXIT_S if job.layout.device == "cpu" else _EXIT_ON_ACCELERATORS_S
    return _SAFETY * micro_batches_s + time_for_saves_s(save_s) + exit_s


def time_for_saves_s(save_s: float) -> float:
    return _SAFETY * _SAVES_IN_A_STOP * save_s


def earlier_saves_s(job: Job, events: Iterable[Record]) -> list[float]:
    """Returns how long the run's newest saves took, of those that as many ranks wrote to the same place."""
    like_ours = (job.config.checkpoint.dir, job.layout.world_size)
    saves = [event for event in events if event.get("event") == "saved"]
    return [save["seconds"] for save in saves if (save["dir"], save.get("ranks")) == like_ours][-RECENT:]
