"""`trainer train`: finds the platform and the config, and hands the job to torchrun or to Ray."""

import argparse
import os
from collections.abc import Callable, Sequence
from pathlib import Path

from entrypoint import platforms
from entrypoint.checks.lasting import why_ephemeral
from entrypoint.launch import node, own_torchrun
from entrypoint.launch.final_export import hand_over_model
from entrypoint.launch.ray import ray_environment
from entrypoint.launch.stopping import StopRequest
from entrypoint.launch.tuning import TuneOptions
from entrypoint.platforms import sagemaker
from entrypoint.platforms.base import Platform
from entrypoint.platforms.deadline import deadline_of
from entrypoint.resolve import in_ray_cluster, launcher, resolve_config, shape_of
from trainer.config.schema import Config
from trainer.errors import Status, require_extra
from trainer.job.deadline import DEADLINE_IS_NEAR, EXIT_S, seconds_left
from trainer.plan.finished import find_finished
from trainer.util import console


def run(options: argparse.Namespace) -> int:
    return run_as_a_job(options, _train)


def run_as_a_job(
    options: argparse.Namespace, work: Callable[[argparse.Namespace, Platform, StopRequest], Status]
) -> Status:
    """Gives `work` the platform and the stop signals, and tells the platform of a failure."""
    try:
        with StopRequest() as stop:
            stop.listen()  # First of all: as PID 1, a signal with no handler would be dropped.
            platform = platforms.detect(os.environ)
            sagemaker.mark_unsynced_folder(platform)
            return work(options, platform, stop)
    except Exception as error:
        sagemaker.record_failure(str(error))
        raise


def _train(options: argparse.Namespace, platform: Platform, stop: StopRequest) -> Status:
    with own_torchrun.mute_other_ranks(platform):
        config = resolve_config(
            options.config, options.settings, platform, options.aws_flags, excuses_a_finished_run=True
        )
        announce_deadline(config, platform)
        # With no time left, no rank would get far enough to find that the run is finished.
        finished = find_finished(config) if seconds_left(config) <= EXIT_S else None
        if finished:
            console.say(finished.describe())
            status = Status.DONE
        else:
            status = launch(config, platform, stop)
    if status == Status.DONE:
        status = hand_over_model(config, platform, stop=stop)
    if status == Status.STOPPED:
        record_stop(config, platform, stop)
    return status


def announce_deadline(config: Config, platform: Platform) -> None:
    deadline = deadline_of(config, platform)
    if deadline:
        console.say(f"The job's deadline is {deadline.moment} ({deadline.set_by}).")


def launch(config: Config, platform: Platform, stop: StopRequest, later_runs: Sequence[Config] = ()) -> Status:
    """Hands the run to its launcher. The nodes first check the `later_runs` of a sweep."""
    if launcher(config, platform, os.environ) == "ray":
        return run_on_ray(config, platform, stop, later_runs=later_runs)
    return node.run(config, platform, stop, later_runs=later_runs)


def record_stop(config: Config, platform: Platform, stop: StopRequest) -> None:
    """Tells SageMaker, which shows a stopped job as a failed one, why it has stopped and how to go on."""
    deadline = deadline_of(config, platform)
    is_by_the_clock = stop.reason in (None, DEADLINE_IS_NEAR)
    cause = f"ahead of {deadline.set_by}" if deadline and is_by_the_clock else "by a signal"
    reason = f"Stopped {cause}. {_what_a_new_job_finds(config, platform)}"
    if deadline and deadline.is_the_users and is_by_the_clock:
        reason += " A new job needs a later run.stop_at, or none."
    sagemaker.record_failure(reason)


def _what_a_new_job_finds(config: Config, platform: Platform) -> str:
    url = config.checkpoint.dir
    ephemeral = why_ephemeral(url, platform)
    if ephemeral:
        return f"The checkpoints are lost with this container, because {url} {ephemeral.cause}. {ephemeral.fix}"
    if platform.synced_dir and Path(url).is_relative_to(platform.synced_dir):
        return (
            f"What the run has saved is in {url}, of which SageMaker makes no last upload. "
            "A new job with the same CheckpointConfig continues from the newest checkpoint that has reached S3."
        )
    return f"What the run has saved is in {url}. A new job with the same settings continues from there."


def run_on_ray(
    config: Config,
    platform: Platform,
    stop: StopRequest,
    tuning: TuneOptions | None = None,
    later_runs: Sequence[Config] = (),
) -> Status:
    stop.heed_deadline(config)
    if not config.model.init_from:  # Quick, unlike Ray. Weights may be on the workers alone.
        stop.run_unless_stopped(lambda: shape_of(config))
    require_extra("ray", "ray", "Ray mode")
    os.environ.update(ray_environment(not in_ray_cluster(os.environ), os.environ))
    from entrypoint.launch.ray import driver

    return driver.run(config, platform, stop, tuning=tuning, later_runs=later_runs)
