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
_LLAMA_2_OPENING = "[INST]"  # Many sets are written so, for base models that have no template.
_MOST_TYPED_ENDS = 8


def any_of(tokens: Iterable[str]) -> re.Pattern[str]:
    longest_first = sorted(tokens, key=len, reverse=True)
    return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")


class SpecialText:
    """Finds the spellings of one tokenizer's special tokens in a text, and judges what they are meant to be."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self.token = any_of(tokenizer.special_tokens)
        self._closer = re.compile(rf"({self.token.pattern})[ \t]*($|(?={self.token.pattern}))", re.MULTILINE)
        self.begin_token = tokenizer.named_tokens["bos_token"] or ""
        self.end_tokens = tuple(token for token in (tokenizer.end_token, tokenizer.named_tokens["eos_token"]) if token)

    def is_written_chat(self, text: str) -> bool:
        """Whether a text has the special tokens of a chat, and does not merely mention some."""
        text = text.strip()
        first = self.token.match(text)
        # A closer is a token that ends a line, or that another follows at once. A mention has words after it.
        closers = [closer for closer in self._closer.finditer(text) if not first or closer[1] != first[0]]
        if not first:
            return bool(closers) and text.startswith(self._openings)
        if first[0] == self.begin_token and text[first.end() :].lstrip().startswith(self._openings):
            return True
        if not closers:
            return False
        # One pair of tokens inside a text may be markup, such as HTML's <s> and </s>.
        return closers[-1].end() == len(text) or len(self.token.findall(text)) > 2

    def opens_as_chat(self, text: str) -> bool:
        """Whether a text begins with a special token, or with the words with which a chat template does."""
        text = text.lstrip()
        return bool(self.token.match(text)) or text.startswith(self._openings)

    def split_typed_end(self, text: str, end_tokens: tuple[str, ...]) -> tuple[str, list[str]]:
        """As `split_typed_ends`, but leaves the </s> that closes an <s> in the text."""
        body, typed = split_typed_ends(text, end_tokens)
        closes_markup = typed and self.begin_token not in ("", *end_tokens) and self.begin_token in body
        return (text, []) if closes_markup else (body, typed)

    @functools.cached_property
    def _openings(self) -> tuple[str, ...]:
        if not self._tokenizer.settings.get("chat_template"):
            return (_LLAMA_2_OPENING,)
        habits = Habits(ChatTemplate(self._tokenizer), self.token)
        openings = [opening.removeprefix(self.begin_token) for opening in habits.openings]
        return tuple(opening for opening in openings if len(opening.strip()) >= _SHORTEST_OPENING)


def split_typed_ends(text: str, end_tokens: tuple[str, ...]) -> tuple[str, list[str]]:
    """Returns a text without the end tokens that are typed after it, and those tokens."""
    typed: list[str] = []
    while text.rstrip().endswith(end_tokens) and len(typed) < _MOST_TYPED_ENDS:
        text = text.rstrip()
        token = next(token for token in end_tokens if text.endswith(token))
        typed.insert(0, token)
        text = text.removesuffix(token)
    return text, typed
