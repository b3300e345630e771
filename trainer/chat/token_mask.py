"""Turns the text of examples into ids, and finds the ids that count in the loss."""

import bisect
import functools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import tokenizers

from trainer.chat.examples import MAX_REPEATED, Example, Reply, too_many_examples
from trainer.chat.quoting import REAL

BATCH_CHARACTERS = 2**19  # The tokenizer takes a few hundred bytes for each token that it holds.
_MERGES_WITH_NOTHING = "\ue000"  # For private use, so no vocabulary has it in a longer token.


@dataclass
class EncodedExample:
    ids: np.ndarray
    counted: np.ndarray  # Whether each id counts in the loss.


class MaskMaker:
    def __init__(self, engine: tokenizers.Tokenizer) -> None:
        self._engine = engine
        self._added_ids = set(engine.get_added_tokens_decoder())
        self._ids_of = functools.lru_cache(maxsize=16)(self._encode_to_ids)  # Most prompts end alike.

    def tokenize(self, examples: Iterable[Example]) -> Iterator[tokenizers.Encoding]:
        """Tokenizes in batches, each on all cores."""
        texts: list[str] = []
        characters = 0
        for example in examples:
            texts.append(example.text)
            characters += len(example.text)
            if characters >= BATCH_CHARACTERS:
                yield from self._engine.encode_batch(texts, add_special_tokens=False)
                texts = []
                characters = 0
        yield from self._engine.encode_batch(texts, add_special_tokens=False)

    def encoded(self, example: Example, encoding: tokenizers.Encoding) -> list[EncodedExample]:
        """Returns one example, unless a reply merges with the end of its prompt.

        A prompt that ends in a line break can share a token with a reply that begins with one. In use, the prompt is
        tokenized alone. So such a reply is tokenized apart from it, and ends its example. The same goes for a reply
        whose end token the tokenizer has taken for text, as older files of Llama's do unless a space comes first.
        """
        ids = encoding.ids
        all_ids = np.array(ids, dtype=np.int32)
        counted = np.zeros(len(ids), dtype=bool)
        has_counted = False
        found: list[EncodedExample] = []
        repeated = 0
        for reply in example.replies:
            first = _tokens_before(encoding, reply.start)
            tail_first, tail_ids = self._prompt_tail(example.text, reply.start, encoding, ids, first)
            stop = _tokens_before(encoding, reply.stop)
            if tail_ids == ids[tail_first:first] and ids[stop - 1] in self._added_ids:
                _count(counted, encoding, reply, range(first, stop))
                has_counted = True
                continue

            apart = self._reply_apart(example.text, reply)
            joined_ids = np.concatenate([all_ids[:tail_first], np.array(tail_ids, dtype=np.int32), apart.ids])
            joined_counted = np.concatenate([counted[:tail_first], np.zeros(len(tail_ids), bool), apart.counted])
            if tail_first < len(counted) and counted[tail_first]:  # The tail begins with the end of the last reply.
                joined_counted[tail_first] = True
            found.append(EncodedExample(joined_ids, joined_counted))
            counted[:first] = False  # The earlier replies are learnt in that example.
            has_counted = False
            repeated += len(joined_ids)
            if repeated > MAX_REPEATED:
                raise too_many_examples(len(example.replies))
        if has_counted:
            found.append(EncodedExample(all_ids, counted))
        return found

    def _prompt_tail(
        self, text: str, prompt_end: int, encoding: tokenizers.Encoding, ids: list[int], first_of_reply: int
    ) -> tuple[int, list[int]]:
        """Returns the index of a prompt's last added token, and the ids that the prompt alone has from there on.

        A tokenizer cuts its text at added tokens first. So the ids before that one do not depend on the reply.
        """
        first = max(first_of_reply - 1, 0)
        while first > 0 and ids[first] not in self._added_ids:
            first -= 1
        start = _span(encoding, first)[0] if first else 0
        return first, self._ids_of(text[start:prompt_end])

    def _reply_apart(self, text: str, reply: Reply) -> EncodedExample:
        """Llama 2's tokenizer puts a space before any text, so there a character goes first to take the space."""
        reply_text = text[reply.start : reply.stop]
        adds_space = self._engine.encode("1", add_special_tokens=False).tokens != ["1"]
        lead = _MERGES_WITH_NOTHING if adds_space else ""
        encoding = self._engine.encode(lead + reply_text, add_special_tokens=False)
        end_ids = []
        if encoding.ids[-1] not in self._added_ids:
            body = reply_text.removesuffix(reply.end_token).removesuffix(REAL)
            encoding = self._engine.encode(lead + body, add_special_tokens=False)
            end_ids = [self._engine.token_to_id(reply.end_token)]

        first = _tokens_before(encoding, len(lead))
        ids = np.array(encoding.ids + end_ids, dtype=np.int32)
        counted = np.zeros(len(ids), dtype=bool)
        _count(counted, encoding, reply.moved(len(lead) - reply.start), range(first, len(ids)))
        return EncodedExample(ids[first:], counted[first:])

    def _encode_to_ids(self, text: str) -> list[int]:
        return self._engine.encode(text, add_special_tokens=False).ids


def _count(counted: np.ndarray, encoding: tokenizers.Encoding, reply: Reply, tokens: range) -> None:
    counted[tokens.start : tokens.stop] = True
    # A token belongs to the part in which it ends, since a word's token begins with the space before it.
    for part in reply.unlearnt:
        first = _tokens_ended_by(encoding, reply.start + part.start)
        stop = _tokens_ended_by(encoding, reply.start + part.stop)
        counted[first:stop] = False


def _tokens_before(encoding: tokenizers.Encoding, position: int) -> int:
    """Returns how many tokens begin before a character."""
    return bisect.bisect_left(range(len(encoding)), position, key=lambda index: _span(encoding, index)[0])


def _tokens_ended_by(encoding: tokenizers.Encoding, position: int) -> int:
    """Returns how many tokens lie wholly before a character."""
    return bisect.bisect_right(range(len(encoding)), position, key=lambda index: _span(encoding, index)[1])


def _span(encoding: tokenizers.Encoding, index: int) -> tuple[int, int]:
    """Returns a token's first character and its end. `encoding.offsets` would build a list of all tokens' places."""
    return encoding.token_to_chars(index)  # type: ignore[return-value]
