"""`trainer plan`: what a job would need and would run, with no device or data."""

import argparse
import json
import math
import os
from dataclasses import asdict, replace
from typing import Any

import psutil

from entrypoint import platforms
from entrypoint.host import devices
from entrypoint.launch import supervisor
from entrypoint.launch.environment import rank_environment
from entrypoint.planning import graph_size, layouts
from entrypoint.planning.estimate import estimate
from entrypoint.planning.memory import Memory, mask_cost, memory_by_stage, memory_needed
from entrypoint.planning.muon import muon_flops, muon_workspace
from entrypoint.planning.phases import Outlook, local_start_point
from entrypoint.planning.prices import is_for_sagemaker, prices_for
from entrypoint.planning.reach import reach
from entrypoint.planning.stop_time import StopTime
from entrypoint.planning.timeline import Timeline
from entrypoint.planning.traffic import traffic_by_axis
from entrypoint.platforms.base import Platform
from entrypoint.platforms.deadline import deadline_of
from entrypoint.report.plan import Plan, describe_plan
from entrypoint.resolve import launcher, make_job, resolve_config, shape_offline
from trainer.checkpoint.start_point import StartPoint
from trainer.config.schema import Config
from trainer.errors import InputError, Status
from trainer.job import hardware
from trainer.job.workload import Workload
from trainer.plan.schedule_changes import schedule_warnings
from trainer.util import console

_LEAST_MFU = 1e-9  # Far below it, the hours would overflow.


def run(options: argparse.Namespace) -> int:
    _check_flags(options)
    platform = platforms.detect(os.environ)
    config = resolve_config(options.config, options.settings, platform, options.aws_flags)
    shape = shape_offline(config, options)
    if not shape:
        raise InputError(
            f"{config.model.init_from or config.model.config} is not on this machine, or is an adapter whose base "
            "is not, and plan uses no network. "
            "Also give model.config, as a built-in name or a config.json of the same shape."
        )
    point = local_start_point(config)
    # A plain run is planned as a whole. A branch, or a run with several phases, is planned from where it stands.
    steps_done = 0 if _is_plain_run(config, point) else point.step
    job = make_job(config, shape, platform, devices.assume(config.parallel, os.environ), steps_done, offline=True)
    outlook = Outlook.of(job, point)
    job = outlook.job
    for warning in schedule_warnings(job.config, outlook.point):
        console.warn(warning)
    plan = _plan(outlook, point, platform, options.mfu, options.price)
    plan["launcher"] = launcher(config, platform, os.environ)
    console.say(
        json.dumps(plan, indent=2) if options.json else describe_plan(job, plan, is_for_sagemaker(job, platform))
    )
    if plan["stop"]["warning"]:
        console.warn(plan["stop"]["warning"])
    if options.check:
        fullest = layouts.fullest_workload(job)
        if not _passes_check(fullest):
            raise InputError(layouts.verdict(fullest))
    return Status.DONE


def _is_plain_run(config: Config, point: StartPoint) -> bool:
    """Whether the run is no branch, and all its steps have one size."""
    tokens_in_a_step = config.train.global_batch_size * config.data.seq_len
    has_one_size = not point.saved or point.saved.tokens == point.step * tokens_in_a_step
    return has_one_size and not config.stages and config.checkpoint.resume == "auto"


def _check_flags(options: argparse.Namespace) -> None:
    if options.mfu is not None and not _LEAST_MFU <= options.mfu <= 1:
        raise InputError(f"--mfu is {options.mfu}, but must be a share of the peak, such as 0.25.")
    if options.price is not None and not 0 <= options.price < math.inf:
        raise InputError(f"--price is {options.price:g}, but must be the dollars for a node-hour, such as 21.5.")


def _passes_check(workload: Workload) -> bool:
    """A workload on CPUs is compared with this host's memory. One on a device of unknown size cannot be checked."""
    if workload.layout.device == "cpu":
        return memory_needed(workload).total * workload.layout.procs_per_node <= psutil.virtual_memory().total
    return bool(layouts.fits(workload))


def _plan(outlook: Outlook, next_start: StartPoint, platform: Platform, mfu: float | None, price: float | None) -> Plan:
    """Returns the plan as `--json` prints it. What cannot be known on this machine is None.

    A figure that differs between phases is that of the phase which needs the most memory. The exceptions are the
    totals, the layout and the size of the graphs.
    """
    job = outlook.job
    fullest = layouts.fullest_workload(job)
    largest = graph_size.largest_workload(job)
    layout = fullest.layout
    fits = layouts.fits(fullest)
    candidates = layouts.fitting_layouts(fullest)

    phases = outlook.phases()
    tokens_done = outlook.point.saved.tokens if outlook.point.saved else 0
    tokens_left = sum(phase["tokens"] for phase in phases)
    timeline = Timeline.of(job, outlook.point, mfu)
    stop = StopTime.of(job, mfu)
    deadline = deadline_of(job.config, platform)
    grace_s = fullest.config.checkpoint.grace_s
    return {
        "config": job.config.flat(),
        "choices": outlook.choices,
        "model": fullest.shape.to_hf(),
        "parameters": fullest.shape.parameter_count,
        "trained_parameters": fullest.shape.trained_count,
        "flops_per_token": fullest.shape.flops_per_token(fullest.config.data.seq_len),
        "layout": asdict(job.layout) | {"dp": layout.dp},
        "memory_bytes": _with_total(memory_needed(fullest)),
        "pipeline": _pipeline(fullest),
        "bubble": layout.bubble,
        "padded_heads": fullest.padded_heads,
        "padding_cost": graph_size.padding_cost(fullest),
        "document_mask_bytes": mask_cost(fullest),
        "device_bytes": hardware.memory_capacity(layout.chip, layout.lnc),
        "fits": fits,
        "advice": layouts.advice(fullest, candidates) if fits is False else None,
        "matrix_instructions": graph_size.matrix_instructions(largest),
        "should_compile": graph_size.should_compile(largest),
        "muon": _muon(fullest) if fullest.uses_muon else None,
        "traffic_bytes_per_token": layouts.traffic_per_token(fullest),
        "traffic_by_axis": traffic_by_axis(fullest),
        "layouts": [asdict(candidate) for candidate in candidates],
        "checkpoint_bytes": job.checkpoint_bytes,
        "stop": asdict(stop) | {"total_s": stop.total_s, "grace_s": grace_s, "warning": stop.warning(grace_s)},
        "steps_done": job.steps_done,
        "stages": phases,
        "tokens": tokens_done + tokens_left,
        "passes": outlook.passes(),
        "evaluation": _evaluation(timeline),
        "estimate": estimate(timeline, next_start, prices_for(job, platform, price)),
        "deadline": reach(replace(timeline, point=next_start), deadline, stop) if deadline else None,
        "command": supervisor.command(job, platform, "NODE_FOLDER"),
        "environment": rank_environment(job, platform, os.environ),
    }


def _evaluation(timeline: Timeline) -> dict[str, Any]:
    stretches = timeline.stretches()
    unknown = [name for stretch in stretches for name in timeline.evaluation_sizes.unknown(stretch.workload)]
    return {
        "evaluations": sum(stretch.evaluations for stretch in stretches),
        "share": timeline.evaluation_share(),
        "not_counted": list(dict.fromkeys(unknown)),
    }


def _pipeline(workload: Workload) -> list[dict[str, Any]]:
    """Returns the layers and the memory of each rank of a pipeline."""
    return [
        {"layers": [len(stage.layers) for stage in stages], "memory_bytes": _with_total(memory)}
        for stages, memory in zip(workload.layout.stages(workload.shape), memory_by_stage(workload), strict=True)
    ]


def _muon(workload: Workload) -> dict[str, Any]:
    """The share compares a rank's FLOPs in the update with those in a step's forward and backward passes."""
    update_flops = muon_flops(workload)
    passes_flops = workload.layout.accumulation * graph_size.flops_per_micro_batch(workload)
    workspaces = [muon_workspace(workload, stages) for stages in workload.layout.stages(workload.shape)]
    return {
        "flops_per_rank": update_flops,
        "added_flops": update_flops / passes_flops,
        "workspace_bytes": max(workspaces),
    }


def _with_total(memory: Memory) -> dict[str, int]:
    return asdict(memory) | {"total": memory.total}
