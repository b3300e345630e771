"""Messages for people. Every rank but the first mutes them, so that each appears once."""

import atexit
import contextlib
import os
import re
import sys
from typing import TextIO

_muted = False
# What stands between a colon and an @ in an address, and the values in its query.
_PASSWORD = re.compile(r"(://[^\s/:]*:(?=[^\s\d/]|[^/]*@)|:/*(?=\S*@)).*@")
_CUT_PASSWORD = re.compile(r"(://[^\s/:\[]+:)(?!\d*([\s/'\"),.:?]|$)|\*\*\*@)[^\s']+")  # Cut from its @ by a , or an =.
_QUERY = re.compile(r"(?<=\S)([?&;][\w.-]+=)[^\s&]+")


def set_muted(muted: bool) -> None:
    global _muted
    _muted = muted


def guard_streams() -> None:
    """Keeps a closed stdout or stderr from changing how the process ends."""
    for descriptor, name in enumerate(("stdin", "stdout", "stderr")):
        if getattr(sys, name) is None:  # The next file to be opened would take its place, and get what is printed.
            os.dup2(os.open(os.devnull, os.O_RDWR), descriptor)
            os.set_inheritable(descriptor, True)
            setattr(sys, name, os.fdopen(descriptor, "w" if descriptor else "r"))
    atexit.unregister(_discard_unwritten)
    atexit.register(_discard_unwritten)


def _discard_unwritten() -> None:
    """Python would exit with status 120 if its own last flush failed."""
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        except ValueError:
            pass  # A program has closed it.


def redact(text: str) -> str:
    """Hides the credentials in any address. Errors repeat what was typed, also in the wrong place."""
    text = _PASSWORD.sub(r"\1***@", text)
    text = _CUT_PASSWORD.sub(r"\1***", text)
    return _QUERY.sub(r"\1***", text)


def say(message: str) -> None:
    _write(message, sys.stdout)


def note(message: str) -> None:
    """Prints to stderr, for a command whose stdout a program may be reading."""
    _write(redact(message), sys.stderr)


def warn(message: str) -> None:
    note(f"warning: {message}")


def error(message: str) -> None:
    note(f"error: {message}")


def _write(line: str, stream: TextIO) -> None:
    if _muted:
        return
    # Ctrl-C also ends a `| tee`, and a closed pipe must not cost the last save.
    with contextlib.suppress(OSError):
        encoding = stream.encoding or "utf-8"
        printable = line.encode(encoding, "backslashreplace").decode(encoding)
        stream.write(printable + "\n")
        stream.flush()
