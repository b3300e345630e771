"""Reads each `--vary KEY=V1,V2,...` into a key and its typed values."""

import contextlib
import os
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from entrypoint.sweep.keys import belongs_to_the_job
from trainer.config.lengths import LENGTH_KEYS
from trainer.config.load import load_config
from trainer.config.schema import KEYS, PATHS, SECTIONS
from trainer.config.sources import OVERRIDES, from_mapping
from trainer.config.values import is_null, read_value
from trainer.errors import InputError

_FLAG = "--vary"


@dataclass(frozen=True)
class Choice:
    """One value of a varied key."""

    text: str  # As it was typed.
    value: Any  # With the key's type, so that 1e-3 equals 0.001.


@dataclass(frozen=True)
class Axis:
    """A varied key."""

    key: str
    choices: list[Choice]

    def as_argument(self) -> str:
        return f"{self.key}={','.join(choice.text for choice in self.choices)}"


def read_axes(arguments: Sequence[str], set_keys: Collection[str] = ()) -> list[Axis]:
    """Takes the arguments of `--vary`. `set_keys` are those to which the same command line gives one value."""
    axes: list[Axis] = []
    for argument in arguments:
        axis = _read_axis(argument)
        for earlier in axes:
            if _set_the_same(axis.key, earlier.key):
                also = "" if earlier.key == axis.key else f", once as {earlier.key}"
                raise InputError(f"{_FLAG} names {axis.key} twice{also}. Give all its values in one {_FLAG}.")
        for key in set_keys:
            if _set_the_same(axis.key, key):
                raise InputError(f"{_FLAG} names {axis.key}, but the command line also sets {key}. Remove one.")
        axes.append(axis)
    return axes


def _set_the_same(key: str, other: str) -> bool:
    """Whether one of two keys would replace the other."""
    if key in LENGTH_KEYS and other in LENGTH_KEYS:
        return True
    return key == other or (key == OVERRIDES and other.startswith(f"{OVERRIDES}."))


def _read_axis(argument: str) -> Axis:
    key, equals, listed = argument.partition("=")
    if not equals or ":" in key:
        raise InputError(f"{_FLAG} {argument} is not of the form KEY=V1,V2,..., such as optim.lr=1e-3,3e-3.")
    if key in SECTIONS:
        raise InputError(f"{_FLAG} names {key}, which is a section. Name one of its keys.")
    if key in KEYS and belongs_to_the_job(key):
        raise InputError(f"{key} cannot be varied, because it says how the job runs and not what a run trains.")

    choices: list[Choice] = []
    for text in _split(listed):
        if not text:
            raise InputError(f"{_FLAG} {argument} has an empty value. Put no space after a comma. No value is null.")
        choice = Choice(text, _typed(key, text))
        for earlier in choices:
            if earlier.value == choice.value:
                raise InputError(f"{_FLAG} gives {key} one value twice: {earlier.text} and {text}. Remove one.")
        choices.append(choice)
    return Axis(key, choices)


def _split(listed: str) -> list[str]:
    """Cuts a text at each comma that stands outside brackets and braces."""
    texts = [""]
    depth = 0
    for character in listed:
        if character in "[{":
            depth += 1
        elif character in "]}":
            depth -= 1
        if character == "," and depth <= 0:
            texts.append("")
        else:
            texts[-1] += character
    return [text.strip() for text in texts]


def _typed(key: str, text: str) -> Any:
    """Returns the value that a config would have. A reference stays text, since each run resolves it for itself."""
    settings = from_mapping({key: text}, _FLAG)  # It refuses an unknown key.
    if "${" in text:
        return text
    if key not in KEYS:
        return _typed_override(text)
    value = load_config("default", settings).flat()[key]
    if key not in PATHS or value is None:
        return value
    # A path names its run as it was typed, because the nodes may have other working folders.
    as_typed = read_value(key, settings[0].value, KEYS[key].type)
    return list(map(_tidy_path, as_typed)) if isinstance(as_typed, tuple) else _tidy_path(as_typed)


def _typed_override(text: str) -> Any:
    """The schema has no type for a field of the model's config, so the value's form decides."""
    for kind in (int, float, bool):
        with contextlib.suppress(InputError):
            return read_value(OVERRIDES, text, kind)
    return None if is_null(text) else text


def _tidy_path(path: str) -> str:
    return path.rstrip("/") if "://" in path else os.path.normpath(path)
