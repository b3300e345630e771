"""A multiple-choice question, and the rule by which lm-evaluation-harness picks the model's answer to it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np


class Request(NamedTuple):
    """One choice as the model scores it: by the log-likelihood of the continuation after the context."""

    context: str
    continuation: str


@dataclass(frozen=True)
class Question:
    place: str  # The file and the line.
    requests: list[Request]  # One for each choice.
    choice_lengths: list[int]  # In characters. `acc_norm` divides each log-likelihood by its choice's length.
    answers: list[int]  # The right choices. Some of the harness's questions have several, and a few have none.


def picks(log_likelihoods: Sequence[float], choice_lengths: Sequence[int]) -> dict[str, int]:
    """Returns the choice that each kind of accuracy takes for the model's answer. A tie goes to the first."""
    with np.errstate(divide="ignore", invalid="ignore"):  # An empty choice has no length, and so never wins.
        per_character = np.divide(log_likelihoods, choice_lengths)
    return {"acc": int(np.argmax(log_likelihoods)), "acc_norm": int(np.argmax(per_character))}
