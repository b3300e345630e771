"""A job's time and cost, as `plan --json` prints them under `estimate`. What cannot be known is None."""

from dataclasses import asdict, replace
from typing import Any

from entrypoint.planning.better_layout import better_layout
from entrypoint.planning.prices import Price
from entrypoint.planning.s3_requests import S3Requests
from entrypoint.planning.speeds import speeds_of
from entrypoint.planning.timeline import Timeline
from trainer.checkpoint.start_point import StartPoint

# A smaller saving is not worth a trial of another layout.
_LEAST_DOLLARS_SAVED = 100
_LEAST_HOURS_SAVED = 1  # Where the nodes have no price.


def estimate(timeline: Timeline, next_start: StartPoint, prices: list[Price]) -> dict[str, Any]:
    """`next_start` may lie after the timeline's own start. `prices` begins with the one to use."""
    price = prices[0] if prices else None
    requests = S3Requests.of(timeline)
    rest = replace(timeline, point=next_start)
    return {
        "mfu": timeline.assumed_mfu(),
        "speed_source": _speed_source(timeline),
        "hours": _hours(timeline),
        "hours_by_part": _hours_by_part(timeline),
        "price": price.dollars if price else None,
        "cost": _dollars(timeline, price),
        "prices": [asdict(each) | {"cost": _dollars(timeline, each)} for each in prices],
        "s3": asdict(requests) | {"cost": requests.dollars},
        "left": {"after_step": next_start.step, "hours": _hours(rest), "cost": _dollars(rest, price)},
        "better_layout": _saving(rest, price),
    }


def _speed_source(timeline: Timeline) -> str | None:
    if not timeline.peak_flops:
        return None
    if timeline.mfu:
        return "given"
    return "this_chip" if speeds_of(timeline.job.layout).is_fitted else "other_chips"


def _hours(timeline: Timeline) -> float | None:
    return timeline.duration().hours if timeline.peak_flops else None


def _hours_by_part(timeline: Timeline) -> dict[str, float] | None:
    if not timeline.peak_flops:
        return None
    return {name.removesuffix("_s"): seconds / 3600 for name, seconds in asdict(timeline.duration()).items()}


def _dollars(timeline: Timeline, price: Price | None) -> float | None:
    """Returns the cost of the nodes and of the requests to S3."""
    hours = _hours(timeline)
    if hours is None or price is None:
        return None
    return hours * timeline.job.layout.nodes * price.dollars + S3Requests.of(timeline).dollars


def _saving(timeline: Timeline, price: Price | None) -> dict[str, Any] | None:
    """Returns what a better layout would save, if that is worth the change."""
    better = better_layout(timeline)
    if not better:
        return None
    hours_saved = timeline.duration().hours - better.timeline.duration().hours
    dollars_before = _dollars(timeline, price)
    dollars_after = _dollars(better.timeline, price)
    if price and price.dollars and dollars_before and dollars_after:
        dollars_saved = dollars_before - dollars_after
        is_worth_it = dollars_saved >= _LEAST_DOLLARS_SAVED
    else:
        dollars_saved = None
        is_worth_it = hours_saved >= _LEAST_HOURS_SAVED
    if not is_worth_it:
        return None
    settings = [f"{key}={value}" for key, value in better.settings.items()]
    return {"settings": settings, "hours_saved": hours_saved, "cost_saved": dollars_saved}
