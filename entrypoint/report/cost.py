"""The lines of `trainer plan` about time and cost: the answer, and then what it assumes."""

import math
from typing import Any

from entrypoint.planning import prices
from entrypoint.planning.reach import TIME_TO_SPARE
from entrypoint.planning.s3_requests import TOKENS_IN_AN_EXAMPLE
from trainer.job.workload import Workload
from trainer.util.plural import count_of

Estimate = dict[str, Any]  # As `plan --json` prints it.
_KINDS = {prices.ON_DEMAND: "on demand", prices.CAPACITY_BLOCK: "in a Capacity Block"}
_SPEED_SOURCES = {
    "given": "from --mfu.",
    "this_chip": "from this layout and others' published speeds. --mfu sets another.",
    "other_chips": "a rough guess from this layout and other chips' published speeds. --mfu sets another.",
}


def describe_estimate(fullest: Workload, estimate: Estimate, *, steps_done: int, is_for_sagemaker: bool) -> list[str]:
    """`steps_done` is where the plan begins."""
    if estimate["hours"] is None:
        return ["Time and cost are not known, because this device's peak speed is not.", *_indented(_s3(estimate))]

    lines = [f"It takes an estimated {_time_and_cost(estimate)}."]
    if estimate["hours"]:
        details = [_parts(estimate), *_speed(fullest, estimate), *_price(fullest, estimate, is_for_sagemaker)]
        lines += _indented([*details, *_s3(estimate)])
    left = estimate["left"]
    if left["after_step"] > steps_done:
        lines.append(f"The run is at step {left['after_step']:,}. The rest takes an estimated {_time_and_cost(left)}.")
    if estimate["better_layout"]:
        lines.append(_better_layout(estimate["better_layout"]))
    return lines


def describe_deadline(deadline: dict[str, Any], steps_done: int, max_steps: int) -> list[str]:
    """Says how far a job gets that starts now, after `steps_done`."""
    away = f"{deadline['set_by']} is {_time(round(deadline['hours_left'], 2))} away."
    step = deadline["step"]
    if step is None:
        return [away]
    if deadline["finishes"]:
        return [f"{away} If the job starts now, the run is finished by then."]
    if step == steps_done:
        return [f"{away} After compiling, and with the margin for the stop, that leaves time for no step."]
    reached = f"step {step:,} of {max_steps:,}, with {deadline['tokens']:,} tokens"
    lines = [f"{away} If the job starts now, it gets to {reached}."]
    if deadline["settings"]:
        lines.append(
            "  There its learning rate has not decayed to the end. For a model that is finished by then, with "
            f"{TIME_TO_SPARE:.0%} of the time to spare, set {' '.join(deadline['settings'])}"
        )
    return lines


def _time_and_cost(figures: dict[str, Any]) -> str:
    time = _time(figures["hours"])
    return time if figures["cost"] is None else f"{time}, and costs {_dollars(figures['cost'])}"


def _parts(estimate: Estimate) -> str:
    parts = []
    for name, hours in estimate["hours_by_part"].items():
        remark = " (assumed)" if name == "compiling" else ""
        if hours:
            parts.append(f"{name} {_time(hours)}{remark}")
    return f"Time: {', '.join(parts)}."


def _speed(fullest: Workload, estimate: Estimate) -> list[str]:
    lines = [f"Speed: it assumes {estimate['mfu']:.0%} MFU, {_SPEED_SOURCES[estimate['speed_source']]}"]
    if fullest.layout.precision == "fp32" and estimate["speed_source"] != "given":
        lines.append("That is the speed of bf16. In fp32, the steps may take several times as long.")
    if fullest.config.data.document_mask and fullest.layout.device != "neuron":
        lines.append("That takes each sample for one document. With shorter ones, the mask saves time.")
    return lines


def _price(fullest: Workload, estimate: Estimate, is_for_sagemaker: bool) -> list[str]:
    if not estimate["prices"]:
        name = fullest.config.parallel.instance_type or "this host"
        reason = "SageMaker's differs from EC2's, and is not known" if is_for_sagemaker else f"none is known for {name}"
        return [f"Price: {reason}. Give --price for the cost."]

    used, *others = estimate["prices"]
    if used["kind"] == prices.GIVEN:
        return [f"Price: {_hourly(used)} a node-hour, from --price."]
    lines = [f"Price: {_hourly(used)} a node-hour {_KINDS[used['kind']]} ({_origin(used)}). --price sets another."]
    for other in others:
        terms = f"{_hourly(other)} {_KINDS[other['kind']]} ({_origin(other)})"
        lines.append(f"At {terms}, it costs {_dollars(other['cost'])}.")
    for block in (price for price in estimate["prices"] if price["kind"] == prices.CAPACITY_BLOCK):
        days = math.ceil(estimate["hours"] / 24)
        dollars = _dollars(24 * days * fullest.layout.nodes * block["dollars"])
        lines.append(f"A block is paid for in whole days, which makes {dollars} for {count_of(days, 'day')}.")
    return lines


def _s3(estimate: Estimate) -> list[str]:
    s3 = estimate["s3"]
    counts = {"data": s3["data_reads"], "checkpoints": s3["checkpoint_reads"] + s3["checkpoint_writes"]}
    requests = [f"{count:,} requests for {use}" for use, count in counts.items() if count]
    lines = []
    if requests:
        included = "" if estimate["cost"] is None else ", which the cost includes"
        lines.append(f"S3: {_dollars(s3['cost'])} for an estimated {' and '.join(requests)}{included}.")
    if s3["assumes_examples"]:
        lines.append(f"That takes the data for examples of {TOKENS_IN_AN_EXAMPLE} tokens.")
    if s3["copies_data"]:
        lines.append("Each node first copies the data from S3. Its size is not known here, so that is not counted.")
    return lines


def _better_layout(better: dict[str, Any]) -> str:
    saved = _time(better["hours_saved"])
    if better["cost_saved"] is not None:
        saved = f"{_dollars(better['cost_saved'])} and {saved}"
    settings = " ".join(better["settings"])
    return f"Another layout would save an estimated {saved}, which trainer tune can check: {settings}"


def _origin(price: dict[str, Any]) -> str:
    return ", ".join(filter(None, [price["region"], price["date"]]))


def _hourly(price: dict[str, Any]) -> str:
    """Shows cents, and any further digits that the price has."""
    dollars = price["dollars"]
    return f"${dollars:,.2f}" if round(dollars, 2) == dollars else f"${dollars:,g}"


def _dollars(amount: float) -> str:
    if 0 < amount < 0.01:
        return "under $0.01"
    return f"${amount:,.0f}" if amount >= 100 else f"${amount:.2f}"


def _time(hours: float) -> str:
    minutes = 60 * hours
    if not hours or hours >= 1:
        return f"{hours:,.1f} hours"
    return f"{minutes:.0f} minutes" if minutes >= 2 else f"{math.ceil(60 * minutes)} s"


def _indented(lines: list[str]) -> list[str]:
    return [f"  {line}" for line in lines]
