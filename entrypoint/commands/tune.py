"""`trainer tune`: times the likely settings on this hardware, and prints the fastest."""

import argparse
import os

from entrypoint import platforms
from entrypoint.commands.train import run_on_ray
from entrypoint.launch import node
from entrypoint.launch.stopping import StopRequest
from entrypoint.launch.tuning import TuneOptions
from entrypoint.planning.search import KEYS
from entrypoint.platforms import sagemaker
from entrypoint.resolve import launcher, resolve_config
from trainer.errors import InputError, hint


def run(options: argparse.Namespace) -> int:
    if not 0 < options.minutes < float("inf"):
        raise InputError(f"--minutes is {options.minutes}, but must be a number above 0.")
    for key in options.fix:
        if key not in KEYS:
            raise InputError(f"--fix names {key}.{hint(key, KEYS)} tune changes only {', '.join(KEYS)}.")
    tuning = TuneOptions(60 * options.minutes, options.fix, options.layouts, options.fresh)
    with StopRequest() as stop:
        stop.listen()
        platform = platforms.detect(os.environ)
        sagemaker.mark_unsynced_folder(platform)
        if platform.local_rank is not None:
            raise InputError("tune starts its own ranks. Run it once on each node, and not under torchrun.")
        config = resolve_config(options.config, options.settings, platform, options.aws_flags)
        on_ray = launcher(config, platform, os.environ) == "ray"
        config = config.updated({"mode": "ray" if on_ray else "torchrun", "precompile.before_training": False})
        if on_ray:
            return run_on_ray(config, platform, stop, tuning)
        return node.run(config, platform, stop, tuning=tuning)
