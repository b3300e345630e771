"""Finds the messages in a field, however its list is laid out. Each is still a mapping, as a file would hold it."""

import re
from typing import Any

from trainer.chat.conversation import UnusableError
from trainer.prepare.conversations import forms
from trainer.prepare.conversations.message_keys import CALL_KEYS, CONTENT_KEYS, role_of
from trainer.prepare.conversations.stored import holds_structure, is_blank
from trainer.prepare.conversations.values import as_objects, as_structure, as_text

StoredMessages = list[dict[str, Any]]
_BEGINS_AS_MESSAGES = re.compile(r"""\s*\[\s*\{\s*["'](role|content)["']\s*:""")


def stored_messages(value: Any, field: str) -> StoredMessages:
    what = f"its {field}"
    value = as_structure(value, what)
    if not isinstance(value, list | dict):
        raise UnusableError(f"{what} is not a list of messages.")
    if isinstance(value, dict) and all(isinstance(column, list) for column in value.values()):
        return _from_columns(value, what)
    if isinstance(value, list) and _are_bare_texts(value):  # As in LIMA.
        return [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(value)]
    return [message for item in as_objects(value, what) for message in _unpaired(item)]


def messages_in(value: Any, field: str) -> StoredMessages:
    """Returns the messages that a prompt or an answer holds. It returns none for text, which may be any other JSON."""
    if not holds_structure(value):
        return []
    try:
        items = as_objects(value, f"its {field}")
    except UnusableError:
        if isinstance(value, str) and _BEGINS_AS_MESSAGES.match(value):
            raise
        return []
    if isinstance(value, str):
        are_messages = all(role_of(item) and item.keys() & {*CONTENT_KEYS, *CALL_KEYS} for item in items)
    else:
        are_messages = all("role" in item or "from" in item for item in items)
    return items if are_messages else []


def shows_merged_schema(items: StoredMessages) -> bool:
    """Whether a question has the keys that only an answer needs. A table gives them to all messages, as nulls."""
    questions = [item for item in items if role_of(item) == "user"]
    parts = [part for item in questions if isinstance(item.get("content"), list) for part in item["content"]]
    has_null_in_part = any(isinstance(part, dict) and None in part.values() for part in parts)
    return has_null_in_part or any(key in item for item in questions for key in CALL_KEYS)


def _from_columns(columns: dict[str, list[Any]], what: str) -> StoredMessages:
    """A Sequence of `datasets` has a list for each key, in place of a mapping for each message."""
    if len({len(column) for column in columns.values()}) > 1:
        raise UnusableError(f"{what} has a list for each key, and those differ in length.")
    rows = zip(*columns.values(), strict=True)
    return [dict(zip(columns, row, strict=True)) for row in rows]


def _are_bare_texts(items: list[Any]) -> bool:
    if not all(isinstance(item, str) for item in items):
        return False
    return not all(item.lstrip().startswith("{") for item in items)


def _unpaired(item: dict[str, Any]) -> StoredMessages:
    """Returns the messages of an item that holds a question with its answer, as in Capybara, or else the item."""
    if "role" in item or "from" in item:
        return [item]
    form = next((form for form in forms.FORMS if form.prompt in item and form.answer in item), None)
    if form is None:
        return [item]
    others = dict(item)
    system = others.pop("system", None)
    answer = others.pop(str(form.answer))
    texts = [as_text(others.pop(name, None), f"its {name}") for name in (str(form.prompt), *forms.CONTEXTS)]
    question = "\n\n".join(text for text in texts if not is_blank(text))
    messages = [{"role": "user", "content": question}, {"role": "assistant", **others, "content": answer}]
    return messages if is_blank(system) else [{"role": "system", "content": system}, *messages]
