"""Reads a date and time with its zone, such as `2030-01-31T11:00Z`."""

import contextlib
import re
from datetime import UTC, datetime
from typing import Any, NewType

import yaml

from trainer.errors import InputError

Moment = NewType("Moment", str)  # In ISO 8601, with an offset. It stays text, so that a config can be stored as JSON.

_EXAMPLE = "2030-01-31T11:00Z"
_NAME_OF_UTC = re.compile(r" ?(UTC|GMT|Z)$", re.IGNORECASE)
_DATE_AND_TIME = re.compile(r"\d{4}-?\d\d?-?\d\d?[Tt ]")


def read_moment(name: str, value: Any) -> Moment:
    """Refuses a time with no zone, since a container's zone is seldom its user's."""
    text = _NAME_OF_UTC.sub("Z", str(value).strip())
    moment = _parsed(text) if _DATE_AND_TIME.match(text) else None
    if moment is None:
        raise InputError(f"{name} is {value!r}, but must be a date and a time with its zone, such as {_EXAMPLE}.")
    if moment.tzinfo is None:
        raise InputError(
            f"{name} is {value!r}, which has no time zone. Write {moment.isoformat()}Z for UTC, or give the offset, "
            f"as in {moment.isoformat()}-08:00."
        )
    return Moment(moment.isoformat())


def moment_at(unix_time: float) -> Moment:
    return Moment(datetime.fromtimestamp(int(unix_time), UTC).isoformat())


def unix_time_of(moment: Moment) -> float:
    return datetime.fromisoformat(moment).timestamp()


def _parsed(text: str) -> datetime | None:
    """Takes ISO 8601, and YAML's looser timestamps, such as `2030-1-31 3:00:00 -8`."""
    with contextlib.suppress(ValueError):
        return datetime.fromisoformat(text)
    with contextlib.suppress(ValueError, yaml.YAMLError):
        guessed = yaml.safe_load(text)
        return guessed if isinstance(guessed, datetime) else None
    return None
