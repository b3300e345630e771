"""`trainer train`: finds the platform and the config, and hands the job to torchrun or to Ray."""

import argparse
import os

from entrypoint import platforms
from entrypoint.launch import node, own_torchrun
from entrypoint.launch.final_export import hand_over_model
from entrypoint.launch.ray import ray_environment
from entrypoint.launch.stopping import StopRequest
from entrypoint.launch.tuning import TuneOptions
from entrypoint.platforms import sagemaker
from entrypoint.resolve import in_ray_cluster, launcher, resolve_config, shape_of
from trainer.config.schema import Config
from trainer.errors import Status, require_extra


def run(options: argparse.Namespace) -> int:
    try:
        status = _train(options)
    except Exception as error:
        sagemaker.record_failure(str(error))
        raise
    if status == Status.STOPPED:
        sagemaker.record_failure("Stopped by a signal, and saved. The same job continues the run.")
    return status


def _train(options: argparse.Namespace) -> Status:
    with StopRequest() as stop:
        stop.listen()  # First of all: as PID 1, a signal with no handler would be dropped.
        platform = platforms.detect(os.environ)
        with own_torchrun.mute_other_ranks(platform):
            config = resolve_config(options.config, options.settings, platform, options.sample_flags)
            on_ray = launcher(config, platform, os.environ) == "ray"
            status = run_on_ray(config, stop) if on_ray else node.run(config, platform, stop)
        return hand_over_model(config, platform, stop=stop) if status == Status.DONE else status


def run_on_ray(config: Config, stop: StopRequest, tuning: TuneOptions | None = None) -> Status:
    if not config.model.init_from:  # Quick, unlike Ray. Weights may be on the workers alone.
        stop.run(lambda: shape_of(config))
    require_extra("ray", "ray", "Ray mode")
    os.environ.update(ray_environment(not in_ray_cluster(os.environ), os.environ))
    from entrypoint.launch.ray import driver

    return driver.run(config, stop, tuning=tuning)
