"""Goes on with the training of a BPE tokenizer, from where its own merges leave a text.

The `tokenizers` library can only train from characters. So each old token is written as one character, its *symbol*,
and the library trains on words of symbols.
"""

import functools
import json
import re
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
import tokenizers

from trainer.tokens.conversion import merges_of
from trainer.tokens.text_sizes import SPACE_MARK, is_byte_level
from trainer.util.batched import batched

AsciiMode = Literal["auto", "yes", "no"]

LEAST_COUNT = 2  # What occurs only once is no token.
_MOST_PIECES = 32  # Of old tokens in a new one. Where each byte is a token, that is about ten Thai letters.
_FIRST_SYMBOL = 0x10000  # No character from here on is white space.
_TEXTS_AT_ONCE = 128
# ASCII, and the signs and punctuation that English text has beside it.
_ENGLISH = re.compile(r"[\x00-\xbf\u2000-\u2bff]*")


@dataclass(frozen=True)
class NewMerges:
    """New tokens in the order of their rank, and each pair that makes one of them."""

    tokens: list[str]
    pairs: list[tuple[str, str]]
    joins_ascii: bool  # Whether a new token may be all ASCII.


class _Traits(NamedTuple):
    """What decides whether a token may merge with its neighbour."""

    may_merge: bool
    begins_word: bool
    is_english: bool


def learn_merges(engine: tokenizers.Tokenizer, texts: Sequence[str], count: int, ascii_mode: AsciiMode) -> NewMerges:
    """Learns up to `count` tokens. Unless they may be ASCII, no merge joins two tokens that English text has."""
    encoded = list(_encoded(engine, texts))
    joins_ascii = ascii_mode == "yes"
    if ascii_mode == "auto":
        english_pairs = sum(np.count_nonzero(batch.english_pairs) for batch in encoded)
        all_pairs = sum(np.count_nonzero(batch.pairs) for batch in encoded)
        joins_ascii = bool(2 * english_pairs > all_pairs)

    token_of = {index: token for token, index in engine.get_vocab().items()}

    def spelled(symbols: str) -> str:
        return "".join(token_of[ord(symbol) - _FIRST_SYMBOL] for symbol in symbols)

    alphabet = {chr(_FIRST_SYMBOL + index) for batch in encoded for index in np.unique(batch.ids).tolist()}
    words = (batch.words(joins_ascii) for batch in encoded)
    # A learnt token may spell an old one that no merge leads to. So it learns some to spare.
    learnt = _train(words, alphabet, 2 * min(count, sum(len(batch.ids) for batch in encoded)))
    kept: dict[str, str] = {}  # The symbols of each new token.
    for symbols in learnt:
        token = spelled(symbols)
        if len(kept) < count and engine.token_to_id(token) is None:
            kept.setdefault(token, symbols)

    ranks = {symbols: rank for rank, symbols in enumerate([*alphabet, *kept.values()])}
    pairs = [(spelled(left), spelled(right)) for left, right in merges_of(ranks)]
    return NewMerges(list(kept), pairs, joins_ascii)


def _train(words: Iterator[str], alphabet: set[str], count: int) -> list[str]:
    """Returns the tokens that the library learns from words of symbols, in the order in which it learns them."""
    learner = tokenizers.Tokenizer(tokenizers.models.BPE())
    learner.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=len(alphabet) + count,
        min_frequency=LEAST_COUNT,
        initial_alphabet=list(alphabet),
        max_token_length=_MOST_PIECES,
        show_progress=False,
    )
    learner.train_from_iterator(words, trainer)
    vocabulary = learner.get_vocab()
    return sorted(vocabulary.keys() - alphabet, key=vocabulary.__getitem__)


@dataclass(frozen=True)
class _Batch:
    """The ids of some texts, one after the other. The other two arrays are about each id and the next."""

    ids: np.ndarray
    pairs: np.ndarray  # Whether the two may merge.
    english_pairs: np.ndarray  # Whether they may, and English text could have both.

    def words(self, joins_ascii: bool) -> str:
        """Returns the ids as symbols, with a space between any two that must not merge."""
        may_merge = self.pairs if joins_ascii else self.pairs & ~self.english_pairs
        breaks = np.flatnonzero(~may_merge) + 1
        code_points = np.insert(self.ids + _FIRST_SYMBOL, breaks, ord(" "))
        return code_points.astype("<u4").tobytes().decode("utf-32-le")


def _encoded(engine: tokenizers.Tokenizer, texts: Sequence[str]) -> Iterator[_Batch]:
    traits_of = functools.cache(_TraitFinder(engine).traits_of)
    for some_texts in batched(texts, _TEXTS_AT_ONCE):
        encodings = [each for each in engine.encode_batch(some_texts, add_special_tokens=False) if len(each)]
        if not encodings:
            continue
        ids = np.concatenate([np.array(each.ids, dtype=np.int32) for each in encodings])
        # A word is what the tokenizer splits a text into before it merges. A merge across two would never apply.
        goes_on = np.concatenate([np.diff(np.array(each.word_ids), prepend=-1) == 0 for each in encodings])

        distinct_ids, places = np.unique(ids, return_inverse=True)
        traits = np.array([traits_of(index) for index in distinct_ids.tolist()])
        may_merge, begins_word, is_english = traits[places].T
        pairs = goes_on[1:] & ~begins_word[1:] & may_merge[:-1] & may_merge[1:]
        yield _Batch(ids, pairs, english_pairs=pairs & is_english[:-1] & is_english[1:])


class _TraitFinder:
    def __init__(self, engine: tokenizers.Tokenizer) -> None:
        self._engine = engine
        self._is_byte_level = is_byte_level(json.loads(engine.to_str()))
        self._added_ids = engine.get_added_tokens_decoder().keys()

    def traits_of(self, index: int) -> _Traits:
        """SentencePiece's kind does not split a text into words, so there only letters and the space before merge."""
        token = str(self._engine.id_to_token(index))
        if self._is_byte_level:
            text = tokenizers.decoders.ByteLevel().decode([token])
            may_merge = True
        else:
            text = token.replace(SPACE_MARK, " ")
            may_merge = all(unicodedata.category(character)[0] in "LM" for character in text.removeprefix(" "))
        return _Traits(
            may_merge=may_merge and index not in self._added_ids,
            begins_word=text.startswith(" "),
            is_english=bool(_ENGLISH.fullmatch(text)),
        )
