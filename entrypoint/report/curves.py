"""Chooses the plots of a status page, and gathers each run's points for them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from entrypoint.report.plot import Curve, Point
from entrypoint.report.standing import short_names
from entrypoint.report.summary import Summary
from trainer.metric_table import METRICS, Metric, Reading, readings

_OF_TRAINING = ("loss", "grad_norm", "lr", "tokens_per_s")
_MAY_SPIKE = ("loss", "val_loss", "val_bits_per_byte", "grad_norm")
_PER_TOKEN = ("loss", "val_loss")


@dataclass
class Chart:
    """One metric of one source or task, or one total."""

    metric: Metric
    subject: str | None
    curves: dict[int, Curve] = field(default_factory=dict)  # By the run's number.
    newest: dict[int, Reading] = field(default_factory=dict)  # Likewise, if the metric is a score.
    ceiling: float = 0.0  # The highest value that the plot must show.

    @property
    def title(self) -> str:
        return f"{self.subject}: {self.metric.title}" if self.subject else self.metric.title


def charts_by_section(runs: Sequence[Summary], per_byte: bool) -> dict[str, list[Chart]]:
    """Returns the charts under their headings. With `per_byte`, bits per byte replace all losses for a token."""
    charts: dict[tuple[str, str | None], Chart] = {}
    for number, run in enumerate(runs):
        for (key, subject), (curve, newest) in _curves_of(run).items():
            chart = charts.setdefault((key, subject), Chart(METRICS[key], subject))
            chart.curves[number] = curve
            if newest:
                chart.newest[number] = newest
            chart.ceiling = max(chart.ceiling, _ceiling(run, curve) if key in _MAY_SPIKE else math.inf)

    shown = [chart for chart in charts.values() if _is_shown(chart, per_byte)]
    subjects = list(dict.fromkeys([None, *(chart.subject for chart in shown)]))
    shown.sort(key=lambda chart: (subjects.index(chart.subject), list(METRICS).index(chart.metric.key)))
    return {
        "Held-out data": [chart for chart in shown if chart.metric.better and chart.metric.per == "source"],
        "Tasks": [chart for chart in shown if chart.metric.per == "task"],
        "Training": [chart for chart in shown if not chart.metric.better],
    }


def _is_shown(chart: Chart, per_byte: bool) -> bool:
    """A source gets one chart for its held-out loss, since the same in bits per byte has the same shape."""
    key = chart.metric.key
    if per_byte:
        return key not in _PER_TOKEN
    return not (chart.subject and key == "val_bits_per_byte")


def _curves_of(run: Summary) -> dict[tuple[str, str | None], tuple[Curve, Reading | None]]:
    """Returns each curve of a run, and its newest score. The key has the metric, and the subject's short name."""
    points: dict[tuple[str, str | None], dict[int, Point]] = {}
    for record in run.metrics:
        for reading in readings(record):
            metric = reading.metric
            if reading.value is None or not (metric.better or metric.key in _OF_TRAINING):
                continue
            by_step = points.setdefault((metric.key, reading.subject), {})
            by_step[record["step"]] = Point(record["step"], reading.value, reading.stderr or 0.0)
            change = reading.change
            if change and change.since_step not in by_step:  # A branch logs no record of its first evaluation.
                by_step[change.since_step] = Point(change.since_step, change.start)

    newest = {(reading.metric.key, reading.subject): reading for reading in run.standing.scores}
    curves: dict[tuple[str, str | None], tuple[Curve, Reading | None]] = {}
    for key in METRICS:
        subjects = [subject for of_metric, subject in points if of_metric == key]
        short = short_names(filter(None, subjects))
        for subject in subjects:
            curve = sorted(points[key, subject].values())
            curves[key, subject and short[subject]] = curve, newest.get((key, subject))
    return curves


def _ceiling(run: Summary, curve: Curve) -> float:
    """Returns the highest value that a plot must show. A spike would press all others into a line at the bottom."""
    values = sorted(point.value for point in curve if not run.is_in_spike(point.step))
    if not values:
        return curve[0].value
    ninth_decile = values[len(values) * 9 // 10]
    usual_range = ninth_decile - values[0]
    return min(values[-1], ninth_decile + 4 * usual_range)
