"""Keeps a special token's spelling in a message from becoming that token, as it would in transformers.

Such a spelling goes through the template with a mark before it. Afterwards, the real special tokens get another mark,
and a tokenizer that knows them only with that mark reads the text. Both marks are noncharacters of Unicode.
"""

import itertools
import re
from dataclasses import replace
from typing import Any

import tokenizers

from trainer.chat.conversation import THINK_END, THINK_START, Conversation, Message, Part, ToolCall, UnusableError
from trainer.chat.special_text import SpecialMode, SpecialText
from trainer.storage.textfile import bad_character

QUOTED = "\ufdd2"
REAL = "\ufdd3"
_THINK_TAGS = (THINK_START, THINK_END)  # An answer is meant to have these, and some tokenizers call them special.


class Quoter:
    """Marks the spellings in one conversation."""

    def __init__(self, special: SpecialText, mode: SpecialMode, turn_end: str) -> None:
        self._special = special
        self._mode = mode
        self._turn_end = turn_end
        self.has_quoted = False

    def conversation(self, conversation: Conversation) -> Conversation:
        messages = [self._message(message) for message in conversation.messages]
        return Conversation(messages, self._value(conversation.tools), self._value(conversation.variables))

    def _message(self, message: Message) -> Message:
        content = self._answer(message.content) if message.role == "assistant" else self._text(message.content)
        has_more = message.reasoning or message.tool_calls or message.parts or message.extras
        if content == message.content and not has_more:
            return message
        return replace(
            message,
            content=content,
            reasoning=self._text(message.reasoning),
            tool_calls=[self._call(call) for call in message.tool_calls],
            parts=[Part(self._text(part.text, _THINK_TAGS), part.is_learnt) for part in message.parts],
            extras=self._value(message.extras),
        )

    def _answer(self, content: str) -> str:
        if self._mode == "text":
            return self._text(content)
        end_tokens = (*self._special.end_tokens, self._turn_end) if self._turn_end else self._special.end_tokens
        content, typed_ends = self._special.split_typed_end(content, end_tokens)
        others = itertools.takewhile(lambda token: token != self._turn_end, typed_ends)  # The template writes that one.
        return self._text(content, _THINK_TAGS) + "".join(others)

    def _call(self, call: ToolCall) -> ToolCall:
        return ToolCall(self._value(call.fields), self._value(call.stored_arguments))

    def _value(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {self._value(name): self._value(item) for name, item in value.items()}
        if isinstance(value, list):
            return [self._value(item) for item in value]
        return self._text(value) if isinstance(value, str) else value

    def _text(self, text: str, kept: tuple[str, ...] = ()) -> str:
        check_characters(text)
        if self._mode == "tokens":
            return text

        def quote(token: re.Match[str]) -> str:
            if token[0] in kept and self._mode == "auto":
                return token[0]
            self.has_quoted = True
            return QUOTED + token[0]

        return self._special.token.sub(quote, text)


def check_characters(text: str) -> None:
    if text.isascii():
        return
    problem = bad_character(text)
    if problem:
        raise UnusableError(problem)
    for mark in (QUOTED, REAL):
        if mark in text:
            raise UnusableError(f"it holds U+{ord(mark):04X}, which is no character.")


class QuotingEngine:
    """A tokenizer that reads a special token's spelling as text, unless `respell` has marked it as the token."""

    def __init__(self, engine: tokenizers.Tokenizer, special: SpecialText) -> None:
        added = engine.get_added_tokens_decoder()
        specials = {index: token for index, token in added.items() if token.special}
        flags = ("single_word", "lstrip", "rstrip", "normalized")
        marked = [
            tokenizers.AddedToken(REAL + token.content, **{flag: getattr(token, flag) for flag in flags})
            for token in specials.values()
        ]
        engine.encode_special_tokens = True
        engine.add_tokens(marked)
        self.engine = engine
        self.real_ids = {engine.token_to_id(REAL + token.content): index for index, token in specials.items()}
        self._spelling = re.compile(f"{QUOTED}(?P<quoted>{special.token.pattern})?|(?P<real>{special.token.pattern})")

    def respell(self, text: str) -> str:
        """Marks each real special token, and takes the mark off each quoted spelling."""

        def respelled(found: re.Match[str]) -> str:
            if found["real"]:
                return REAL + found["real"]
            return found["quoted"] or ""

        return self._spelling.sub(respelled, text)
