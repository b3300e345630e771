"""What a chat template expects, and how it frames a turn. Each habit is found by trying the template out."""

import functools
import json
import re
from dataclasses import dataclass
from typing import Any

from trainer.chat.conversation import THINK_END, THINK_START, Message, ToolCall, UnusableError
from trainer.chat.template import ChatTemplate, PlainMessage

# Texts that are easy to find again. They are digits, so that a template's filters leave them as they are.
MARK = "704193658120947736"
OTHER_MARK = "862530174498215569"

SYSTEM = {"role": "system", "content": "Be brief."}
QUESTION = {"role": "user", "content": "Which pier?"}
ANSWER = {"role": "assistant", "content": "Pier six."}

_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")  # Each family of templates reads one of these.


@dataclass(frozen=True)
class Ending:
    """What a template writes after an answer."""

    token: str  # It ends the turn.
    trailer: str  # What follows the token, such as a line break. The model does not write that.


@dataclass(frozen=True)
class CallStyle:
    """How a template wants a message with tool calls. DeepSeek's join the arguments as text, and want no content."""

    arguments_as_text: bool = False
    empty_content: str | None = ""


class Habits:
    """Finds out how one template wants its messages, and what it writes around them."""

    def __init__(self, template: ChatTemplate, added_token: re.Pattern[str]) -> None:
        self._template = template
        self._added_token = added_token

    def plain(self, message: Message) -> PlainMessage:
        """Returns a message as this template wants it."""
        role = "system" if message.role == "developer" and not self._knows_developer else message.role
        plain: PlainMessage = {"role": role, "content": message.content, **message.extras}
        if message.reasoning:
            plain |= dict.fromkeys(_REASONING_KEYS, message.reasoning)
        if message.tool_calls:
            plain |= _in_style(message, self._call_style)
        return plain

    def ending(self, followed_by: tuple[PlainMessage, ...] = ()) -> Ending | None:
        """Returns the added token that directly follows an answer, if one does."""
        text = self._try({"role": "assistant", "content": MARK}, *followed_by)
        if MARK not in text:
            return None
        after_answer = text.rpartition(MARK)[2].lstrip()
        token = self._added_token.match(after_answer)
        return Ending(token[0], after_answer[token.end() :]) if token else None

    @functools.cached_property
    def last_ending(self) -> Ending | None:
        return self.ending()

    @functools.cached_property
    def knows_think_tags(self) -> bool:
        return self._template.mentions(THINK_START) or self._template.mentions(THINK_END)

    @functools.cached_property
    def openings(self) -> tuple[str, ...]:
        """The ways in which the text of a conversation begins: its first line, up to the first message's content."""
        marked_question = {"role": "user", "content": MARK}
        marked_system = {"role": "system", "content": MARK}
        texts = [self._render([marked_question]), self._render([marked_system, marked_question])]
        before_content = [text.partition(MARK)[0].lstrip() for text in texts if MARK in text]
        return tuple(text.partition("\n")[0] for text in before_content if text)

    @functools.cached_property
    def prompt_end(self) -> str:
        """What a prompt has after its question."""
        text = self._render([{"role": "user", "content": MARK}], as_prompt=True)
        return text.rpartition(MARK)[2] if MARK in text else ""

    @functools.cached_property
    def _knows_developer(self) -> bool:
        return MARK in self._render([{"role": "developer", "content": MARK}, QUESTION], as_prompt=True)

    @functools.cached_property
    def _call_style(self) -> CallStyle:
        """The first style in which the template writes a call's arguments, and not in Python's notation."""
        arguments = {"pier": MARK}
        call = ToolCall({"id": "call00001", "type": "function", "function": {"name": "find", "arguments": arguments}})
        message = Message("assistant", "", tool_calls=[call])
        tool = {"type": "function", "function": {"name": "find", "description": "", "parameters": {"properties": {}}}}
        styles = [CallStyle(as_text, content) for content in ("", None) for as_text in (False, True)]
        for tools in ([], [tool]):  # A tokenizer may have a template of its own for tools.
            for style in styles:
                text = self._try({"role": "assistant", **_in_style(message, style)}, tools=tools)
                if MARK in text and repr(arguments) not in text:
                    return style
        return CallStyle()

    def _try(self, *after_question: PlainMessage, tools: list[Any] | None = None) -> str:
        """Renders a question and what follows it. A template may insist on a system message before them."""
        messages = [QUESTION, *after_question]
        return self._render(messages, tools) or self._render([SYSTEM, *messages], tools)

    def _render(self, messages: list[PlainMessage], tools: list[Any] | None = None, as_prompt: bool = False) -> str:
        """Returns no text where the template refuses the messages."""
        try:
            return self._template.render(messages, tools or (), as_prompt)
        except UnusableError:
            return ""


def _in_style(message: Message, style: CallStyle) -> PlainMessage:
    """Returns the content and the calls of a message that has calls."""
    calls = []
    for call in message.tool_calls:
        function = call.fields["function"]
        if style.arguments_as_text:
            arguments = call.stored_arguments or json.dumps(function["arguments"], ensure_ascii=False)
            function = function | {"arguments": arguments}
        calls.append(call.fields | {"function": function})
    needs_none = style.empty_content is None and not message.visible_text.strip()
    return {"content": None if needs_none else message.content, "tool_calls": calls}
