"""Exit statuses, and the errors that are shown without a traceback."""

import difflib
import importlib.util
import re
from collections.abc import Iterable
from enum import IntEnum, StrEnum
from typing import NamedTuple


class Status(IntEnum):
    """The exit status of a command."""

    DONE = 0
    FAILED = 1
    BAD_INPUT = 2
    STOPPED = 75  # EX_TEMPFAIL


class Cause(StrEnum):
    """Why a run has failed, where that lies in its settings. A run with other settings may well succeed."""

    DIVERGED = "diverged"
    OUT_OF_MEMORY = "out of memory"


class TrainerError(Exception):
    """A failure whose message says all that is needed."""

    status = Status.FAILED
    retry = False  # Whether an automatic restart may mend it.
    cause: Cause | None = None


class DivergedError(TrainerError):
    """The loss or the weights have gone out of bounds. A restart would take the same steps again."""

    cause = Cause.DIVERGED


class OutOfMemoryError(TrainerError):
    """A rank could not allocate memory."""

    cause = Cause.OUT_OF_MEMORY


class OutageError(TrainerError):
    """Something that the job needs is full, or does not answer."""

    retry = True


class InputError(TrainerError):
    """The config or an input file is wrong."""

    status = Status.BAD_INPUT


class StoppedError(Exception):
    """A stop has ended a start, or a wait for data. All ranks raise it together, and it is no failure."""


def is_lost_connection(error: BaseException) -> bool:
    """Whether torch.distributed has raised this because a peer, or the store's node, is gone."""
    by_class = type(error).__name__ in ("DistNetworkError", "DistStoreError")
    return by_class or bool(re.search(r"gloo/transport.*(Connection (closed|reset|refused)|Broken pipe)", str(error)))


def nearest(found: str, choices: Iterable[str]) -> str:
    """Returns a sentence that offers the valid choice closest to what was found, or "" if none is close."""
    best = max(choices, key=lambda choice: _likeness(found, choice), default="")
    return f"Did you mean {best}?" if _likeness(found, best).is_close else ""


class _Likeness(NamedTuple):
    """Sorts any choice that is close above all that are not."""

    is_close: bool
    ratio: float


def _likeness(found: str, choice: str) -> _Likeness:
    found = found.lower()
    ratio = difflib.SequenceMatcher(None, found, choice).ratio()
    if "." not in choice:
        return _Likeness(ratio >= 0.7, ratio)
    if re.match(r"[^.]*\d", choice):  # In llama3.1-8b, the dot begins no section.
        return _Likeness(ratio >= 0.8, ratio)

    # Keys share their sections' names, so their last parts decide.
    found_section, _, found_leaf = found.rpartition(".")
    section, _, leaf = choice.rpartition(".")
    leaf_ratio = difflib.SequenceMatcher(None, found_leaf, leaf).ratio()
    if section != found_section:
        return _Likeness(leaf_ratio >= 0.85, ratio)
    shares_a_word = not set(found_leaf.split("_")).isdisjoint(leaf.split("_"))
    return _Likeness(leaf_ratio >= 0.6 or shares_a_word, ratio)


def hint(found: str, choices: Iterable[str]) -> str:
    """Returns `nearest` with a space before it, to follow another sentence."""
    return f" {nearest(found, choices)}".rstrip()


def require_extra(module: str, extra: str, feature: str) -> None:
    """Refuses a feature whose optional package is not installed."""
    if importlib.util.find_spec(module) is None:
        raise InputError(f"{feature} needs {module}. Install the project with its extra: pip install '.[{extra}]'")
