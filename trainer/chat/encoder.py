"""Conversations to ids, under one tokenizer and its chat template."""

import functools
import itertools
import json
from dataclasses import dataclass

import numpy as np
import tokenizers

from trainer.chat.conversation import Conversation, Message
from trainer.chat.examples import Example, ExampleMaker, Reply
from trainer.chat.habits import Habits
from trainer.chat.quoting import QUOTED, Quoter, QuotingEngine
from trainer.chat.special_text import SpecialMode, SpecialText, any_of
from trainer.chat.template import ChatTemplate
from trainer.chat.token_mask import EncodedExample, MaskMaker
from trainer.chat.written_prompts import WrittenPrompts
from trainer.tokens.tokenizer import Tokenizer


@dataclass
class Rendered:
    """The examples of one conversation, as text."""

    examples: list[Example]
    spells_special_tokens: bool = False  # Such spellings stay text.
    was_written: bool = False  # Whether the template had already written its prompt.


class ChatEncoder:
    """Renders a conversation as text, and then encodes that text as ids with a loss mask."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.template = ChatTemplate(tokenizer)
        self._tokenizer = tokenizer
        self._engine = self._new_engine()
        added = self._engine.get_added_tokens_decoder().values()
        added_token = any_of(token.content for token in added if token.content.strip())
        self.habits = Habits(self.template, added_token)
        self._special = SpecialText(tokenizer)
        self._example_maker = ExampleMaker(self.template, self.habits, added_token)
        self._written_prompts = WrittenPrompts(self.habits, self._special, self._example_maker)
        self._mask_maker = MaskMaker(self._engine, tokenizer.vocab_size)

    @staticmethod
    def of(tokenizer: Tokenizer) -> "ChatEncoder":
        """Returns one that has been built lately, if there is one. Building one for a large vocabulary is slow."""
        template = tokenizer.settings.get("chat_template")
        text = template if isinstance(template, str) else json.dumps(template)
        return _cached_encoder(
            tokenizer, text, tokenizer.settings.get("bos_token"), tokenizer.settings.get("eos_token")
        )

    def prompt_ids(self, question: str) -> list[int]:
        """Returns the ids after which a model answers a question."""
        conversation = self._quoter("auto").conversation(Conversation([Message("user", question)]))
        prompt = self.template.render([self.habits.plain(conversation.messages[0])], as_prompt=True)
        encoding = self._quoting.engine.encode(self._quoting.respell(prompt), add_special_tokens=False)
        return [self._quoting.real_ids.get(index, index) for index in encoding.ids]

    def render(self, conversation: Conversation, mode: SpecialMode = "auto") -> Rendered:
        """Raises an UnusableError for a conversation that the template cannot hold."""
        quoter = self._quoter(mode)
        written = None if mode == "text" else self._written_prompts.example(conversation, quoter)
        examples = [written] if written else self._example_maker.examples(quoter.conversation(conversation))
        return Rendered(examples, quoter.has_quoted, was_written=bool(written))

    def encode(self, rendered: Rendered) -> list[EncodedExample]:
        """Returns a conversation's examples as ids. It takes one core: a batch would only strain the allocator."""
        encoded = []
        for example in rendered.examples:
            has_spellings = QUOTED in example.text
            encoded += self._encode_with_spellings(example) if has_spellings else self._mask_maker.encoded(example)
        return encoded

    def _quoter(self, mode: SpecialMode) -> Quoter:
        ending = self.habits.last_ending
        return Quoter(self._special, mode, ending.token if ending else "")

    def _encode_with_spellings(self, example: Example) -> list[EncodedExample]:
        encoded = self._quoting_mask_maker.encoded(_respelled(example, self._quoting))
        for each in encoded:
            real_ids = [self._quoting.real_ids.get(index, index) for index in each.ids.tolist()]
            each.ids = np.array(real_ids, dtype=np.int32)
        return encoded

    @functools.cached_property
    def _quoting(self) -> QuotingEngine:
        return QuotingEngine(self._new_engine(), self._special)

    @functools.cached_property
    def _quoting_mask_maker(self) -> MaskMaker:
        return MaskMaker(self._quoting.engine, self._tokenizer.vocab_size)

    def _new_engine(self) -> tokenizers.Tokenizer:
        engine = self._tokenizer.prompt_engine()
        engine.post_processor = None  # It would cut the spaces off the tokens' places.
        return engine


@functools.lru_cache(maxsize=2)
def _cached_encoder(tokenizer: Tokenizer, *settings: str | None) -> ChatEncoder:
    """The `settings` only tell entries apart, since tokenizers that differ in their settings are equal."""
    return ChatEncoder(tokenizer)


def _respelled(example: Example, quoting: QuotingEngine) -> Example:
    """Respells an example's text piece by piece, so that the places of its replies can move with it."""
    places = {0, len(example.text)}
    for reply in example.replies:
        places |= {reply.start, reply.stop}
        places |= {reply.start + edge for part in reply.unlearnt for edge in (part.start, part.stop)}
    pieces = []
    moved = {0: 0}
    for start, stop in itertools.pairwise(sorted(places)):
        pieces.append(quoting.respell(example.text[start:stop]))
        moved[stop] = moved[start] + len(pieces[-1])

    replies = []
    for reply in example.replies:
        start = moved[reply.start]
        unlearnt = [
            range(moved[reply.start + part.start] - start, moved[reply.start + part.stop] - start)
            for part in reply.unlearnt
        ]
        replies.append(Reply(start, moved[reply.stop], reply.end_token, unlearnt))
    return Example("".join(pieces), replies)
