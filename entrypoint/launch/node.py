"""One node's part of a job, under any launcher: checks it, precompiles, and trains."""

import contextlib
import functools
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from entrypoint import checks, secret
from entrypoint.host import devices
from entrypoint.host.open_files import raise_open_file_limit
from entrypoint.launch import own_torchrun, supervisor
from entrypoint.launch.peers import Peers, TrainingHasBegunError, failing_together
from entrypoint.launch.restarts import RestartPolicy
from entrypoint.launch.stopping import StopRequest
from entrypoint.launch.tuning import TuneOptions, tune
from entrypoint.planning.foresight import foreseen, with_what_lora_trains
from entrypoint.planning.stop_time import StopTime
from entrypoint.platforms.base import Platform
from entrypoint.platforms.deadline import deadline_of
from entrypoint.resolve import make_job, shape_of, steps_done
from entrypoint.stacks import precompile, stack_of
from trainer.config.schema import Config
from trainer.distributed.control import Outcome
from trainer.errors import InputError, Status, TrainerError
from trainer.job import Job
from trainer.job.deadline import earlier_saves_s, seconds_left, stopped_before_training, time_for_saves_s
from trainer.runs.folder import RunFolder
from trainer.util import console


@dataclass(frozen=True)
class _Jobs:
    as_given: Job  # The ranks get this one, and decide its `auto` keys by the checkpoint and the data.
    foreseen: Job  # With the decisions that they will make, for all that compiles or looks at the compile cache.


def run(
    config: Config,
    platform: Platform,
    stop: StopRequest,
    policy: RestartPolicy | None = None,
    tuning: TuneOptions | None = None,
    *,
    records_dir: str | None = None,
    later_runs: Sequence[Config] = (),
) -> Status:
    """Returns DONE or STOPPED, or raises the cause of a failure.

    Under Ray, `policy` has what the driver knows of earlier attempts, and rank 0 leaves its records in `records_dir`.
    The `later_runs` of a sweep are only checked, so that a mistake in one of them is refused before this run trains.
    """
    stop.heed_deadline(config)
    is_restart = policy is not None and policy.attempts.count > 0
    make_jobs = _jobs_for_tuning if tuning else _checked_jobs
    with failing_together(config, platform, stop, tuning=bool(tuning)):
        jobs = stop.run_unless_stopped(lambda: make_jobs(config, platform))
        if jobs and not (tuning or is_restart):
            stop.run_unless_stopped(functools.partial(_refuse_too_near_a_deadline, jobs.as_given, platform))
            stop.run_unless_stopped(lambda: _check_later_runs(later_runs, platform))
    if jobs is None:
        Peers(config, platform, stop, tuning=bool(tuning)).leave(Outcome(Status.STOPPED))
        console.say(stopped_before_training(config))
        return Status.STOPPED
    raise_open_file_limit()  # Rank 0 holds connections to all the others.
    job = replace(jobs.as_given, records_dir=records_dir)
    if tuning:
        return tune(jobs.foreseen, platform, stop, tuning)
    if platform.local_rank is not None:
        own_torchrun.become_rank(job, platform, stop)

    if job.precompiling:
        return _precompile(jobs.foreseen, platform, stop)

    has_trained = policy is not None and policy.attempts.has_trained
    cache_error = None
    if job.config.precompile.before_training and not has_trained:
        cache_error = _cache_error(stop, lambda: precompile.refuse_leftover_locks(job))
        if not cache_error:
            with contextlib.suppress(TrainingHasBegunError):
                status = _precompile(jobs.foreseen, platform, stop)
                if status != Status.DONE:
                    return status
    if not cache_error:
        cache_error = _cache_error(stop, lambda: precompile.report_fit(jobs.foreseen))
    return supervisor.supervise(job, platform, stop, None, policy, cache_error)


def _precompile(job: Job, platform: Platform, stop: StopRequest) -> Status:
    def launch(trial: Job, relay: Callable[[bytes], None] | None) -> Status:
        return supervisor.supervise(trial, platform, stop, relay)

    return precompile.run(job, platform, launch, stopping=stop.__bool__)


def _cache_error(stop: StopRequest, check_cache: Callable[[], None]) -> str | None:
    """Returns the error of a check of the compile cache, such as a leftover lock, and does not raise it.

    It is fatal in a job's first attempt, but not where this node replaces a lost one. A meeting shows which.
    """
    try:
        stop.run_unless_stopped(check_cache)
    except OSError as error:
        console.warn(f"The compile cache cannot be read: {error}")
    except TrainerError as error:
        return str(error)
    return None


def _refuse_too_near_a_deadline(job: Job, platform: Platform) -> None:
    """Such a job could not save in time. A platform's limit is no reason, since each further job would have it too."""
    deadline = deadline_of(job.config, platform)
    if not deadline or not deadline.is_the_users or job.precompiling:
        return
    events = []
    with contextlib.suppress(OSError):  # The ranks wait for an outage.
        events = list(RunFolder(job.config.run.dir).events())
    if events and events[-1].get("event") == "finished":
        return
    save_s = max(earlier_saves_s(job, events), default=0.0)
    needed_s = time_for_saves_s(save_s)
    left_s = seconds_left(job.config)
    if 0 < left_s < needed_s:
        raise InputError(
            f"The job has to end by {deadline.moment} ({deadline.set_by}), which leaves no time to train: a save of "
            f"this run has taken {save_s:,.0f} s, so a stop needs over {needed_s:,.0f} s. Give the job more time."
        )


def _check_later_runs(configs: Sequence[Config], platform: Platform) -> None:
    for config in configs:
        try:
            job = with_what_lora_trains(_job(config, platform, steps_done(config)))
            # Each run prints its own warnings when it starts.
            checks.preflight(job, platform, warn=lambda _: None, starts_later=not job.precompiling)
        except InputError as error:
            raise InputError(f"The later run {Path(config.run.dir).name} cannot start: {error}") from error


def _job(config: Config, platform: Platform, after_step: int) -> Job:
    os.environ.update(secret.secret_variables(os.environ))
    shape = shape_of(config)
    found = devices.detect(config.parallel, os.environ)
    return make_job(config, shape, platform, found, after_step)


def _jobs_for_tuning(config: Config, platform: Platform) -> _Jobs:
    job = _job(config, platform, 0)
    return _Jobs(job, foreseen(job))


def _checked_jobs(config: Config, platform: Platform) -> _Jobs:
    job = _job(config, platform, steps_done(config))
    is_durable = not checks.lasting.why_ephemeral(config.checkpoint.dir, platform)
    job = replace(job, checkpoints_are_durable=is_durable)
    sized = with_what_lora_trains(job)
    checks.preflight(sized, platform)
    # Not among doctor's checks, since doctor's own container need not have the job's grace period.
    if not job.precompiling:
        stop_time = StopTime.of(sized)
        job = replace(job, estimated_micro_batches_s=stop_time.micro_batches_s, estimated_save_s=stop_time.save_s)
        warning = stop_time.warning(job.config.checkpoint.grace_s)
        if warning:
            console.warn(warning)
    precompiles = job.precompiling or job.config.precompile.before_training
    if precompiles or stack_of(job.layout).compiles(job):
        return _Jobs(job, foreseen(sized, must_know=precompiles))
    return _Jobs(job, job)
