"""Takes a field's value as text or as a list, or says why it cannot be."""

import datetime
import decimal
import json
from typing import Any

from trainer.chat.conversation import UnusableError
from trainer.prepare.conversations.stored import decoded, holds_structure, is_blank, is_null


def as_text(value: Any, what: str) -> str:
    if isinstance(value, str):
        return value
    if is_null(value):
        return ""
    if isinstance(value, int | float):
        return json.dumps(value)
    if isinstance(value, decimal.Decimal | datetime.date):  # A table's reader may have taken an answer for one.
        return str(value)
    if isinstance(value, list) and all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in value):
        return "".join(part["text"] for part in value)
    raise UnusableError(f"{what} holds something other than text, such as an image, a list or a mapping.")


def with_parts_decoded(value: Any) -> Any:
    """Returns the list of text parts that a CSV cell spells, or else the value. Any other JSON in a text is text."""
    if not (isinstance(value, str) and holds_structure(value)):
        return value
    try:
        parts = decoded(value)
    except ValueError:
        return value
    are_parts = isinstance(parts, list) and parts and all(map(_is_text_part, parts))
    return parts if are_parts else value


def _is_text_part(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") == "text" and isinstance(part.get("text"), str)


def as_structure(value: Any, what: str) -> Any:
    try:
        return decoded(value)
    except ValueError as error:
        raise UnusableError(f"{what} is text that is {error}.") from error


def as_object(value: Any, what: str) -> dict[str, Any]:
    objects = as_objects(value, what)
    if len(objects) > 1:
        raise UnusableError(f"{what} is a list, and must be one object.")
    return objects[0] if objects else {}


def as_objects(value: Any, what: str) -> list[dict[str, Any]]:
    """Returns a list of mappings. One mapping stands for a list of one, and any of them may be stored as text."""
    value = as_structure(value, what)
    if is_blank(value) or value == "null":
        return []
    items = [as_structure(item, what) for item in (value if isinstance(value, list) else [value])]
    if not all(isinstance(item, dict) for item in items):
        raise UnusableError(f"{what} is not a list of objects.")
    return items
