"""`trainer plan`: what a job would need and would run, with no device or data."""

import argparse
import json
import os
import shlex
from dataclasses import asdict
from typing import Any

import psutil

from entrypoint import platforms
from entrypoint.host import devices
from entrypoint.launch import supervisor
from entrypoint.launch.environment import rank_environment
from entrypoint.planning import graph_size, layouts
from entrypoint.planning.memory import mask_cost, memory_by_stage, memory_needed
from entrypoint.planning.phases import Outlook, describe_stages, local_start_point
from entrypoint.planning.stop_time import StopTime
from entrypoint.planning.traffic import traffic_by_axis
from entrypoint.platforms.base import Platform
from entrypoint.resolve import launcher, make_job, resolve_config, shape_offline
from trainer.config.load import to_yaml
from trainer.errors import InputError, Status
from trainer.job import Job, hardware
from trainer.job.attention import flash_obstacle
from trainer.job.workload import Workload
from trainer.plan.schedule_changes import schedule_warnings
from trainer.util import console

Plan = dict[str, Any]
_LAYOUTS_SHOWN = 8


def run(options: argparse.Namespace) -> int:
    if not 0 < options.mfu <= 1:
        raise InputError(f"--mfu is {options.mfu}, but must be a share of the peak, such as 0.25.")
    platform = platforms.detect(os.environ)
    config = resolve_config(options.config, options.settings, platform, options.sample_flags)
    shape = shape_offline(config, options)
    if not shape:
        raise InputError(
            f"{config.model.init_from or config.model.config} is not on this machine, or is an adapter whose base "
            "is not, and plan uses no network. "
            "Also give model.config, as a built-in name or a config.json of the same shape."
        )
    point = local_start_point(config)
    # A plain run is planned as a whole. A branch, or a run with stages, is planned from where it stands.
    steps_done = point.step if config.stages or config.checkpoint.resume != "auto" else 0
    job = make_job(config, shape, platform, devices.assume(config.parallel, os.environ), steps_done)
    outlook = Outlook.of(job, point)
    job = outlook.job
    plan = _plan(outlook, platform, options.mfu, options.price)
    plan["launcher"] = launcher(config, platform, os.environ)
    console.say(json.dumps(plan, indent=2) if options.json else "\n".join(_describe(job, plan)))
    for warning in filter(None, [*schedule_warnings(job.config, outlook.point), plan["stop"]["warning"]]):
        console.warn(warning)
    if options.check:
        fullest = layouts.fullest_workload(job)
        if not _passes_check(fullest):
            raise InputError(layouts.verdict(fullest))
    return Status.DONE


def _passes_check(workload: Workload) -> bool:
    """A job on CPUs is compared with this host's memory. One on a device of unknown size cannot be checked."""
    if workload.layout.device == "cpu":
        return memory_needed(workload).total * workload.layout.procs_per_node <= psutil.virtual_memory().total
    return bool(layouts.fits(workload))


def _plan(outlook: Outlook, platform: Platform, mfu: float, price: float | None) -> Plan:
    """Returns the plan as `--json` prints it. What cannot be known on this machine is None.

    What differs between stages is that of the one which needs the most memory, but for the totals and the layout.
    """
    job = outlook.job
    saved = outlook.point.saved
    workload, largest = layouts.fullest_workload(job), graph_size.largest_workload(job)
    config = workload.config
    layout = workload.layout
    stages = outlook.phases()
    passes = outlook.passes()
    tokens_left, flops = sum(s["tokens"] for s in stages), sum(s["tokens"] * s["flops_per_token"] for s in stages)
    memory, candidates, fits = memory_needed(workload), layouts.fitting_layouts(workload), layouts.fits(workload)
    peak = hardware.peak_flops_per_rank(layout.chip, layout.lnc)
    hours = peak and flops / (mfu * peak * layout.world_size) / 3600
    stop, grace_s = StopTime.of(job, mfu), config.checkpoint.grace_s
    return {
        "config": job.config.flat(),
        "choices": outlook.choices,
        "model": workload.shape.to_hf(),
        "parameters": workload.shape.parameter_count,
        "trained_parameters": workload.shape.trained_count,
        "flops_per_token": workload.shape.flops_per_token(config.data.seq_len),
        "layout": asdict(job.layout) | {"dp": layout.dp},
        "memory_bytes": asdict(memory) | {"total": memory.total},
        "pipeline": _pipeline(workload),
        "bubble": layout.bubble,
        "document_mask_bytes": mask_cost(workload),
        "device_bytes": hardware.memory_capacity(layout.chip, layout.lnc),
        "fits": fits,
        "advice": layouts.advice(workload, candidates) if fits is False else None,
        "matrix_instructions": graph_size.matrix_instructions(largest),
        "should_compile": graph_size.should_compile(largest),
        "traffic_bytes_per_token": layouts.traffic_per_token(workload),
        "traffic_by_axis": traffic_by_axis(workload),
        "layouts": [asdict(candidate) for candidate in candidates],
        "checkpoint_bytes": job.checkpoint_bytes,
        "stop": asdict(stop) | {"total_s": stop.total_s, "grace_s": grace_s, "warning": stop.warning(grace_s)},
        "steps_done": job.steps_done,
        "stages": stages,
        "tokens": tokens_left + (saved.tokens if saved else 0),
        "passes": passes,
        "estimate": {
            "mfu": mfu,
            "hours": hours,
            "price": price,
            "cost": hours and price and hours * price * layout.nodes,
        },
        "command": supervisor.command(job, platform, "NODE_FOLDER"),
        "environment": rank_environment(job, platform, os.environ),
    }


def _pipeline(workload: Workload) -> list[dict[str, Any]]:
    """Returns the layers and the memory of each rank of a pipeline."""
    return [
        {"layers": [len(stage.layers) for stage in stages], "memory_bytes": asdict(memory) | {"total": memory.total}}
        for stages, memory in zip(workload.layout.stages(workload.shape), memory_by_stage(workload), strict=True)
    ]


def _gib(size: int) -> str:
    return f"{size / 2**30:.2f} GiB"


def _describe_layouts(items: list[dict[str, Any]]) -> list[str]:
    """Shows the best few, and any that AWS has published. `--json` has them all."""
    lines = ["Layouts that should fit, by whether they should compile and by a rough estimate of their time:"]
    for item in (item for place, item in enumerate(items) if place < _LAYOUTS_SHOWN or item["published_by_aws"]):
        axes = "".join(f"{axis} {item[axis]:<{5 if axis == 'dp' else 3}} " for axis in ("tp", "pp", "cp", "dp"))
        sizes = f"{_gib(item['memory_bytes']):>10}{item['traffic_bytes_per_token'] / 1e6:>9.1f} MB a token"
        time = f"bubble {item['bubble']:>5.1%}  {item['step_s'] / items[0]['step_s']:.2f}x"
        mark = "  (AWS has published this tp and pp)" if item["published_by_aws"] else ""
        if not item["should_compile"]:
            mark += "  (may not compile)"
        lines.append(f"  {axes}recompute {item['recompute']:<10}{sizes}  {time}{mark}")
    return lines


def _describe_memory(plan: Plan) -> list[str]:
    whose = "the pipeline's fullest rank" if len(plan["pipeline"]) > 1 else "each rank"
    lines = [f"Memory for {whose}. Activations, workspace, the update and the total are estimates."]
    lines += [f"  {part:<12}{_gib(size):>12}" for part, size in plan["memory_bytes"].items()]
    if plan["document_mask_bytes"] is not None:
        lines.append(
            f"Of that, data.document_mask takes {_gib(plan['document_mask_bytes'])}, as the flash kernel's bias."
        )
    if len(plan["pipeline"]) > 1:
        lines += ["", f"The pipeline's bubble is {plan['bubble']:.1%} of a step. Its ranks have:"]
        for rank, item in enumerate(plan["pipeline"]):
            layers = " + ".join(map(str, item["layers"]))
            lines.append(f"  {rank:<3}{layers:>8} layers{_gib(item['memory_bytes']['total']):>12}")
    return lines


def _describe_stop(stop: dict[str, Any]) -> str:
    allowed = f"is {stop['grace_s']:g} s" if stop["grace_s"] else "is not known here"
    return f"A stop and its save take an estimated {stop['total_s']:,.0f} s. The grace period {allowed}."


def _describe(job: Job, plan: Plan) -> list[str]:
    workload, layout, estimate = layouts.fullest_workload(job), job.layout, plan["estimate"]
    lines = [layouts.verdict(workload)]
    obstacle = flash_obstacle(workload)
    if obstacle:
        lines.append(f"The flash kernel needs {obstacle}. Without it, attention keeps all its scores.")
    if plan["matrix_instructions"] is not None:
        lines.append(graph_size.describe(graph_size.largest_workload(job)))
    if estimate["hours"] is None:
        lines.append("Time and cost are not known, because this device's peak speed is not.")
    else:
        cost = "Give --price for the cost."
        if estimate["cost"] is not None:
            cost = f"At {estimate['price']:g} for a node-hour, that is an estimated {estimate['cost']:,.0f}."
        lines.append(f"At {estimate['mfu']:.0%} MFU it takes an estimated {estimate['hours']:,.1f} hours. {cost}")
        if workload.config.data.document_mask and layout.device != "neuron":
            lines.append("That takes each sample for one document. With shorter ones, the mask saves time.")
    if plan["steps_done"]:
        lines.append(
            f"It goes on after step {plan['steps_done']}, and the time and the stages are those that are left."
        )
    if plan["choices"]:
        lines.append(plan["choices"])
    lines += ["", *describe_stages(plan["stages"]), ""]
    lines.append("The stage that needs the most memory: " * (len(plan["stages"]) > 1) + workload.describe())
    if layout.kv_copies > 1:
        lines.append(f"Each KV head is held by {layout.kv_copies} ranks.")
    if sent := [f"{size / 1e6:,.2f} MB for {axis}" for axis, size in plan["traffic_by_axis"].items() if size]:
        lines.append(f"For each token, the ranks send an estimated {', '.join(sent)}.")
    lines += ["", *_describe_memory(plan)]
    if plan["layouts"] and plan["fits"] is not None:
        lines += ["", *_describe_layouts(plan["layouts"])]
    passes = ", ".join(f"{count:.2f} passes over {name}" for name, count in (plan["passes"] or {}).items())
    lines += [
        "",
        f"The run takes {plan['tokens']:,} tokens: {passes or 'how many passes is not known without the data'}.",
    ]
    lines.append(f"A checkpoint has {plan['checkpoint_bytes'] / 1e9:,.2f} GB.")
    lines.append(_describe_stop(plan["stop"]))
    variables = [f"{name}={shlex.quote(value)} \\" for name, value in plan["environment"].items()]
    intro = "Ray starts one worker on each node, which runs:" if plan["launcher"] == "ray" else "Each node runs:"
    return [*lines, "", "The config:", to_yaml(job.config), intro, *variables, shlex.join(plan["command"])]
