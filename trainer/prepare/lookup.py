"""Finds a field that the user has named, also a nested one such as page.body or turns.0.content."""

from collections.abc import Iterable
from typing import Any


class NoSuchFieldError(LookupError):
    """Its message reads on from a place."""


def find_field(fields: Iterable[str], key: str) -> str:
    """Returns the field that is meant by the key, or else by its part before the first dot."""
    for wanted in (key, key.partition(".")[0]):
        exact = [field for field in fields if field == wanted]
        alike = exact or [field for field in fields if field.strip().lower() == wanted.lower()]
        if len(alike) == 1:
            return alike[0]
    raise NoSuchFieldError(f"needs one field {key!r}, and has {listed(fields)}.")


def look_up(value: Any, key: str) -> Any:
    """Returns the value that a key leads to, or None if there is a null or an empty list on the way."""
    while key and value is not None:
        if isinstance(value, list) and not value:
            return None
        if not isinstance(value, dict):
            items = value if isinstance(value, list) else []
            value = {str(index): item for index, item in enumerate(items)}
        field = key if key in value else find_field(value, key)
        value = value[field]
        key = key[len(field.strip()) + 1 :]
    return value


def listed(fields: Iterable[str]) -> str:
    return ", ".join(map(repr, fields))[:300] or "none"
