"""Makes typed messages of stored ones: OpenAI's, old and new, ShareGPT's, Bedrock's and Anthropic's."""

from collections.abc import Collection
from typing import Any

from trainer.chat.conversation import Message, UnusableError
from trainer.prepare.conversations import marks
from trainer.prepare.conversations.blocks import read_blocks, result_text
from trainer.prepare.conversations.message_keys import (
    CALL,
    CALL_KEYS,
    CONTENT_KEYS,
    REASONING_KEYS,
    ROLE_KEYS,
    role_of,
    take_first,
)
from trainer.prepare.conversations.stored import is_blank, is_null
from trainer.prepare.conversations.tools import read_call
from trainer.prepare.conversations.values import as_objects, as_text


class MessageReader:
    """Reads the messages of one record, in their order."""

    def __init__(self, ignored_keys: Collection[str]) -> None:
        self._ignored_keys = ignored_keys
        self._number = 0
        self.messages: list[Message] = []

    def add(self, stored: dict[str, Any]) -> None:
        self._number += 1
        what = f"message {self._number}"
        item = {str(key): value for key, value in stored.items() if self._is_wanted(key, value)}
        role = role_of(item)
        named_role = take_first(item, ROLE_KEYS)
        if role is None:
            raise UnusableError(
                f"{what} has the role {named_role!r}. Known roles are system, user, assistant and tool."
            )

        message = Message("assistant" if role == CALL else role, "", self._number)
        content = take_first(item, CONTENT_KEYS)
        results = [] if role == CALL else self._read_content(content, message)
        if message.role == "assistant":
            stored_calls = content if role == CALL else take_first(item, CALL_KEYS)
            _read_answer(item, stored_calls, message)
        else:
            for key in (*marks.NAMES, marks.MASKED, marks.OFFSETS):
                item.pop(key, None)  # Only an answer can be learnt.
        message.extras = {key: value for key, value in item.items() if key not in CALL_KEYS or not is_blank(value)}

        # A table drops a null content. But where the message has another key, that is more likely its text.
        has_content_key = any(key in stored for key in CONTENT_KEYS)
        if message.extras and not (has_content_key or message.tool_calls):
            raise UnusableError(f"{what} has no content. Its other keys are {', '.join(message.extras)}.")
        self.messages += results
        if role == CALL and self.messages and self.messages[-1].role == "assistant":
            _join(self.messages[-1], message)
        elif message.content or not results:
            self.messages.append(message)

    def _is_wanted(self, key: Any, value: Any) -> bool:
        return not is_null(value) and not (self._ignored_keys and str(key).lower() in self._ignored_keys)

    def _read_content(self, content: Any, message: Message) -> list[Message]:
        """Fills in a message, and returns any results of tools that its content holds."""
        if message.role in ("tool", "ipython"):
            message.content = result_text(content)
            return []
        if not isinstance(content, list):
            message.content = as_text(content, f"message {message.number}")
            return []
        blocks = read_blocks(content, message.number, self._ignored_keys)
        message.content = "".join(part.text for part in blocks.parts)
        message.reasoning = blocks.reasoning
        message.tool_calls = blocks.tool_calls
        if message.role == "assistant" and not all(part.is_learnt for part in blocks.parts):
            message.parts = blocks.parts
        return blocks.tool_results


def _read_answer(item: dict[str, Any], stored_calls: Any, answer: Message) -> None:
    """Moves an answer's marks, reasoning and calls out of its item."""
    what = f"message {answer.number}"
    answer.is_learnt = marks.take_mark(item, what)
    answer.reasoning += as_text(take_first(item, REASONING_KEYS), f"the reasoning of {what}")
    if stored_calls:
        calls = as_objects(stored_calls, f"the call in {what}")
        answer.tool_calls += [read_call(call, f"the call in {what}") for call in calls]
    offsets = item.pop(marks.OFFSETS, None)
    if not is_blank(offsets):
        answer.parts = marks.parts_by_offsets(answer.content, offsets, what)


def _join(answer: Message, call: Message) -> None:
    """The model writes a text and the calls that follow it in one turn."""
    answer.tool_calls += call.tool_calls
    answer.is_learnt = answer.is_learnt and call.is_learnt
