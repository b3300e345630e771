"""`trainer render`: checks a config, and prints its launch file for a platform."""

import argparse
import contextlib
import importlib
import io
import math
import sys
from collections.abc import Sequence
from dataclasses import replace

from entrypoint.host import devices
from entrypoint.planning import graph_size, layouts
from entrypoint.planning.also_train import with_foreseen_also_train
from entrypoint.planning.duration import planned_hours
from entrypoint.planning.phases import local_start_point
from entrypoint.planning.stop_time import StopTime
from entrypoint.platforms.base import Platform
from entrypoint.platforms.sagemaker import GRACE_S as SAGEMAKER_GRACE_S
from entrypoint.render.addresses import check_addresses
from entrypoint.render.precedence import was_typed, without_conflicts
from entrypoint.render.request import Request
from entrypoint.render.secrets import written_secrets
from entrypoint.render.site import Site
from entrypoint.resolve import make_job, resolve_config, shape_offline
from entrypoint.sweep.launch_file import rendered_sweep
from trainer.checkpoint.start_point import StartPoint
from trainer.errors import InputError, Status
from trainer.job import Job
from trainer.util import console

# The platforms that use a flag, where not all do.
_USED_BY = {
    "grace_s": ("docker", "kuberay", "slurm"),
    "efa_interfaces": ("docker", "kuberay", "slurm"),
    "max_hours": ("sagemaker", "slurm"),
    "queue": ("kuberay", "slurm"),
    "secret": ("kuberay", "sagemaker"),
    "detach": ("docker",),
    **dict.fromkeys(("single_job", "claim", "mount", "scheduler", "prepare", "prepare_flags"), ("kuberay",)),
    **dict.fromkeys(("role", "s3", "spot", "fast_file", "uncompressed"), ("sagemaker",)),
}


def run(options: argparse.Namespace) -> int:
    _check_times(options)
    site = _read_site(options)
    if not options.image and options.platform != "slurm":
        options.image = "llama-trainer:latest"
        if options.platform != "docker":
            console.warn(f"The file names the image {options.image}. Give the address of yours with --image.")
    platform = Platform(options.platform, runs_dir=f"{options.mount}/runs" if options.platform == "kuberay" else "runs")
    if options.vary:
        sweep = rendered_sweep(options, platform)
        config = sweep.shared_config
        runs = sweep.configs
        request = Request(config, options, site, sweep_command=sweep.command)
    else:
        config = resolve_config(options.config, options.settings, platform, options.aws_flags)
        runs = [config]
        request = Request(config, options, site)
    if config.checkpoint.resume == "never":
        raise InputError("checkpoint.resume is never, so the job could not continue after a stop. Use auto.")
    if not config.data.path and config.mode != "precompile" and "InputDataConfig" not in request.site.patch:
        console.warn("data.path is not set, so the job will have nothing to train on.")
    check_addresses(request)
    _check_flags(request)
    _warn_of_secrets(request)
    jobs = [_checked_job(replace(request, config=each), platform) for each in runs]
    if options.platform != "docker":  # The others may have a time limit.
        request = replace(request, planned_hours=_planned_hours(jobs))
    if isinstance(sys.stdout, io.TextIOWrapper):  # It is a file for another machine, whatever this one's locale.
        sys.stdout.reconfigure(encoding="utf-8")
    console.say(importlib.import_module(f"entrypoint.render.{options.platform}").render(request))
    return Status.DONE


def _check_times(options: argparse.Namespace) -> None:
    for flag, value in (("--max-hours", options.max_hours), ("--grace-s", options.grace_s)):
        if value is not None and not 0 < value < math.inf:
            raise InputError(f"{flag} is {value:g}, but must be a number above 0.")


def _read_site(options: argparse.Namespace) -> Site:
    site = Site.read(options.platform, options.patch, options.env or [])
    if options.patch and not (site.patch or site.variables):
        console.warn(f"{options.patch} has nothing for {options.platform}.")
    return without_conflicts(site, options)


def _check_flags(request: Request) -> None:
    options = request.options
    for name, platforms in _USED_BY.items():
        if options.platform not in platforms and was_typed(options, name):
            flag = f"--{name.replace('_', '-')}"
            console.warn(f"{flag} means nothing for {options.platform}. It is for {' and '.join(platforms)}.")
    if request.config.parallel.backend == "auto" and request.instance and request.instance.chip == "trn2":
        console.warn(
            f"This is for the {request.backend} backend, and trn2 has two. Set parallel.backend to your image's."
        )
    if options.name and options.name != request.name:
        console.warn(f"The job's name is {request.name}, since every platform takes that form of --name.")
    if options.efa_interfaces is None:
        if request.instance and request.nodes > 1 and not request.efa_interfaces and options.platform != "sagemaker":
            instance = request.config.parallel.instance_type or "This host type"
            console.warn(f"{instance} has no known EFA interface. If it has, give --efa-interfaces.")
    elif options.efa_interfaces < 0:
        raise InputError(f"--efa-interfaces is {options.efa_interfaces}, but must be 0 or more.")
    elif options.efa_interfaces and not request.efa_interfaces:
        console.warn("--efa-interfaces means nothing for a job on one node, or on CPUs.")


def _warn_of_secrets(request: Request) -> None:
    for name in written_secrets(request.site):
        safer_ways = {
            "docker": f"Export it in the shell that runs the script, and put `docker: [--env={name}]` in a patch.",
            "slurm": "Export it in the shell that runs sbatch, and leave it out here.",
        }
        safer_way = safer_ways.get(request.options.platform, "A secret is safer in --secret.")
        console.warn(f"The value of {name} is written into the file. {safer_way}")


def _planned_hours(jobs: Sequence[Job | None]) -> float | None:
    """Returns the time for all the runs, if that of each is known."""
    total = 0.0
    for job in jobs:
        if job is None or job.precompiling:
            return None
        hours = planned_hours(job, _start_point(job))
        if hours is None:
            return None
        total += hours
    return total


def _start_point(job: Job) -> StartPoint:
    """A run that is under way on this machine has only the rest to do."""
    with contextlib.suppress(InputError, OSError):  # Its folder may be one that only the nodes can read.
        return local_start_point(job.config)
    return StartPoint()


def _checked_job(request: Request, platform: Platform) -> Job | None:
    config = request.config
    options = request.options
    shape = shape_offline(config, options)
    if not shape:
        console.warn("The model's config is not on this machine, so the layout was not checked against it.")
        return None
    found = devices.assume(config.parallel, request.site.variables) if request.instance else devices.Devices("cpu")
    if request.site.nodes:
        config = config.updated({"parallel.nodes": request.nodes})
    job = make_job(config, shape, platform, found, offline=True)
    if shape.lora:
        job = with_foreseen_also_train(job, _start_point(job), may_download=False)
    fullest = layouts.fullest_workload(job)
    if layouts.fits(fullest) is False:
        console.warn(layouts.verdict(fullest))
    largest = graph_size.largest_workload(job)
    if not graph_size.should_compile(largest):
        console.warn(graph_size.describe(largest))
    grace_s = SAGEMAKER_GRACE_S if options.platform == "sagemaker" else options.grace_s
    warning = StopTime.of(job).warning(grace_s)
    if warning:
        console.warn(warning)
    return job
