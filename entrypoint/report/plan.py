"""What `trainer plan` prints for a person: the answer first, then the details, and the command last."""

import shlex
from typing import Any

from entrypoint.planning import graph_size, layouts
from entrypoint.report.cost import describe_deadline, describe_estimate
from trainer.config.load import to_yaml
from trainer.job import Job
from trainer.job.attention import flash_obstacle
from trainer.job.workload import Workload
from trainer.util.plural import count_of

Plan = dict[str, Any]  # As `plan --json` prints it.
_LAYOUTS_SHOWN = 8


def describe_plan(job: Job, plan: Plan, is_for_sagemaker: bool) -> str:
    fullest = layouts.fullest_workload(job)
    paragraphs = [
        _answer(job, fullest, plan, is_for_sagemaker),
        _phases(plan["stages"]),
        _workload(fullest, plan),
        _memory(plan),
        _pipeline(plan),
        _layouts(plan),
        _totals(plan),
        _launch(job, plan),
    ]
    return "\n\n".join("\n".join(lines) for lines in paragraphs if lines)


def _answer(job: Job, fullest: Workload, plan: Plan, is_for_sagemaker: bool) -> list[str]:
    """Says whether the job should fit and compile, how long it takes, and what it costs."""
    lines = [layouts.verdict(fullest)]
    obstacle = flash_obstacle(fullest)
    if obstacle:
        lines.append(f"The flash kernel needs {obstacle}. Without it, attention keeps all its scores.")
    if plan["matrix_instructions"] is not None:
        lines.append(graph_size.describe(graph_size.largest_workload(job)))
    steps_done = plan["steps_done"]
    lines += describe_estimate(fullest, plan["estimate"], steps_done=steps_done, is_for_sagemaker=is_for_sagemaker)
    if plan["deadline"]:
        lines += describe_deadline(plan["deadline"], plan["estimate"]["left"]["after_step"], job.config.train.max_steps)
    lines += _evaluation(fullest, plan["evaluation"])
    if steps_done:
        lines.append(f"It goes on after step {steps_done}, and the time and the stages are those that are left.")
    if job.has_grown:
        lines.append(f"The vocabulary has grown to {job.shape.vocab_size:,} ids, for the data's new tokens.")
    if plan["choices"]:
        lines.append(plan["choices"])
    return lines


def _evaluation(fullest: Workload, evaluation: dict[str, Any]) -> list[str]:
    if not evaluation["evaluations"]:
        return []
    evaluations = count_of(evaluation["evaluations"], "evaluation")
    lines = [f"Its {evaluations} will take an estimated {evaluation['share']:.1%} of the run's time."]
    if evaluation["not_counted"]:
        lines.append(f"That leaves out what is not on this machine: {', '.join(evaluation['not_counted'])}.")
    if fullest.config.eval.tasks and not fullest.packs_requests and fullest.layout.kind.has_document_mask:
        lines.append("Each choice of a task takes a whole sample. With data.document_mask=true, choices share samples.")
    return lines


def _phases(phases: list[dict[str, Any]]) -> list[str]:
    lines = [f"  {'Steps':<20}{'Batch':>7}{'Length':>8}{'Tokens':>19}{'GiB':>8}  Rate: first, peak, last"]
    for phase in phases:
        steps = f"{phase['after_step'] + 1} to {phase['last_step']}"
        sizes = f"{phase['global_batch_size']:>7}{phase['seq_len']:>8}{phase['tokens']:>19,}"
        gib = phase["memory_bytes"] / 2**30
        rates = ", ".join(f"{lr:.3g}" for lr in phase["lr"].values())
        remark = "  (will not fit)" if phase["fits"] is False else ""
        lines.append(f"  {steps:<20}{sizes}{gib:>8.2f}  {rates}{remark}")
        lines += [f"      {passes}" for passes in _passes(phase["passes"])]
    return lines


def _workload(fullest: Workload, plan: Plan) -> list[str]:
    label = "The stage that needs the most memory: " if len(plan["stages"]) > 1 else ""
    lines = [label + fullest.describe()]
    if fullest.layout.kv_copies > 1:
        lines.append(f"Each KV head is held by {fullest.layout.kv_copies} ranks.")
    if fullest.padded_heads:
        heads = fullest.shape.num_attention_heads
        lines.append(
            f"tp {fullest.layout.tp} pads the {heads} query heads to {heads + fullest.padded_heads}, "
            f"which adds {plan['padding_cost']:.1%} to the compute."
        )
    if plan["muon"]:
        added = plan["muon"]["added_flops"]
        workspace = _gib(plan["muon"]["workspace_bytes"])
        lines.append(f"Muon adds {added:.1%} to the compute. Its workspace is an estimated {workspace}.")
    sent = [f"{size / 1e6:,.2f} MB for {axis}" for axis, size in plan["traffic_by_axis"].items() if size]
    if sent:
        lines.append(f"For each token, the ranks send an estimated {', '.join(sent)}.")
    return lines


def _memory(plan: Plan) -> list[str]:
    whose = "the pipeline's fullest rank" if len(plan["pipeline"]) > 1 else "each rank"
    lines = [f"Memory for {whose}. Activations, workspace, the update and the total are estimates."]
    lines += [f"  {part:<12}{_gib(size):>12}" for part, size in plan["memory_bytes"].items()]
    mask_bytes = plan["document_mask_bytes"]
    if mask_bytes is not None:
        lines.append(f"Of that, data.document_mask takes {_gib(mask_bytes)}, as the flash kernel's bias.")
    return lines


def _pipeline(plan: Plan) -> list[str]:
    if len(plan["pipeline"]) == 1:
        return []
    lines = [f"The pipeline's bubble is {plan['bubble']:.1%} of a step. Its ranks have:"]
    for number, rank in enumerate(plan["pipeline"]):
        layers = " + ".join(map(str, rank["layers"]))
        lines.append(f"  {number:<3}{layers:>8} layers{_gib(rank['memory_bytes']['total']):>12}")
    return lines


def _layouts(plan: Plan) -> list[str]:
    """Shows the best few, and any that AWS has published. `--json` has them all."""
    candidates = plan["layouts"]
    if not candidates or plan["fits"] is None:
        return []
    lines = ["Layouts that should fit, best first. The last figure is a rough estimate of their relative time:"]
    for place, candidate in enumerate(candidates):
        if place < _LAYOUTS_SHOWN or candidate["published_by_aws"]:
            lines.append(_layout(candidate, best_step_s=candidates[0]["step_s"]))
    return lines


def _layout(candidate: dict[str, Any], best_step_s: float) -> str:
    axes = "tp {tp:<3} pp {pp:<3} cp {cp:<3} dp {dp:<5}".format_map(candidate)
    sizes = f"{_gib(candidate['memory_bytes']):>10}{candidate['traffic_bytes_per_token'] / 1e6:>9.1f} MB a token"
    time = f"bubble {candidate['bubble']:>5.1%}  {candidate['step_s'] / best_step_s:.2f}x"
    line = f"  {axes} recompute {candidate['recompute']:<10}{sizes}  {time}"
    if candidate["published_by_aws"]:
        line += "  (AWS has published this tp and pp)"
    if candidate["padded_heads"]:
        line += f"  (pads {candidate['padded_heads']} heads)"
    if candidate["attends_on_one_core"]:
        line += "  (an odd number of heads on a rank: unconfirmed)"
    if not candidate["should_compile"]:
        line += "  (may not compile)"
    return line


def _totals(plan: Plan) -> list[str]:
    passes = ", ".join(_passes(plan["passes"])) or "how many passes is not known without the data"
    stop = plan["stop"]
    grace = f"is {stop['grace_s']:g} s" if stop["grace_s"] else "is not known here"
    return [
        f"The run takes {plan['tokens']:,} tokens: {passes}.",
        f"A checkpoint has {plan['checkpoint_bytes'] / 1e9:,.2f} GB.",
        f"A stop and its save take an estimated {stop['total_s']:,.0f} s. The grace period {grace}.",
    ]


def _launch(job: Job, plan: Plan) -> list[str]:
    intro = "Ray starts one worker on each node, which runs:" if plan["launcher"] == "ray" else "Each node runs:"
    variables = [f"{name}={shlex.quote(value)} \\" for name, value in plan["environment"].items()]
    return ["The config:", to_yaml(job.config), intro, *variables, shlex.join(plan["command"])]


def _passes(by_source: dict[str, float] | None) -> list[str]:
    return [f"{count:.2f} passes over {name}" for name, count in (by_source or {}).items()]


def _gib(size: int) -> str:
    return f"{size / 2**30:.2f} GiB"
