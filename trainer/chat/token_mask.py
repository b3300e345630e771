"""Turns the text of an example into ids, and finds the ids that count in the loss.

A tokenizer cuts its text at the added tokens first, and tokenizes each piece by itself. So those tokens are anchors
that tie places in the text to places in the ids. Asking for each token's characters would take a quarter longer.
"""

import bisect
import functools
from dataclasses import dataclass

import numpy as np
import tokenizers

from trainer.chat.examples import MAX_REPEATED, Example, Reply, too_many_examples
from trainer.chat.quoting import REAL
from trainer.chat.special_text import any_of

_MERGES_WITH_NOTHING = "\ue000"  # For private use, so no vocabulary has it in a longer token.


@dataclass
class EncodedExample:
    """An example's ids, with its loss mask."""

    ids: np.ndarray
    counted: np.ndarray  # Whether each id counts in the loss.


@dataclass
class _Anchors:
    """The added tokens of one text."""

    starts: list[int]  # In characters.
    indices: list[int]  # Among the ids.

    def last_before(self, position: int) -> tuple[int, int]:
        """Returns the character and the index of the last one before a character, or else those of the text's start."""
        count = bisect.bisect_left(self.starts, position)
        return (self.starts[count - 1], self.indices[count - 1]) if count else (0, 0)


class MaskMaker:
    """Encodes examples with one engine, and makes their loss masks."""

    def __init__(self, engine: tokenizers.Tokenizer, vocab_size: int) -> None:
        self._engine = engine
        self._anchor_ids = {
            token.content: index
            for index, token in engine.get_added_tokens_decoder().items()
            if token.content.strip() and not (token.special and engine.encode_special_tokens)
        }
        self._anchor = any_of(self._anchor_ids)
        largest_anchor_id = max(self._anchor_ids.values(), default=0)  # The engine may have added tokens of its own.
        self._is_anchor = np.zeros(max(vocab_size, largest_anchor_id + 1), dtype=bool)
        self._is_anchor[list(self._anchor_ids.values())] = True
        self._remembered_ids = functools.lru_cache(maxsize=16)(self._ids)  # Most prompts end alike.

    def encoded(self, example: Example) -> list[EncodedExample]:
        """Returns one example, unless a reply merges with the end of its prompt.

        A prompt that ends in a line break can share a token with a reply that begins with one. In use, the prompt is
        tokenized alone. So such a reply is tokenized apart from it, and ends its example.
        """
        text = example.text
        ids = np.array(self._ids(text), dtype=np.int32)
        anchors = self._anchors(text, ids)
        counted = np.zeros(len(ids), dtype=bool)
        found: list[EncodedExample] = []
        repeated = 0
        for reply in example.replies:
            # Only the prompt's tail, from its last anchor on, can change with what follows it.
            tail_start, tail_index = anchors.last_before(reply.start)
            tail_ids = self._remembered_ids(text[tail_start : reply.start])
            first = tail_index + len(tail_ids)
            if anchors.starts and ids[tail_index:first].tolist() == tail_ids:
                stop = anchors.last_before(reply.stop)[1] + 1
                mask = self._mask_in_place(text, reply, ids[first:stop])
                if mask is not None:
                    counted[first:stop] = mask
                    continue

            apart = self._reply_apart(text, reply)
            joined_ids = np.concatenate([ids[:tail_index], np.array(tail_ids, dtype=np.int32), apart.ids])
            joined_counted = np.zeros(len(joined_ids), dtype=bool)
            joined_counted[: tail_index + 1] = counted[: tail_index + 1]  # The anchor may end the reply before.
            joined_counted[first:] = apart.counted
            found.append(EncodedExample(joined_ids, joined_counted))
            counted[: tail_index + 1] = False  # The earlier replies are learnt in that example.
            repeated += len(joined_ids)
            if repeated > MAX_REPEATED:
                raise too_many_examples(len(example.replies))
        if counted.any():
            found.append(EncodedExample(ids, counted))
        return found

    def _ids(self, text: str) -> list[int]:
        return self._engine.encode_batch_fast([text], add_special_tokens=False)[0].ids

    def _anchors(self, text: str, ids: np.ndarray) -> _Anchors:
        """Returns none if the tokenizer has taken one for text. Then each reply is tokenized apart.

        Older files of Llama's find an added token only after a space.
        """
        spelled = list(self._anchor.finditer(text))
        indices = np.flatnonzero(self._is_anchor[ids])
        if ids[indices].tolist() != [self._anchor_ids[token[0]] for token in spelled]:
            return _Anchors([], [])
        return _Anchors([token.start() for token in spelled], indices.tolist())

    def _mask_in_place(self, text: str, reply: Reply, reply_ids: np.ndarray) -> np.ndarray | bool | None:
        """Returns which of a reply's ids count, or None if that cannot be told."""
        if not reply.unlearnt:
            return True
        apart = self._reply_apart(text, reply)
        return apart.counted if np.array_equal(apart.ids, reply_ids) else None

    def _reply_apart(self, text: str, reply: Reply) -> EncodedExample:
        # Llama 2's tokenizer puts a space before any text, so there a character goes first to take the space.
        lead = _MERGES_WITH_NOTHING if self._adds_space else ""
        reply_text = text[reply.start : reply.stop]
        encoding = self._engine.encode(lead + reply_text, add_special_tokens=False)
        end_ids = []
        if not self._is_anchor[encoding.ids[-1]]:
            body = reply_text.removesuffix(reply.end_token).removesuffix(REAL)
            encoding = self._engine.encode(lead + body, add_special_tokens=False)
            end_ids = [self._engine.token_to_id(reply.end_token)]

        starts, stops = np.array(encoding.offsets, dtype=np.int64).reshape(-1, 2).T - len(lead)
        ids = np.array(encoding.ids + end_ids, dtype=np.int32)
        counted = np.ones(len(ids), dtype=bool)
        # A token belongs to the part in which it ends, since a word's token begins with the space before it.
        for part in reply.unlearnt:
            first, stop = np.searchsorted(stops, [part.start, part.stop], side="right")
            counted[first:stop] = False
        lead_tokens = np.searchsorted(starts, 0)
        return EncodedExample(ids[lead_tokens:], counted[lead_tokens:])

    @functools.cached_property
    def _adds_space(self) -> bool:
        return self._engine.encode("1", add_special_tokens=False).tokens != ["1"]
