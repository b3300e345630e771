"""Decides where the spelling of a special token, such as <|eot_id|>, is that token, and where it is only text."""

import functools
import re
from collections.abc import Iterable
from typing import Literal

from trainer.chat.habits import Habits
from trainer.chat.template import ChatTemplate
from trainer.tokens.tokenizer import Tokenizer

# With auto, it is the token in text that a chat template has written, and where it is typed at the end.
SpecialMode = Literal["auto", "text", "tokens"]
_SHORTEST_OPENING = 3  # A template that opens with "[" says nothing about a text that does.


def any_of(tokens: Iterable[str]) -> re.Pattern[str]:
    longest_first = sorted(tokens, key=len, reverse=True)
    return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")


class SpecialText:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self.token = any_of(tokenizer.special_tokens)
        self._token_at_line_end = re.compile(rf"({self.token.pattern})[ \t]*$", re.MULTILINE)
        self.end_tokens = tuple(token for token in (tokenizer.end_token, tokenizer.named_tokens["eos_token"]) if token)

    def is_written_chat(self, text: str) -> bool:
        """Whether a text begins as a chat does, and has a line that another special token ends."""
        text = text.lstrip()
        first_token = self.token.match(text)
        closers = (token[1] for token in self._token_at_line_end.finditer(text))
        if first_token:
            return any(closer != first_token[0] for closer in closers)
        return any(closers) and self.opens_as_chat(text)

    def opens_as_chat(self, text: str) -> bool:
        """Whether a text begins with a special token, or with the words with which the chat template does."""
        text = text.lstrip()
        return bool(self.token.match(text)) or text.startswith(self._openings)

    @functools.cached_property
    def _openings(self) -> tuple[str, ...]:
        if not self._tokenizer.settings.get("chat_template"):
            return ()
        habits = Habits(ChatTemplate(self._tokenizer), self.token)
        begin_token = self._tokenizer.named_tokens["bos_token"] or ""
        openings = [opening.removeprefix(begin_token) for opening in habits.openings]
        return tuple(opening for opening in openings if len(opening.strip()) >= _SHORTEST_OPENING)


def split_typed_end(text: str, end_tokens: tuple[str, ...]) -> tuple[str, str]:
    """Returns a text without the end token that is typed after it, and that token, or "" if there is none."""
    trimmed = text.rstrip()
    for token in end_tokens:
        if trimmed.endswith(token):
            return trimmed.removesuffix(token), token
    return text, ""
