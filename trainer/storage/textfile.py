"""Reads text files however an editor saved them: UTF-8, UTF-16 or UTF-32, with any line ending."""

import io
import json
import re
from pathlib import Path
from typing import IO, Any

from trainer.errors import InputError
from trainer.storage.filekind import refuse_lfs_pointer

_SURROGATE = re.compile("[\ud800-\udfff]")
_ESCAPED_BYTES = 0xDC00  # Python's surrogateescape adds this to a byte that it cannot decode.


def open_text(stream: IO[bytes]) -> io.TextIOWrapper:
    """Decodes a stream. Bytes that are not UTF-8 stay in the text, so that `bad_character` can find their place."""
    buffered = io.BufferedReader(stream)  # type: ignore[type-var]
    return io.TextIOWrapper(buffered, json.detect_encoding(buffered.peek()), errors="surrogateescape")


def bad_character(text: str) -> str | None:
    """Describes the first character that is not valid Unicode, if the text has one."""
    found = None if text.isascii() else _SURROGATE.search(text)
    if not found:
        return None
    byte = ord(found.group()) - _ESCAPED_BYTES
    if 0x80 <= byte <= 0xFF:
        return f"byte 0x{byte:02x} is not UTF-8. Save the file as UTF-8."
    return "the text has half of a surrogate pair, which is no character."


def read_text(path: Path) -> str:
    return _decoded(_read_bytes(path), path)


def _read_bytes(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error


def _decoded(content: bytes, path: Path | str) -> str:
    refuse_lfs_pointer(content, path)
    try:
        text = open_text(io.BytesIO(content)).read()
    except UnicodeError as error:
        raise InputError(f"Cannot read {path}: {error}.") from error
    for number, line in enumerate(text.split("\n"), 1):
        problem = bad_character(line)
        if problem:
            raise InputError(f"{path}, line {number}: {problem}")
    return text


def read_json_object(path: Path) -> dict[str, Any]:
    return parse_json_object(_read_bytes(path), path)


def parse_json_object(stored: bytes, path: Path | str) -> dict[str, Any]:
    try:
        content = json.loads(_decoded(stored, path))
    except json.JSONDecodeError as error:
        raise InputError(f"{path}, line {error.lineno}: not valid JSON ({error.msg}).") from error
    except RecursionError as error:
        raise InputError(f"{path} is nested too deeply to be read.") from error
    except ValueError as error:
        raise InputError(f"{path} holds a number of thousands of digits.") from error
    if not isinstance(content, dict):
        raise InputError(f"{path} must hold a JSON object, but holds a {type(content).__name__}.")
    return content
