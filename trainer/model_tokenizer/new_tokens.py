"""The tokens that a run's tokenizer has and its first weights have never seen, each with its old pieces."""

import json
from dataclasses import dataclass, replace

import tokenizers

from trainer.tokens.tokenizer import Tokenizer, is_markup

Pieces = dict[int, list[int]]  # By a new token's id: the ids that the base model's tokenizer gives its text.


@dataclass(frozen=True)
class NewTokens:
    base: Tokenizer  # The one that the weights know.
    pieces: Pieces  # A token whose text that one drops has none.


def find_new_tokens(of_model: Tokenizer, of_run: Tokenizer, stored_rows: int, vocab_size: int) -> NewTokens | None:
    """A new token may lie beyond the `stored_rows`, or take a row that the model has to spare, as Qwen's have.

    A marker, such as a turn's token, keeps a stored row. A chat model's tokenizer often only renames those.
    """
    base = _within(of_model, stored_rows)
    old_ids = base.engine.get_vocab()
    added = of_run.engine.get_added_tokens_decoder()
    pieces = {}
    for token, index in of_run.engine.get_vocab().items():
        is_marker = index in added and (added[index].special or is_markup(token))
        if old_ids.get(token) == index or index >= vocab_size or (is_marker and index < stored_rows):
            continue
        if index in added:
            pieces[index] = base.engine.encode(token, add_special_tokens=False).ids
        else:  # It is spelled as the vocabulary spells, and may be only a part of a character.
            pieces[index] = [piece.id for piece in base.engine.model.tokenize(token)]
    if not pieces:
        return None
    if of_run.end_token:  # The base is to be scored with the same tokens around a text.
        base = base.with_document_ids(of_run.begin_id, of_run.end_id)
    return NewTokens(base, pieces)


def _within(tokenizer: Tokenizer, rows: int) -> Tokenizer:
    """Leaves out the tokens that have no row. Someone may have put an extended tokenizer beside the old weights."""
    if tokenizer.vocab_size <= rows:
        return tokenizer
    definition = json.loads(tokenizer.engine.to_str())
    definition["added_tokens"] = [token for token in definition["added_tokens"] if token["id"] < rows]
    model = definition["model"]
    if model["type"] == "BPE":
        kept = {token: index for token, index in model["vocab"].items() if index < rows}
        model["vocab"] = kept
        model["merges"] = [
            [left, right] for left, right in model["merges"] if {left, right, left + right} <= kept.keys()
        ]
    return replace(tokenizer, definition=tokenizers.Tokenizer.from_str(json.dumps(definition)).to_str())
