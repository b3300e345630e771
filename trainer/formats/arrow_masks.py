"""The columns of an Arrow set that say which ids count in the loss, as transformers and TRL write them."""

import re
from collections.abc import Callable

import numpy as np

from trainer.errors import InputError

ATTENTION = "attention_mask"
USUAL = ("labels", "loss_mask", "completion_mask", "assistant_masks", ATTENTION)
_LABELS = re.compile(r"(label|target)(s|_ids)?")
# These are 0 where an id does not count. Under another name, such as prompt_mask, a 0 may mean the opposite.
_FLAGS = re.compile(r"(attention|loss|labels?|completion|assistant(_tokens)?)_masks?|loss_weights?")
_OTHERS = re.compile(r"(?!special_tokens)(.*_)?masks?")


def may_mask(column: str) -> bool:
    return any(names.fullmatch(column) for names in (_LABELS, _FLAGS, _OTHERS))


def unmasked(column: str, values: np.ndarray) -> np.ndarray:
    """Returns where a column masks nothing: a label masks if it is negative, and a flag if it is 0."""
    if values.dtype.kind in "Of":  # Only objects and floats can hold a null, which masks too.
        values = np.nan_to_num(values.astype(float), nan=-1)
    return values >= 0 if _LABELS.fullmatch(column) else values > 0


def counted(column: str, values: np.ndarray, read_ids: Callable[[], np.ndarray], place: str) -> np.ndarray:
    """Returns which ids a column lets count. Refuses one that masks some in a way that cannot be followed."""
    kept = unmasked(column, values)
    if kept.all() or _FLAGS.fullmatch(column):
        return kept
    if not _LABELS.fullmatch(column):
        refuse_if_masked(column, values, place, "what a 0 means there is not known. Rename it loss_mask if it is one")
    if (values[kept] != read_ids()[kept]).any():
        refuse_if_masked(column, values, place, "its other labels are not the ids at their places. Do not shift them")
    return kept


def refuse_if_masked(column: str, values: np.ndarray, place: str, reason: str) -> None:
    if not unmasked(column, values).all():
        raise InputError(
            f"{place} has masked positions, by its {column} column, but {reason}. "
            "To train on all positions, remove that column."
        )


def without_padding(starts: np.ndarray, attended: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the start and the length of each row, from its first attended id to its last, if it has a label."""
    attended_at = np.flatnonzero(attended)
    bounds = np.searchsorted(attended_at, np.append(starts, len(attended)))  # Of each row, within `attended_at`.
    is_filled = np.diff(bounds) > 0
    firsts = attended_at[bounds[:-1][is_filled]]
    stops = attended_at[bounds[1:][is_filled] - 1] + 1

    # A row's first id is never a label, since nothing comes before it.
    labels_at = np.flatnonzero(labels)
    has_label = np.searchsorted(labels_at, stops) > np.searchsorted(labels_at, firsts + 1)
    return firsts[has_label], (stops - firsts)[has_label]
