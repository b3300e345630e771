"""Conversations to ids, with the mask of those that count in the loss."""

import collections
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from trainer.errors import InputError
from trainer.prepare.conversations import TOKENIZED, Tokenized, form_of, read_conversation
from trainer.prepare.documents import Fields, format_of, read_passages
from trainer.prepare.inputs import Input
from trainer.tokens.chat import ChatEncoder, Conversation, Rendered
from trainer.tokens.tokenizer import Tokenizer


class Examples(NamedTuple):
    encoded: list[tuple[np.ndarray, np.ndarray]]  # The ids of each, and whether they count.
    turn_ends: dict[str, int]  # How many end with each id. "None" stands for no token.
    unusable: list[str]  # The place and the fault of each record that is left out.


def first_record(source: Input, format_name: str | None) -> dict:
    """Returns the fields of a file's first record that can be read, or none."""
    if (format_name or format_of(source.name)) == "text":
        return {}
    try:
        records = (each for each in read_passages(source, None, format_name, True) if isinstance(each, Fields))
        value = next(records, Fields({}, "")).value
    except InputError:  # Reading it in earnest will say what is wrong.
        return {}
    return {str(name).strip().lower(): item for name, item in value.items()} if isinstance(value, dict) else {}


def is_tokenized(record: dict) -> bool:
    return (form_of(record) or [""])[0] in TOKENIZED


def check_template(tokenizer: Tokenizer, first: dict) -> None:
    """Refuses a template that is missing or broken, unless the `first` record shows that none is needed."""
    if not is_tokenized(first):
        ChatEncoder.of(tokenizer)


def encode_examples(tokenizer: Tokenizer, records: Sequence[Fields]) -> Examples:
    found: list[Rendered | Tokenized] = []
    unusable = []
    for value, place in records:
        try:
            example = read_conversation(value)
            if not isinstance(example, Tokenized):
                found.append(_render(tokenizer, example))
            elif 0 <= example.ids.min() <= example.ids.max() < tokenizer.vocab_size:
                found.append(example)
            else:
                raise InputError(f"it has ids that {tokenizer.name} lacks.")
        except (InputError, RecursionError) as error:
            unusable.append(f"{place}: {error if isinstance(error, InputError) else 'it is nested too deeply.'}")
    rendered = [each for each in found if isinstance(each, Rendered)]
    ids = iter(ChatEncoder.of(tokenizer).encode(rendered) if rendered else [])
    encoded = [next(ids) if isinstance(each, Rendered) else (each.ids, each.counted) for each in found]
    return Examples(encoded, collections.Counter(str(each.turn_end_id) for each in rendered), unusable)


def _render(tokenizer: Tokenizer, conversation: Conversation) -> Rendered:
    rendered = ChatEncoder.of(tokenizer).render(conversation)
    if rendered.turn_end_id is None:
        raise InputError(
            "the chat template ends its last answer with no token, so the model would not learn to stop. "
            "Write {{ eos_token }} after each answer in the template."
        )
    return rendered
