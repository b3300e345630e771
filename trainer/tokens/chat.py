"""Turns conversations into the ids that transformers gives them, and finds the tokens that count in the loss.

Those are each answer's text and the token that ends its turn. Few templates mark them, so each answer goes through the
template between two characters that Unicode keeps out of all text.
"""

import contextlib
import functools
import json
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import tokenizers

from trainer.errors import InputError
from trainer.tokens.chat_template import ChatTemplate
from trainer.tokens.tokenizer import Tokenizer
from trainer.util.textfile import bad_character

Message = dict[str, Any]
# Around an answer; before a special token's text in a message; and before a real special token beside such text.
_OPEN, _CLOSE, _QUOTED, _REAL = _RESERVED = "\ufdd0", "\ufdd1", "\ufdd2", "\ufdd3"
_MARKS = re.compile(f"[{_OPEN}{_CLOSE}]")
_ANSWER = re.compile(f"{_OPEN}[^{_OPEN}{_CLOSE}]*{_CLOSE}")


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]
    answers: Sequence[int] = ()  # The messages that count in the loss.
    tools: Any = None


class Rendered(NamedTuple):
    text: str
    spans: list[tuple[int, int]]  # Of the answers, in characters.
    turn_end_id: int | None  # The token that ends the last answer, if one does.
    quotes_specials: bool  # If so, `text` spells the real special tokens in another way.


class ChatEncoder:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self.template = ChatTemplate(tokenizer)
        self._tokenizer = tokenizer
        self._engine = self._new_engine()
        self._added = self._engine.get_added_tokens_decoder()
        self._specials = _any_of(token.content for token in self._added.values() if token.special)
        self._special = re.compile(self._specials)
        self._turn_end = re.compile(rf"\s*({_any_of(t.content for t in self._added.values() if t.content.strip())})")

    @staticmethod
    def of(tokenizer: Tokenizer) -> "ChatEncoder":
        """Returns one that has been built lately, if there is one. Building one for a large vocabulary is slow."""
        template = tokenizer.settings.get("chat_template")
        text = template if isinstance(template, str) else json.dumps(template)
        return _cached_encoder(
            tokenizer, text, tokenizer.settings.get("bos_token"), tokenizer.settings.get("eos_token")
        )

    def render(self, conversation: Conversation, prompts_answer: bool = False) -> Rendered:
        """Raises an InputError, with no place, for a conversation that cannot be used."""
        messages, tools = self._quoted(conversation.messages), self._quoted(conversation.tools)
        plain = self.template.render(messages, tools, prompts_answer)
        marked = self._mark(plain, messages, conversation.answers, tools) if conversation.answers else plain
        # Each answer takes in the added token that follows it, which ends its turn.
        head, *tails = marked.split(_CLOSE)
        ends = [self._turn_end.match(tail) for tail in tails]
        cuts = (end.end() if end else 0 for end in ends)
        marked = head + "".join(tail[:cut] + _CLOSE + tail[cut:] for tail, cut in zip(tails, cuts, strict=True))
        if quotes := _QUOTED in marked:
            marked = re.sub(f"{_QUOTED}({self._specials})?|({self._specials})", _unquoted, marked)
        at = [mark.start() - before for before, mark in enumerate(_MARKS.finditer(marked))]
        end_id = self._engine.token_to_id(ends[-1][1]) if ends and ends[-1] else None
        return Rendered(_MARKS.sub("", marked), list(zip(at[::2], at[1::2], strict=True)), end_id, quotes)

    def encode(self, rendered: Sequence[Rendered]) -> list[tuple[np.ndarray, np.ndarray]]:
        """Returns each one's ids, and whether each of those counts. It uses all cores."""
        usual = iter(self._engine.encode_batch([r.text for r in rendered if not r.quotes_specials], False, False))
        results = []
        for each in rendered:
            engine, real_ids = self._quoting if each.quotes_specials else (None, {})
            encoding = engine.encode(each.text, add_special_tokens=False) if engine else next(usual)
            ids = np.array([real_ids.get(index, index) for index in encoding.ids] if engine else encoding.ids, np.int32)
            starts, stops = np.array(encoding.offsets).reshape(-1, 2).T
            counted = np.zeros(len(ids), dtype=bool)
            for start, stop in each.spans:
                counted |= (stops > start) & (starts < stop)
            results.append((ids, counted))
        return results

    def _quoted(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {self._quoted(name): self._quoted(item) for name, item in value.items()}
        if not isinstance(value, str):
            return list(map(self._quoted, value)) if isinstance(value, list) else value
        if problem := bad_character(value):
            raise InputError(problem)
        if not value.isascii() and (found := next((mark for mark in _RESERVED if mark in value), None)):
            raise InputError(f"it holds U+{ord(found):04X}, which is no character.")
        return self._special.sub(_QUOTED + r"\g<0>", value)

    def _mark(self, plain: str, messages: list[Message], answers: Sequence[int], tools: Any) -> str:
        """Returns the `plain` text with marks around its answers. They must leave what the template does unchanged."""
        calls_tools = any("tool_calls" in messages[at] for at in answers)
        if calls_tools:
            with contextlib.suppress(InputError):  # A template that knows them may insist on them.
                without = [{key: value for key, value in m.items() if key != "tool_calls"} for m in messages]
                calls_tools = self.template.render(without, tools) != plain
            if not calls_tools:
                raise InputError("it has tool_calls, and the chat template leaves those out.")
        for enclose in () if calls_tools else (_around_all, _inside_spaces):
            changed = [_enclosed(m, enclose, plain) if at in answers else m for at, m in enumerate(messages)]
            marked = self.template.render(changed, tools)
            all_found = len(_ANSWER.findall(marked)) == len(answers) and len(marked) == len(plain) + 2 * len(answers)
            if all_found and _MARKS.sub("", marked) == plain:
                return marked
        # The template rewrites its answers. Then each is what it adds to the prompt, up to its last added token.
        for at in reversed(answers):
            prompt = self.template.render(messages[:at], tools, prompts_answer=True)
            whole = self.template.render(messages[: at + 1], tools)
            if not (whole.startswith(prompt) and plain.startswith(whole) and len(whole) > len(prompt)):
                raise InputError(f"the chat template changes message {at + 1}, so that its answer cannot be found.")
            ends = [end for end in self._turn_end.finditer(whole, len(prompt)) if not whole[end.end() :].strip()]
            stop = ends[-1].start() if ends else len(whole)
            plain = f"{prompt}{_OPEN}{plain[len(prompt) : stop]}{_CLOSE}{plain[stop:]}"
        return plain

    @functools.cached_property
    def _quoting(self) -> tuple[tokenizers.Tokenizer, dict[int | None, int]]:
        """An engine that reads special tokens as text unless `_REAL` precedes them, and the true ids of those."""
        engine, real_ids = self._new_engine(), {}
        engine.encode_special_tokens = True
        specials = {index: token for index, token in self._added.items() if token.special}
        flags = ("single_word", "lstrip", "rstrip", "normalized")
        engine.add_tokens(
            [tokenizers.AddedToken(_REAL + t.content, **{f: getattr(t, f) for f in flags}) for t in specials.values()]
        )
        for index, token in specials.items():
            real_ids[engine.token_to_id(_REAL + token.content)] = index
        return engine, real_ids

    def _new_engine(self) -> tokenizers.Tokenizer:
        engine = self._tokenizer.prompt_engine()
        engine.post_processor = None  # It would cut the spaces off the tokens' places.
        return engine


@functools.lru_cache(maxsize=2)
def _cached_encoder(tokenizer: Tokenizer, *settings: str | None) -> ChatEncoder:
    """The `settings` only tell entries apart, since tokenizers that differ in their settings are equal."""
    return ChatEncoder(tokenizer)


def _any_of(tokens: Iterable[str]) -> str:
    return "|".join(map(re.escape, sorted(tokens, key=len, reverse=True))) or "(?!)"


def _unquoted(found: re.Match[str]) -> str:
    return _REAL + found[2] if found[2] else found[1] or ""


def _enclosed(message: Message, enclose: Callable[[str], str], plain: str) -> Message:
    """An answer begins with its reasoning, where the template has written that into the `plain` text."""
    content = enclose(message["content"])
    for key in ("reasoning_content", "thinking"):
        if isinstance(text := message.get(key), str) and text.strip() and text.strip() in plain:
            return message | {key: enclose(text).replace(_CLOSE, ""), "content": content.replace(_OPEN, "")}
    return message | {"content": content}


def _around_all(answer: str) -> str:
    return f"{_OPEN}{answer}{_CLOSE}"


def _inside_spaces(answer: str) -> str:
    """For a template that trims an answer."""
    start = len(answer) - len(answer.lstrip())
    stop = max(start, len(answer.rstrip()))
    return f"{answer[:start]}{_OPEN}{answer[start:stop]}{_CLOSE}{answer[stop:]}"
