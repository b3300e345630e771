"""Reads an example that another tool has turned into ids."""

import json
from typing import Any

import numpy as np

from trainer.chat.conversation import UnusableError
from trainer.chat.token_mask import EncodedExample
from trainer.errors import InputError
from trainer.formats import arrow_masks

Columns = dict[str, np.ndarray]


def read_tokenized(fields: dict[str, Any]) -> EncodedExample:
    """Reads transformers' masks beside the ids, or llm-foundry's turns, where the labels follow the input_ids."""
    has_turns = "turns" in fields
    try:
        stored_turns = _parsed(fields["turns"]) if has_turns else [fields]
        turns = [_columns(turn) for turn in stored_turns]
        example = _joined(turns) if has_turns or _labels_follow(turns[0]) else _masked(turns[0])
    except InputError as error:
        raise UnusableError(str(error)) from error
    except (LookupError, TypeError, ValueError, OverflowError) as error:
        raise UnusableError("its input_ids must be a list of ids, and its labels or masks lists to match.") from error
    if not example.counted[1:].any():
        raise UnusableError("it has no labels, so there is nothing to learn from it.")
    return example


def _parsed(value: Any) -> Any:
    return json.loads(value) if isinstance(value, str) else value


def _columns(turn: dict[str, Any]) -> Columns:
    names = ["input_ids", *filter(arrow_masks.may_mask, turn)]
    return {name: np.asarray(_parsed(turn[name])).astype(np.int64).ravel() for name in names}


def _labels_follow(columns: Columns) -> bool:
    """Whether the labels are the answer's ids, as llm-foundry once stored them, and not a copy of the input_ids."""
    ids = columns["input_ids"]
    labels = columns.get("labels")
    if labels is None or (labels < 0).any():
        return False
    if len(ids) == len(labels) > 2 and np.array_equal(ids[1:], labels[:-1]):
        raise UnusableError("its labels are the input_ids, shifted by one. Do not shift them.")
    return not np.array_equal(ids, labels)


def _joined(turns: list[Columns]) -> EncodedExample:
    ids = []
    counted = []
    for turn in turns:
        ids += [turn["input_ids"], turn["labels"]]
        counted += [np.zeros(len(turn["input_ids"]), bool), np.ones(len(turn["labels"]), bool)]
    return EncodedExample(np.concatenate(ids), np.concatenate(counted))


def _masked(columns: Columns) -> EncodedExample:
    ids = columns["input_ids"]
    masks = {name: values for name, values in columns.items() if name != "input_ids"}
    counted = np.logical_and.reduce([arrow_masks.counted(name, masks[name], lambda: ids, "it") for name in masks])
    if len(counted) != len(ids):
        raise ValueError("The lengths differ.")
    attended = np.flatnonzero(masks.get(arrow_masks.ATTENTION, np.ones(len(ids))))
    kept = slice(attended[0], attended[-1] + 1) if len(attended) else slice(0)
    return EncodedExample(ids[kept], counted[kept])
