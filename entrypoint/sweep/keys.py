"""Which keys a sweep may vary, and which must stay the same from one of its commands to the next."""

from collections.abc import Collection, Mapping
from fnmatch import fnmatchcase
from typing import Any

SEED = "run.seed"
# They say where a job runs and how it is looked after, and not what it trains.
_OF_THE_JOB = (
    "mode",
    "run.*",
    "checkpoint.*",
    "precompile.*",
    "log.*",
    "data.cache",
    "eval.every_steps",
    "train.stop_after_steps",
    "train.profile_steps",
    "parallel.device",
    "parallel.instance_type",
    "parallel.nodes",
    "parallel.procs_per_node",
    "parallel.*_timeout_s",
)
_NOT_OF_THE_JOB = (SEED, "checkpoint.resume")
# They change a run's speed and memory, and its numbers only by rounding.
_OF_THE_SPEED = (
    "parallel.*",
    "data.fetch",
    "train.micro_batch_size",
    "train.recompute",
    "train.compile",
    "train.subgraphs",
)


def belongs_to_the_job(key: str) -> bool:
    return _matches(key, _OF_THE_JOB) and key not in _NOT_OF_THE_JOB


def changes_the_result(key: str) -> bool:
    return not (belongs_to_the_job(key) or _matches(key, _OF_THE_SPEED))


def deciding_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Returns those of a run's settings on which its result depends."""
    deciding = {key: value for key, value in settings.items() if changes_the_result(key)}
    if deciding.get("checkpoint.resume") == "never":  # It begins the same run as auto, and a restart turns it to that.
        deciding["checkpoint.resume"] = "auto"
    return deciding


def changed_keys(before: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    """Returns the keys whose values differ. That another release has a further key is no difference."""
    return [key for key in before if key in now and before[key] != now[key]]


def _matches(key: str, patterns: Collection[str]) -> bool:
    return any(fnmatchcase(key, pattern) for pattern in patterns)
