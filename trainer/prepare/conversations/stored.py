"""Undoes what storage has done to a value: JSON in a string, Python's notation in a CSV cell, and added nulls."""

import ast
import json
import math
import re
from collections.abc import Iterator
from typing import Any

# A list of numbers does not count, since an answer or a text may well begin with [1].
_LIST_OR_OBJECT = re.compile(r"""\s*(\[\s*(\]|[\[{("']|array\()|\{\s*(\}|["'])|"\s*[\[{])""")
_PYTHON_TOKEN = re.compile(
    r"""(?P<text>'[^'\\]*(?:\\.[^'\\]*)*'|"[^"\\]*(?:\\.[^"\\]*)*")"""
    r"|(?P<open>array\(|\()|(?P<close>,\s*dtype=[^)]*\)|\))|(?P<nan>\bnan\b)|(?P<other>\S)",
    re.DOTALL,
)


def is_null(value: Any) -> bool:
    return value is None or (isinstance(value, float) and math.isnan(value))  # pandas writes NaN for an empty cell.


def is_blank(value: Any) -> bool:
    if isinstance(value, str):
        return not value or value.isspace()
    return not value if isinstance(value, list | dict) else is_null(value)


def holds_structure(value: Any) -> bool:
    """Whether a value is a list or an object, or is text that begins like one."""
    return isinstance(value, list | dict) or (isinstance(value, str) and bool(_LIST_OR_OBJECT.match(value)))


def decoded(value: Any) -> Any:
    """Returns the list or object that a text spells. Any other value stays as it is.

    Raises a ValueError for text that only begins like one.
    """
    while isinstance(value, str) and holds_structure(value):  # JSON is often encoded twice.
        try:
            value = json.loads(value, strict=False)
        except json.JSONDecodeError as error:
            value = _from_python(value, error)
    return value


def without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: without_nulls(item) for name, item in value.items() if not is_null(item)}
    return [without_nulls(item) for item in value] if isinstance(value, list) else value


def _from_python(text: str, json_error: json.JSONDecodeError) -> Any:
    """Reads what pandas and `datasets` write into a CSV cell, with NumPy's arrays, which have no commas."""
    try:
        value = ast.literal_eval("".join(_literal_tokens(text)))
        json.dumps(value)  # A set, or the ... with which NumPy shortens a long array, is no data.
    except (SyntaxError, ValueError, TypeError, IndexError, MemoryError) as error:
        raise ValueError(f"neither JSON ({json_error.msg}) nor a whole list in Python's notation") from error
    return value


def _literal_tokens(text: str) -> Iterator[str]:
    """Yields the tokens of a plain literal: an array or a tuple becomes a list, and gets its commas."""
    closers = []  # What each open parenthesis must end with.
    follows_value = False
    for found in _PYTHON_TOKEN.finditer(text):
        token = found[0]
        if found.lastgroup == "open":
            closers.append("]" if token == "(" else "")
            token = "[" if token == "(" else ""
        elif found.lastgroup == "close":
            token = closers.pop()
        elif found.lastgroup == "nan":
            token = "None"
        if not token:
            continue
        is_text = found.lastgroup == "text"
        if follows_value and (is_text or token in ("{", "[")):
            yield ","
        yield token
        follows_value = is_text or token in ("}", "]")
