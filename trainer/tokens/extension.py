"""Adds tokens to a BPE tokenizer. Every old id keeps its meaning, and the new ids follow the last old one."""

import collections
import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import tokenizers

from trainer.errors import InputError
from trainer.tokens.conversion import spell_bytes
from trainer.tokens.new_merges import LEAST_COUNT, AsciiMode, learn_merges
from trainer.tokens.text_sizes import is_byte_level
from trainer.tokens.tokenizer import Tokenizer

_BYTES_OF_UTF_8 = [*range(0xC0), *range(0xC2, 0xF5)]
_CHARACTER_COVERAGE = 0.9995  # As in SentencePiece, the rarest characters get no token, and stay bytes.


@dataclass(frozen=True)
class Extension:
    """An extended tokenizer, and what its new tokens are."""

    tokenizer: Tokenizer
    missing_bytes: int  # How many are bytes that the old one dropped from a text.
    joins_ascii: bool


def require_extensible(tokenizer: Tokenizer) -> None:
    model = json.loads(tokenizer.definition)["model"]
    if model["type"] != "BPE":
        raise InputError(f"{tokenizer.name} is a {model['type']} tokenizer, and only BPE has merges to add to.")
    for setting in ("continuing_subword_prefix", "end_of_word_suffix"):
        if model.get(setting):
            raise InputError(f"{tokenizer.name} has a {setting}. Only byte-level and SentencePiece's BPE are extended.")


def extend(tokenizer: Tokenizer, texts: Sequence[str], count: int, ascii_mode: AsciiMode) -> Extension:
    """Learns `count` tokens from the texts. Single bytes or characters that the vocabulary lacks come first."""
    require_extensible(tokenizer)
    spells_bytes = is_byte_level(json.loads(tokenizer.definition))
    singles = _missing_bytes(tokenizer) if spells_bytes else _missing_characters(tokenizer, texts)
    singles = singles[:count]
    with_singles = _with_tokens(tokenizer, singles, pairs=[])
    merges = learn_merges(with_singles.engine, texts, count - len(singles), ascii_mode)

    tokens = singles + merges.tokens
    if len(tokens) < count:
        fix = "Give more text, or lower --new-tokens"
        if not merges.joins_ascii:
            fix += ". --ascii-tokens yes would also learn from words in ASCII"
        raise InputError(f"--new-tokens is {count:,}, but the text repeats enough for only {len(tokens):,}. {fix}.")
    extended = _with_tokens(with_singles, merges.tokens, merges.pairs)
    model_file = None if spells_bytes else _extended_model_file(tokenizer, extended)
    return Extension(
        tokenizer=replace(extended, model_file=model_file),
        missing_bytes=len(singles) if spells_bytes else 0,
        joins_ascii=merges.joins_ascii,
    )


def _missing_bytes(tokenizer: Tokenizer) -> list[str]:
    """A byte-level vocabulary may lack a byte that its own corpus never had. Text with it then loses that byte."""
    spelled = (spell_bytes(bytes([byte])) for byte in _BYTES_OF_UTF_8)
    return [token for token in spelled if tokenizer.engine.token_to_id(token) is None]


def _missing_characters(tokenizer: Tokenizer, texts: Sequence[str]) -> list[str]:
    """Returns the texts' characters that the vocabulary spells in bytes, commonest first. No merge can make those."""
    engine = tokenizer.engine
    counts = collections.Counter[str]()
    for text in texts:
        counts.update(engine.normalizer.normalize_str(text) if engine.normalizer else text)

    missing = []
    to_cover = _CHARACTER_COVERAGE * counts.total()
    for character, count in sorted(counts.items(), key=lambda item: (-item[1], item[0])):
        if to_cover <= 0 or count < LEAST_COUNT:
            break
        to_cover -= count
        if not character.isascii() and engine.token_to_id(character) is None:
            missing.append(character)
    return missing


def _with_tokens(tokenizer: Tokenizer, tokens: Sequence[str], pairs: Sequence[tuple[str, str]]) -> Tokenizer:
    """Appends tokens to the vocabulary, and their merges after all the old ones."""
    definition: dict[str, Any] = json.loads(tokenizer.engine.to_str())
    model = definition["model"]
    # The library numbers added tokens from the end of the vocabulary, so they would move unless they stand in it.
    model["vocab"] = tokenizer.engine.get_vocab(with_added_tokens=True)
    model["vocab"] |= {token: index for index, token in enumerate(tokens, tokenizer.vocab_size)}
    model["merges"] += pairs
    engine = tokenizers.Tokenizer.from_str(json.dumps(definition))
    return replace(tokenizer, definition=engine.to_str())


def _extended_model_file(old: Tokenizer, extended: Tokenizer) -> bytes | None:
    """Returns SentencePiece's tokenizer.model with the new tokens. llama.cpp takes the order of merges from that."""
    if not old.model_file:
        return None
    from sentencepiece.sentencepiece_model_pb2 import ModelProto  # type: ignore[attr-defined]

    model = ModelProto.FromString(old.model_file)
    kinds = ModelProto.SentencePiece
    added = extended.engine.get_added_tokens_decoder()
    score = np.float32(min(piece.score for piece in model.pieces))
    for index in range(len(model.pieces), extended.vocab_size):
        kind = kinds.NORMAL
        if index in added:
            kind = kinds.CONTROL if added[index].special else kinds.USER_DEFINED
        score = np.nextafter(score - 1, -np.inf, dtype=np.float32)  # Llama 2's lowest is too large to take 1 from.
        model.pieces.add(piece=extended.engine.id_to_token(index), score=score, type=kind)
    return model.SerializeToString()
