"""Messages for people. Every rank but the first mutes them, so that each appears once."""

import contextlib
import sys
from typing import TextIO

_muted = False


def set_muted(muted: bool) -> None:
    global _muted
    _muted = muted


def say(message: str) -> None:
    _write(message, sys.stdout)


def note(message: str) -> None:
    """Prints to stderr, for a command whose stdout a program may be reading."""
    _write(message, sys.stderr)


def warn(message: str) -> None:
    _write(f"warning: {message}", sys.stderr)


def error(message: str) -> None:
    _write(f"error: {message}", sys.stderr)


def _write(line: str, stream: TextIO) -> None:
    # Ctrl-C also ends a `| tee`, and a closed pipe must not cost the last save.
    with contextlib.suppress(OSError):
        if not _muted:
            encoding = stream.encoding or "utf-8"
            stream.write(line.encode(encoding, "backslashreplace").decode(encoding) + "\n")
            stream.flush()
