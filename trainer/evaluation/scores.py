"""The scores of held-out sources and of tasks, from the model's summed losses."""

import hashlib
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from trainer.data.samples import PackedSamples, Samples
from trainer.evaluation.loss_sums import LossSums
from trainer.metric_table import METRICS, Metric, flat_name
from trainer.tasks.question import picks
from trainer.tasks.task import Task

PARTS = 16  # Each source and task is scored in so many stretches. How those disagree shows the noise of a change.


@dataclass(frozen=True)
class Score:
    """A mean, such as the loss of a token or the accuracy on a question, kept as a sum and a count for each part."""

    metric: Metric
    subject: str | None  # The source or the task. None stands for all held-out sources together.
    data: str  # A digest of what was measured. Only scores with the same metric and data can be compared.
    sums: np.ndarray
    counts: np.ndarray
    stderr: float | None = None

    @property
    def name(self) -> str:
        return flat_name(self.metric.key, self.subject)

    @property
    def value(self) -> float | None:
        total = float(self.sums.sum())
        count = float(self.counts.sum())
        return total / count if count and math.isfinite(total) else None


def lists_each_source(sources: Sequence[Samples]) -> bool:
    """Whether the sources get scores of their own. Those of a single source with no name would repeat the total."""
    return len(sources) > 1 or any(samples.given_name for samples in sources)


def held_out_scores(sources: Sequence[Samples], sums: Sequence[LossSums]) -> list[Score]:
    """Returns the loss of all sources and of each, and the same in bits per byte if their bytes were counted."""
    if not sources:
        return []
    losses = []
    bits = []
    for samples, of_source in zip(sources, sums, strict=True):
        loss = Score(METRICS["val_loss"], samples.name, source_digest(samples), of_source.losses, of_source.tokens)
        losses.append(loss)
        in_bits = of_source.losses / math.log(2)
        bits.append(replace(loss, metric=METRICS["val_bits_per_byte"], sums=in_bits, counts=of_source.text_bytes))

    has_bytes = any(score.counts.any() for score in bits)
    scores = []
    for by_source in [losses, bits] if has_bytes else [losses]:
        scores.append(_together(by_source))
        if lists_each_source(sources):
            scores += by_source
    return scores


def task_scores(task: Task, log_likelihoods: np.ndarray, seq_len: int) -> list[Score]:
    """Takes each request's log-likelihood. Returns the accuracies, and the right answers' bits per byte."""
    by_question: dict[str, list[float]] = {"acc": [], "acc_norm": [], "bits_per_byte": []}
    for question, first_request in zip(task.questions, task.first_requests, strict=False):
        of_choices = log_likelihoods[first_request + np.array(question.request_of_choice)]
        is_sound = np.isfinite(of_choices).all()
        for key, pick in picks(of_choices.tolist(), question.choice_lengths).items():
            by_question[key].append(float(pick in question.answers) if is_sound else math.nan)
        if question.answer_bytes:
            bits = -of_choices[question.answers[0]] / math.log(2)
            by_question["bits_per_byte"].append(bits / question.answer_bytes)

    data = task_digest(task, seq_len)
    return [_mean(METRICS[key], task.name, data, np.array(values)) for key, values in by_question.items()]


def _mean(metric: Metric, task_name: str, data: str, values: np.ndarray) -> Score:
    """Returns the mean over the questions, with the standard error that the harness gives it."""
    has_stderr = len(values) > 1 and np.isfinite(values).all()
    stderr = float(values.std(ddof=1) / math.sqrt(len(values))) if has_stderr else None
    parts = np.array_split(values, PARTS)
    sums = np.array([part.sum() for part in parts])
    counts = np.array([len(part) for part in parts])
    return Score(metric, task_name, data, sums, counts, stderr)


def _together(by_source: list[Score]) -> Score:
    if len(by_source) == 1:  # It keeps the source's digest, and so shares its baseline with that source.
        return replace(by_source[0], subject=None)
    return Score(
        metric=by_source[0].metric,
        subject=None,
        data=_digest(*sorted(score.data for score in by_source)),
        sums=np.sum([score.sums for score in by_source], axis=0),
        counts=np.sum([score.counts for score in by_source], axis=0),
    )


def source_digest(samples: Samples) -> str:
    """Covers all that a source's loss depends on, beside the model. Its path and its name may change."""
    packs = samples.packs.digest if isinstance(samples, PackedSamples) else None
    return _digest(samples.source.fingerprint, samples.indices, samples.seq_len, samples.keeps_documents_apart, packs)


def task_digest(task: Task, seq_len: int) -> str:
    """Covers all that a task's scores depend on, beside the model. The length matters only where it cuts a request."""
    longest_read = min(int(task.request_lengths.max()), seq_len + 1)
    return _digest(task.digest, longest_read)


def _digest(*values: object) -> str:
    return hashlib.sha256(repr(values).encode()).hexdigest()[:16]
