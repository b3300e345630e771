"""Reads a list of messages: OpenAI's, old and new, ShareGPT's, and Bedrock's or Anthropic's with their blocks."""

import json
from collections.abc import Collection
from typing import Any

from trainer.chat.conversation import Message, Part, UnusableError
from trainer.prepare.conversations import marks
from trainer.prepare.conversations.forms import FORMS
from trainer.prepare.conversations.stored import holds_structure, is_blank, is_null
from trainer.prepare.conversations.tools import read_call
from trainer.prepare.conversations.values import as_objects, as_structure, as_text

_CALL = "a call"  # ShareGPT gives a call a message of its own.
ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool", "ipython")},
    **dict.fromkeys(("human", "prompter"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "model", "bot", "chatbot"), "assistant"),
    **dict.fromkeys(("observation", "function", "function_response", "function-response", "tool_response"), "tool"),
    **dict.fromkeys(("function_call", "function-call", "tool_call"), _CALL),
}
_ROLE_KEYS = ("role", "from")
_CONTENT_KEYS = ("content", "value", "text", "parts", "refusal")
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_CALL_KEYS = ("tool_calls", "function_call")


def stored_messages(value: Any, field: str) -> list[dict[str, Any]]:
    """Returns the items of a list of messages, each as a mapping."""
    what = f"its {field}"
    value = as_structure(value, what)
    if isinstance(value, dict) and value and all(isinstance(column, list) for column in value.values()):
        return [
            dict(zip(value, row, strict=False)) for row in zip(*value.values(), strict=False)
        ]  # datasets' Sequence.
    if isinstance(value, list) and all(isinstance(item, str) for item in value) and not _are_objects(value):
        return [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(value)]  # LIMA's.
    if not isinstance(value, list | dict):
        raise UnusableError(f"{what} is not a list of messages.")
    return [message for item in as_objects(value, what) for message in _unpaired(item)]


def holds_messages(value: Any) -> bool:
    """Whether a prompt or an answer is a message or a list of them, and not text or its parts."""
    if not holds_structure(value):
        return False
    try:
        items = as_objects(value, "")
    except UnusableError:
        return False
    return bool(items) and all(any(key in item for key in _ROLE_KEYS) for item in items)


def shows_merged_schema(items: list[dict[str, Any]]) -> bool:
    """Whether a question has the keys that only an answer needs. A table gives them to all messages, as nulls."""
    questions = [item for item in items if _role_of(item) == "user"]
    parts = [part for item in questions if isinstance(item.get("content"), list) for part in item["content"]]
    has_null_in_part = any(isinstance(part, dict) and None in part.values() for part in parts)
    return has_null_in_part or any(key in item for item in questions for key in _CALL_KEYS)


class MessageReader:
    """Reads the messages of one record, and notes the keys that it does not know."""

    def __init__(self, ignored_keys: Collection[str]) -> None:
        self._ignored_keys = ignored_keys
        self.messages: list[Message] = []
        self.other_keys: set[str] = set()
        self._number = 0

    def add(self, stored: dict[str, Any]) -> None:
        self._number += 1
        what = f"message {self._number}"
        item = self._filled(stored)
        role = _role_of(item)
        if role is None:
            named = _take(item, _ROLE_KEYS)
            raise UnusableError(f"{what} has the role {named!r}. Known roles are system, user, assistant and tool.")
        _take(item, _ROLE_KEYS)
        has_content_key = any(key in stored for key in _CONTENT_KEYS)
        content = _take(item, _CONTENT_KEYS)

        is_answer = role in ("assistant", _CALL)
        message = Message("assistant" if is_answer else role, "", self._number)
        if is_answer:
            message.is_learnt = marks.take_mark(item, what)
            message.reasoning = as_text(_take(item, _REASONING_KEYS), f"the reasoning of {what}")
            calls = as_objects(content if role == _CALL else _take(item, _CALL_KEYS), f"the call in {what}")
            message.tool_calls = [read_call(call, f"the call in {what}") for call in calls]
        if content is None and not (has_content_key or is_answer):
            raise UnusableError(f"{what} has no content.")
        if role != _CALL:
            self._read_content(content, message)
        offsets = item.pop(marks.OFFSETS, None)
        if is_answer and not is_blank(offsets):
            message.parts = marks.parts_by_offsets(message.content, offsets, what)

        unneeded = (*marks.NAMES, marks.MASKED, *_CALL_KEYS, *_REASONING_KEYS)
        message.extras = {key: value for key, value in item.items() if key not in unneeded}
        self.other_keys.update(message.extras)
        if is_answer and not has_content_key and not (message.tool_calls or message.reasoning):
            raise UnusableError(f"{what} has no content.")
        self._append(message, is_call=role == _CALL)

    def _filled(self, item: dict[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in item.items() if not is_null(value) and key not in self._ignored_keys}

    def _append(self, message: Message, is_call: bool) -> None:
        previous = self.messages[-1] if self.messages else None
        if is_call and previous and previous.role == "assistant":  # The model writes both in one turn.
            previous.tool_calls += message.tool_calls
            previous.is_learnt = previous.is_learnt and message.is_learnt
            return
        had_only_results = previous and previous.number == message.number and not message.content
        if not had_only_results:
            self.messages.append(message)

    def _read_content(self, content: Any, message: Message) -> None:
        what = f"message {message.number}"
        if isinstance(content, str):
            message.content = content
        elif message.role in ("tool", "ipython"):
            message.content = _result_text(content)
        elif isinstance(content, list):
            parts = [self._read_block(block, message) for block in content]
            message.content = "".join(part.text for part in parts)
            if message.role == "assistant" and not all(part.is_learnt for part in parts):
                message.parts = parts
        else:
            message.content = as_text(content, what)

    def _read_block(self, stored: Any, message: Message) -> Part:
        """Returns a block's text. Any other kind of block goes to its own place."""
        what = f"message {message.number}"
        block = self._filled(stored) if isinstance(stored, dict) else {"text": stored}
        kind = block.get("type")
        if "toolUse" in block or kind == "tool_use":
            [call] = as_objects(block.get("toolUse", block), f"the call in {what}") or [{}]
            message.tool_calls.append(read_call(call, f"the call in {what}"))
        elif "toolResult" in block or kind == "tool_result":
            [result] = as_objects(block.get("toolResult", block), f"the result in {what}") or [{}]
            call_id = result.get("toolUseId") or result.get("tool_use_id")
            extras = {"tool_call_id": call_id} if call_id else {}
            self.messages.append(Message("tool", _result_text(result.get("content")), message.number, extras=extras))
        elif "reasoningContent" in block or kind in ("thinking", "reasoning"):
            if not any(key in self._ignored_keys for key in (kind, "reasoningContent")):
                message.reasoning += as_text(_reasoning_in(block), f"the reasoning of {what}")
        elif block.keys() - {"type"} or kind not in (None, "text"):
            words = block.get("text", block.get("content") if kind == "text" else None)
            return Part(as_text(block if words is None else words, what), marks.take_mark(block, f"a part of {what}"))
        return Part("", is_learnt=True)


def _role_of(item: dict[str, Any]) -> str | None:
    named = item.get("role") or item.get("from")
    return ROLES.get(str(named).strip().lower())


def _take(item: dict[str, Any], keys: tuple[str, ...]) -> Any:
    """Removes the first of these keys that has a value, and returns that value."""
    present = [key for key in keys if key in item]
    filled = [key for key in present if not is_blank(item[key])] or present
    return item.pop(filled[0]) if filled else None


def _are_objects(texts: list[str]) -> bool:
    return all(text.lstrip().startswith("{") for text in texts)


def _unpaired(item: dict[str, Any]) -> list[dict[str, Any]]:
    """Returns the messages of an item that holds a question with its answer, as in Capybara, or else the item."""
    if "role" in item or "from" in item:
        return [item]
    for form in FORMS:
        if form.prompt in item and form.answer in item:
            system = [] if is_blank(item.get("system")) else [{"role": "system", "content": item["system"]}]
            question = {"role": "user", "content": item[str(form.prompt)]}
            return [*system, question, {"role": "assistant", "content": item[str(form.answer)]}]
    return [item]


def _reasoning_in(block: dict[str, Any]) -> Any:
    value: Any = block
    for key in ("reasoningContent", "reasoningText", "thinking", "text"):
        if isinstance(value, dict) and key in value:
            value = value[key]
    return value


def _result_text(content: Any) -> str:
    """A tool's result is text in use, so an object becomes its JSON."""
    if is_null(content) or isinstance(content, str):
        return content or ""
    blocks = content if isinstance(content, list) else []
    filled = [
        {key: value for key, value in block.items() if value is not None} for block in blocks if isinstance(block, dict)
    ]
    are_blocks = blocks and len(filled) == len(blocks) and all(map(_is_result_block, filled))
    if not are_blocks:
        return json.dumps(content, ensure_ascii=False, default=str)
    return "".join(_result_text(block.get("text", block.get("json"))) for block in filled)


def _is_result_block(block: dict[str, Any]) -> bool:
    return block.keys() - {"type"} in ({"text"}, {"json"})
