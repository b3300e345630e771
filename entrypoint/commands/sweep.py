"""`trainer sweep`: trains each combination of the varied keys as an ordinary run, and compares the runs."""

import argparse
from collections.abc import Sequence

from entrypoint.commands import train
from entrypoint.launch.stopping import StopRequest
from entrypoint.platforms.base import Platform
from entrypoint.sweep.deadline import refuse_a_passed_stop_at
from entrypoint.sweep.definition import TRAIN_LOSS, Sweep
from entrypoint.sweep.grid import resolve_grid
from entrypoint.sweep.runner import precompile_all, run_sweep
from trainer.config.schema import Config
from trainer.errors import InputError, Status
from trainer.util import console

_DECIDE_WHAT_A_LOSS_IS_OF = ("data.seq_len", "data.document_mask", "data.val_path", "data.val_fraction")


def run(options: argparse.Namespace) -> int:
    return train.run_as_a_job(options, _sweep)


def _sweep(options: argparse.Namespace, platform: Platform, stop: StopRequest) -> Status:
    if platform.local_rank is not None:
        raise InputError("sweep starts its own ranks. Run it once on each node, and not under torchrun.")
    grid = resolve_grid(options, platform)
    train.announce_deadline(grid.job_config, platform)

    def launch(config: Config, later_runs: Sequence[Config]) -> Status:
        return train.launch(config, platform, stop, later_runs)

    if grid.job_config.mode == "precompile":
        refuse_a_passed_stop_at(grid.job_config, platform)
        status = precompile_all(grid, launch)
    else:
        _warn_of_a_weak_comparison(grid.sweep)
        status = run_sweep(grid, platform, stop, launch)
    if status == Status.STOPPED:
        train.record_stop(grid.job_config, platform, stop)
    return status


def _warn_of_a_weak_comparison(sweep: Sweep) -> None:
    """The table says the same, but only after all runs have been paid for."""
    if sweep.metric == TRAIN_LOSS:
        console.warn(
            "Nothing is held out. The training loss ranks the runs only if they read the same data, and no sample "
            "twice. To rank them in any case, set data.val_path, or data.val_fraction=0.01."
        )
    left_out = sweep.describe_runs_left_out()
    if left_out:
        console.warn(left_out)
    for axis in sweep.axes:
        if axis.key in _DECIDE_WHAT_A_LOSS_IS_OF and len(axis.choices) > 1:
            console.warn(f"Runs with another {axis.key} measure their losses differently, so these will rank no run.")
