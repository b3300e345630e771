"""`trainer render`: checks a config, and prints its launch file for a platform."""

import argparse
import importlib
import io
import sys
from typing import Any

from entrypoint.host import devices
from entrypoint.planning import graph_size, layouts
from entrypoint.planning.stop_time import StopTime
from entrypoint.platforms.base import Platform
from entrypoint.platforms.sagemaker import GRACE_S as SAGEMAKER_GRACE_S
from entrypoint.render.request import Request
from entrypoint.resolve import make_job, resolve_config, shape_offline
from trainer.config.values import looks_secret
from trainer.errors import InputError, Status
from trainer.util import console

# For each flag that not all platforms use: its default, and those that do.
_USED_BY: dict[str, tuple[Any, tuple[str, ...]]] = {
    "grace_s": (300, ("docker", "kuberay", "slurm")),
    "efa_interfaces": (None, ("docker", "kuberay", "slurm")),
    "max_hours": (None, ("sagemaker", "slurm")),
    "queue": (None, ("kuberay", "slurm")),
    "secret": (None, ("kuberay", "sagemaker")),
    "detach": (False, ("docker",)),
    "single_job": (False, ("kuberay",)),
    "claim": ("shared", ("kuberay",)),
    "mount": ("/shared", ("kuberay",)),
    **dict.fromkeys(("scheduler", "prepare", "prepare_flags"), (None, ("kuberay",))),
    **dict.fromkeys(("role", "s3"), (None, ("sagemaker",))),
    **dict.fromkeys(("spot", "fast_file", "uncompressed"), (False, ("sagemaker",))),
}


def run(options: argparse.Namespace) -> int:
    if not options.image and options.platform != "slurm":
        options.image = "llama-trainer:latest"
        if options.platform != "docker":
            console.warn(f"The file names the image {options.image}. Give the address of yours with --image.")
    platform = Platform(options.platform, runs_dir=f"{options.mount}/runs" if options.platform == "kuberay" else "runs")
    request = Request(resolve_config(options.config, options.settings, platform, options.sample_flags), options)
    config = request.config
    if config.checkpoint.resume == "never":
        raise InputError("checkpoint.resume is never, so the job could not continue after a stop. Use auto.")
    if not config.data.path and config.mode != "precompile" and "InputDataConfig" not in request.site.patch:
        console.warn("data.path is not set, so the job will have nothing to train on.")
    _check_flags(request)
    _check_job(request, platform)
    if isinstance(sys.stdout, io.TextIOWrapper):  # It is a file for another machine, whatever this one's locale.
        sys.stdout.reconfigure(encoding="utf-8")
    console.say(importlib.import_module(f"entrypoint.render.{options.platform}").render(request))
    return Status.DONE


def _check_flags(request: Request) -> None:
    options, site = request.options, request.site
    for name, (default, platforms) in _USED_BY.items():
        if options.platform not in platforms and getattr(options, name) != default:
            flag = f"--{name.replace('_', '-')}"
            console.warn(f"{flag} means nothing for {options.platform}. It is for {' and '.join(platforms)}.")
    if request.options.patch and not (site.patch or site.variables):
        console.warn(f"{options.patch} has nothing for {options.platform}.")
    if request.config.parallel.backend == "auto" and request.instance and request.instance.chip == "trn2":
        console.warn(
            f"This is for the {request.backend} backend, and trn2 has two. Set parallel.backend to your image's."
        )
    for name in filter(looks_secret, site.variables):
        if name != "TRAINER_SECRET":
            way = "--secret" if options.platform in _USED_BY["secret"][1] else "the shell that starts the job"
            console.warn(f"The value of {name} is written into the file. A secret is safer in {way}.")
    if options.efa_interfaces is None:
        if request.instance and request.nodes > 1 and not request.efa_interfaces and options.platform != "sagemaker":
            instance = request.config.parallel.instance_type or "This host type"
            console.warn(f"{instance} has no known EFA interface. If it has, give --efa-interfaces.")
    elif options.efa_interfaces < 0:
        raise InputError(f"--efa-interfaces is {options.efa_interfaces}, but must be 0 or more.")
    elif options.efa_interfaces and not request.efa_interfaces:
        console.warn("--efa-interfaces means nothing for a job on one node, or on CPUs.")


def _check_job(request: Request, platform: Platform) -> None:
    config, options = request.config, request.options
    shape = shape_offline(config, options)
    if not shape:
        console.warn("The model's config is not on this machine, so the layout was not checked against it.")
        return
    found = devices.assume(config.parallel, request.site.variables) if request.instance else devices.Devices("cpu")
    job = make_job(config, shape, platform, found)
    if layouts.fits(fullest := layouts.fullest_stage(job)) is False:
        console.warn(layouts.verdict(fullest))
    if not graph_size.should_compile(largest := graph_size.largest_stage(job)):
        console.warn(graph_size.describe(largest))
    if warning := StopTime.of(job).warning(SAGEMAKER_GRACE_S if options.platform == "sagemaker" else options.grace_s):
        console.warn(warning)
