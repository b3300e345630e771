"""Every metric that a run logs, and where it stands in a record of metrics.jsonl.

The console, the trackers, SageMaker's patterns, `status` and `checkpoint.keep_best` all follow this table.
"""

from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any, Literal

Record = dict[str, Any]
TASKS = "tasks"
WORSE = "worse"  # A record's list of the sources and tasks that have become worse.
EVALUATION_KEYS = ("val_loss", TASKS)  # The record of an evaluated step has one of these, or both.
# As a share of a score. The rounding of another layout, or a few more steps, can move a score by about this much.
LEAST_NOISE = 0.005
CHANGES = "changes"
MEASURED_ON = "measured_on"  # `trainer eval` gives a digest of each score's data, under the score's flat name.
_OF = "_of/"  # In a flat name, it stands between a metric and its source or task.


@dataclass(frozen=True)
class Metric:
    key: str
    title: str = ""  # What reports call it. A metric with no title is left to the trackers.
    unit: str = ""
    format: str = ".4f"
    per: Literal["step", "source", "task"] = "step"  # A metric of sources also has a value over all of them.
    better: Literal["lower", "higher"] | None = None  # Only the scores of an evaluation have a direction.

    def gain(self, difference: float) -> float:
        """Turns a difference between two scores into one that is positive for an improvement."""
        return -difference if self.better == "lower" else difference


_TABLE = [
    Metric("loss", "Training loss", "nats per token", per="source"),
    Metric("grad_norm", "Gradient norm", "norm before clipping"),
    Metric("lr", "Learning rate", "learning rate", format=".3e"),
    Metric("tokens", "Tokens", "tokens", format="d"),
    Metric("tokens_per_s", "Speed", "tokens per second", format=".0f"),
    Metric("mfu", "MFU", "share of the peak speed"),
    Metric("val_loss", "Validation loss", "nats per token", per="source", better="lower"),
    Metric("val_bits_per_byte", "Bits per byte", "bits per byte", per="source", better="lower"),
    Metric("acc", "Accuracy", "share of the questions", per="task", better="higher"),
    Metric("acc_norm", "Normalised accuracy", "share of the questions", per="task", better="higher"),
    Metric("bits_per_byte", "Right answer's bits per byte", "bits per byte", per="task", better="lower"),
    Metric("worse_count", "Sources and tasks that have become worse", format="d"),
    Metric("best_step", "Best checkpoint", format="d"),
    Metric("data_wait_s"),
    Metric("host_s"),
    Metric("eval_s"),
    Metric("save_s"),
    Metric("peak_memory_bytes"),
    Metric("skipped"),
]
METRICS = {metric.key: metric for metric in _TABLE}
SCORES = [metric for metric in _TABLE if metric.better]
_NOT_AT_STEP_0 = ("loss", "grad_norm", "lr")  # Step 0 is an evaluation, and its record only holds their places.


@dataclass(frozen=True)
class Change:
    """How far a score has moved since the run first measured it. The fields are the keys of the stored JSON."""

    since_step: int
    start: float  # The score at that step.
    change: float
    noise: float  # A smaller change may be chance.
    of_base: bool = False  # `start` is the base model's, with its own tokenizer. It is stored only where it is true.

    @property
    def origin(self) -> str:
        """What the score is compared with, in words."""
        return "the base model" if self.of_base else f"step {self.since_step:,}"

    @property
    def than(self) -> str:
        return f"than {self.origin}" if self.of_base else f"than at {self.origin}"

    def to_json(self) -> dict[str, Any]:
        fields = asdict(self)
        if not self.of_base:
            del fields["of_base"]
        return fields


@dataclass(frozen=True)
class Reading:
    """One metric's value at one step."""

    metric: Metric
    value: float | None  # None stands for a value that is not finite, which JSON cannot hold.
    subject: str | None = None  # The source or the task, if the value is about one.
    stderr: float | None = None
    change: Change | None = None

    @property
    def name(self) -> str:
        return flat_name(self.metric.key, self.subject)

    @property
    def is_worse(self) -> bool:
        return self.change is not None and self.metric.gain(self.change.change) < -self.change.noise

    @property
    def is_better(self) -> bool:
        return self.change is not None and self.metric.gain(self.change.change) > self.change.noise

    def write_into(self, record: Record) -> None:
        key = self.metric.key
        if self.subject is None:
            record[key] = self.value
        elif self.metric.per == "task":
            scores = record.setdefault(TASKS, {}).setdefault(self.subject, {})
            scores |= {key: self.value, f"{key}_stderr": self.stderr}
        else:
            record.setdefault(f"{key}_by_source", {})[self.subject] = self.value
        if self.change:
            record.setdefault(CHANGES, {})[self.name] = self.change.to_json()


def flat_name(key: str, subject: str | None) -> str:
    """Returns the name by which trackers and `checkpoint.keep_best` know a value, such as `val_loss_of/thai`."""
    if subject is None:
        return key
    without_scheme = subject.rpartition("://")[2].strip("/")
    return f"{key}{_OF}{without_scheme}"


def baseline_key(key: str, data: str) -> str:
    """Returns the name under which a manifest has the baseline of a metric, on the data with this digest."""
    return f"{key} {data}"


def score_named(name: str) -> Metric | None:
    """Returns the metric in a flat name, if that is a score."""
    key, _, _ = name.partition(_OF)
    return next((metric for metric in SCORES if metric.key == key), None)


def is_evaluation(record: Record) -> bool:
    return any(key in record for key in EVALUATION_KEYS)


def readings(record: Record) -> Iterator[Reading]:
    """Yields a record's values, in the order of the table."""
    changes = {name: Change(**fields) for name, fields in record.get(CHANGES, {}).items()}
    for metric in _TABLE:
        key = metric.key
        if record.get("step") == 0 and key in _NOT_AT_STEP_0:
            continue
        if metric.per == "task":
            for task, scores in record.get(TASKS, {}).items():
                yield Reading(metric, scores[key], task, scores[f"{key}_stderr"], changes.get(flat_name(key, task)))
        elif key in record:
            yield Reading(metric, record[key], change=changes.get(key))
            for source, value in record.get(f"{key}_by_source", {}).items():
                yield Reading(metric, value, source, change=changes.get(flat_name(key, source)))


def scalars(record: Record) -> dict[str, float]:
    """Returns a record's numbers under flat names, with their standard errors and their changes."""
    flat: dict[str, float | None] = {}
    for reading in readings(record):
        key = reading.metric.key
        flat[reading.name] = reading.value
        flat[flat_name(f"{key}_stderr", reading.subject)] = reading.stderr
        if reading.change:
            flat[flat_name(f"{key}_change", reading.subject)] = reading.change.change
    return {name: float(value) for name, value in flat.items() if value is not None}
