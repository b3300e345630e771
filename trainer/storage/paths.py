"""Paths as users type them."""

import os
from pathlib import Path

from trainer.errors import InputError

_LONGEST_NAME = 255


def expand_home(text: str) -> Path:
    """Expands `~` as a shell does, which leaves that of an unknown user as it is. Refuses what can be no path."""
    if "\0" in text:
        raise InputError(f"{text!r} holds a zero byte. In YAML's double quotes a backslash begins an escape.")
    try:
        longest = max(map(len, os.fsencode(text).split(b"/")))
    except UnicodeError as error:
        raise InputError(f"{text!r} is no path: it holds half of a character.") from error
    if longest > _LONGEST_NAME:
        raise InputError(f"{text!r} is no path: a file's name has at most {_LONGEST_NAME} bytes.")
    return Path(os.path.expanduser(text))  # noqa: PTH111
