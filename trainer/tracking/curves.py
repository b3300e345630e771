"""Decides which run on a tracking server holds the steps that stand.

Neither server lets a step be taken back. MLflow cannot delete a metric, and W&B's rewind is a preview that
self-managed servers lack. So when logged steps are discarded, the whole curve goes to a new run there.
"""

import hashlib
import json
from dataclasses import dataclass
from typing import Any

from trainer.config.phases import without_paths
from trainer.config.schema import Config
from trainer.metric_table import Record
from trainer.runs.folder import RunFolder

# Logged steps. Where each start writes the curve anew, a longer one is thinned. TensorBoard shows 1,000 points of it.
WHOLE_CURVE_UP_TO = 10_000
_EVENT = "tracked"
_SECTIONS_THAT_SHAPE_THE_CURVE = ("model", "lora", "data", "optim")
_KEYS_THAT_SHAPE_THE_CURVE = (
    "run.seed",
    "data.path",
    "data.val_path",
    "train.max_steps",
    "train.global_batch_size",
    "train.precision",
)


@dataclass(frozen=True)
class Curve:
    """The steps that one run on a tracking server holds."""

    run_id: str  # The trainer's run, which all of its curves share.
    id: str
    replaces: list[str]  # The ids of earlier curves, which a server may hold.


def begin_curve(config: Config, run: RunFolder, step: int) -> Curve:
    """Returns the curve that a start after `step` continues, and notes it among the run's events."""
    run_id = run.run_id()
    events = run.events()
    rollbacks = max((event["number"] for event in events if event["event"] == "rollback"), default=0)
    settings = _digest(_settings_that_shape_the_curve(config))
    earlier = [event for event in events if event["event"] == _EVENT]
    last = earlier[-1] if earlier else None

    if last is None or last["rollbacks"] != rollbacks:
        curve_id = _id_after(rollbacks, run_id)
    elif last["settings"] != settings and not _ended_at(step, events[events.index(last) :]):
        # The last start's steps after the checkpoint are run again, and now give other numbers.
        curve_id = f"{_id_after(rollbacks, run_id)}-{_digest([last['curve'], step, settings])}"
    else:
        curve_id = last["curve"]
    run.note(_EVENT, step=step, curve=curve_id, rollbacks=rollbacks, settings=settings)

    # The events may have been lost with run.dir, so the ids of earlier rollbacks are worked out too.
    known_ids = {_id_after(count, run_id) for count in range(rollbacks + 1)} | {event["curve"] for event in earlier}
    return Curve(run_id, curve_id, replaces=sorted(known_ids - {curve_id}))


def _id_after(rollbacks: int, run_id: str) -> str:
    return f"{run_id}-r{rollbacks}" if rollbacks else run_id


def _ended_at(step: int, events: list[Record]) -> bool:
    """Whether a start ended in good order at this step, and so logged nothing after it."""
    return any(event["event"] in ("stopped", "finished") and event["step"] == step for event in events)


def _settings_that_shape_the_curve(config: Config) -> dict[str, Any]:
    settings: dict[str, Any] = {"stages": without_paths(config)}
    for key, value in config.select("same_on_nodes").items():  # That leaves out paths, such as that of a cache.
        if key.partition(".")[0] in _SECTIONS_THAT_SHAPE_THE_CURVE:
            settings[key] = value
    values = config.flat()
    return settings | {key: values[key] for key in _KEYS_THAT_SHAPE_THE_CURVE}


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:8]
