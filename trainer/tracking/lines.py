"""A record as lines of the console, and the patterns that find its metrics in those lines, as SageMaker does."""

import re
from collections.abc import Iterable, Sequence

from trainer.metric_table import METRICS, SCORES, WORSE, Change, Metric, Reading, Record, flat_name, readings

_NUMBER = "([-+]?[0-9][0-9.e+-]*)"
_HEADINGS = {"source": "Source", "task": "Task"}
_TRAINING_LOSSES = "Training loss by source:"


def step_line(record: Record) -> str:
    """Returns a step's totals as `name=value` pairs. Programs find this line by its first word."""
    pairs = [f"step={record['step']}"]
    for reading in readings(record):
        metric = reading.metric
        is_empty_count = metric.key == "tokens" and record["step"] == 0
        if reading.subject is not None or not metric.title or is_empty_count:
            continue
        pairs.append(f"{metric.key}={format_value(reading)}")
        if reading.change:
            pairs.append(f"{metric.key}_change={reading.change.change:+{metric.format}}")
    return " ".join(pairs)


def detail_lines(record: Record) -> list[str]:
    """Returns a line with the sources' training losses, and a line of scores for each held-out source and task."""
    training_losses = []
    scores: dict[str, list[Reading]] = {}
    for reading in readings(record):
        if reading.subject is None:
            continue
        if reading.metric.better:
            scores.setdefault(_heading(reading.metric, reading.subject), []).append(reading)
        else:
            training_losses.append(f"{reading.subject}={format_value(reading)}")

    lines = [f"  {_TRAINING_LOSSES} {' '.join(training_losses)}"] if training_losses else []
    for heading, of_subject in scores.items():
        pairs = " ".join(f"{reading.metric.key}={format_score(reading)}" for reading in of_subject)
        earliest = earliest_change(of_subject)
        lines.append(f"  {heading} {pairs}" + (f" since {earliest.origin}" if earliest else ""))
    return lines


def warning_of(record: Record) -> str | None:
    """Names the sources and tasks that have become worse, if there are any."""
    earliest = earliest_change(reading for reading in readings(record) if reading.is_worse)
    if not (record.get(WORSE) and earliest):
        return None
    has_not_trained = earliest.since_step == record.get("step")
    if earliest.of_base and has_not_trained:  # New tokens always begin worse than the old ones, so that is no news.
        return None
    return f"Worse {earliest.than}, by more than the noise: {', '.join(record[WORSE])}."


def earliest_change(scores: Iterable[Reading]) -> Change | None:
    """Returns the change that goes furthest back, among those of these scores."""
    changes = [reading.change for reading in scores if reading.change]
    return min(changes, key=lambda change: (change.since_step, not change.of_base), default=None)


def format_value(reading: Reading) -> str:
    return "nan" if reading.value is None else format(reading.value, reading.metric.format)


def format_score(reading: Reading) -> str:
    """Returns a value with its standard error and its change, where those are known, as in 0.41+/-0.02 (+0.05)."""
    spec = reading.metric.format
    text = format_value(reading)
    if reading.stderr is not None:
        text += f"+/-{reading.stderr:{spec}}"
    if reading.change:
        text += f" ({reading.change.change:+{spec}})"
    return text


def metric_patterns(trained: Sequence[str], held_out: Sequence[str], tasks: Sequence[str]) -> dict[str, str]:
    """Returns a regular expression for each metric of a run with these sources and tasks, by its flat name.

    The most telling come first, for a platform that takes only some: the totals, the scores, the training losses, and
    then the changes of the scores.
    """
    totals = {}
    for metric in METRICS.values():
        if metric.title and metric.per != "task":
            totals[metric.key] = f"step=.* {metric.key}={_NUMBER}"
        if metric.better and metric.per != "task":
            totals[f"{metric.key}_change"] = f"step=.* {metric.key}_change={_NUMBER}"

    scores = {}
    changes = {}
    for metric in SCORES:
        for subject in tasks if metric.per == "task" else held_out:
            before_value = f"{re.escape(_heading(metric, subject))}.* {metric.key}="
            scores[flat_name(metric.key, subject)] = f"{before_value}([0-9.]+)"
            changes[flat_name(f"{metric.key}_change", subject)] = rf"{before_value}\S+ \({_NUMBER}\)"
    losses = {flat_name("loss", name): f"{_TRAINING_LOSSES}.* {re.escape(name)}={_NUMBER}" for name in trained}
    return totals | scores | losses | changes


def _heading(metric: Metric, subject: str) -> str:
    return f"{_HEADINGS[metric.per]} {subject}:"
