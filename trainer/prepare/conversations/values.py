"""Takes a field's value as text or as a list, or says why it cannot be."""

import datetime
import decimal
import json
from typing import Any

from trainer.chat.conversation import UnusableError
from trainer.prepare.conversations.stored import decoded, is_blank, is_null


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


def as_structure(value: Any, what: str) -> Any:
    try:
        return decoded(value)
    except ValueError as error:
        raise UnusableError(f"{what} is text that is {error}.") from error


def as_objects(value: Any, what: str) -> list[dict[str, Any]]:
    """Returns a list of mappings. One mapping stands for a list of one, and any of them may be stored as text."""
    value = as_structure(value, what)
    if is_blank(value) or value == "null":
        return []
    items = [as_structure(item, what) for item in (value if isinstance(value, list) else [value])]
    if not all(isinstance(item, dict) for item in items):
        raise UnusableError(f"{what} is not a list of objects.")
    return items
