"""Compares each score with its baseline: the first value that the run has measured on the same data."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from trainer.data.samples import Samples
from trainer.evaluation.scores import Score, lists_each_source
from trainer.metric_table import LEAST_NOISE, TASKS, WORSE, Change, Reading, Record, baseline_key
from trainer.tasks.task import Task

# By metric and data: the `step` of the first evaluation, and the `sums` of its parts. A checkpoint's manifest has them.
# `of_base` marks the scores of a base model with its own tokenizer, from before it got new tokens.
Baselines = dict[str, dict[str, Any]]
# Tasks need more. A run may have dozens, with three scores each, and at two chance would name one of them each time.
_STANDARD_ERRORS = {"source": 2, "task": 3}


def with_new_baselines(baselines: Baselines, scores: Sequence[Score], step: int) -> Baselines:
    """Returns the baselines with those scores added that are the first of their kind."""
    measured = [score for score in scores if score.value is not None]
    return {_key(score): {"step": step, "sums": score.sums.tolist()} for score in measured} | baselines


def baselines_of_base(scores: Sequence[Score], step: int) -> Baselines:
    return {key: baseline | {"of_base": True} for key, baseline in with_new_baselines({}, scores, step).items()}


def measured_data(baselines: Baselines) -> set[str]:
    """Returns the digests of the sources and tasks that have a baseline."""
    return {key.partition(" ")[2] for key in baselines}


def first_value(score: Score, baselines: Baselines) -> float:
    """Returns the value of a score's baseline, which must exist."""
    return float(np.sum(baselines[_key(score)]["sums"]) / score.counts.sum())


def evaluation_fields(
    scores: Sequence[Score], sources: Sequence[Samples], tasks: Sequence[Task], baselines: Baselines, step: int
) -> Record:
    """Returns what the record of an evaluated step says of the scores and their changes."""
    fields: Record = {}
    readings = []
    for score in scores:
        change = _change(score, baselines, step)
        reading = Reading(score.metric, score.value, score.subject, score.stderr, change)
        reading.write_into(fields)
        readings.append(reading)
    for task in tasks:
        fields[TASKS][task.name]["count"] = len(task.questions)
    if any(reading.change for reading in readings):
        fields[WORSE] = _names_of_worse(readings, sources)
        fields["worse_count"] = len(fields[WORSE])
    return fields


def _names_of_worse(readings: list[Reading], sources: Sequence[Samples]) -> list[str]:
    names = []
    for reading in readings:
        if reading.is_worse and reading.subject is not None:
            names.append(reading.subject)
        elif reading.is_worse and not lists_each_source(sources):
            names.append(sources[0].name)
    return list(dict.fromkeys(names))


def _key(score: Score) -> str:
    return baseline_key(score.metric.key, score.data)


def _change(score: Score, baselines: Baselines, step: int) -> Change | None:
    baseline = baselines.get(_key(score))
    if not baseline or score.value is None:
        return None
    of_base = baseline.get("of_base", False)
    if baseline["step"] >= step and not of_base:  # This score is the baseline.
        return None
    start = first_value(score, baselines)
    stderr = _stderr_of_mean(score.sums - baseline["sums"], score.counts)
    noise = max(_STANDARD_ERRORS[score.metric.per] * stderr, LEAST_NOISE * abs(start))
    return Change(since_step=baseline["step"], start=start, change=score.value - start, noise=noise, of_base=of_base)


def _stderr_of_mean(sums: np.ndarray, counts: np.ndarray) -> float:
    """Returns the standard error of the mean that these parts make up, by how far each part strays from that mean.

    The parts are differences between two evaluations of the same text. So it adds no noise that some text is harder.
    """
    parts = np.count_nonzero(counts)
    if parts < 2:
        return 0.0
    residuals = sums - counts * sums.sum() / counts.sum()
    variance_of_sum = np.square(residuals).sum() * parts / (parts - 1)
    return math.sqrt(variance_of_sum) / float(counts.sum())
