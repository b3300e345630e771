"""A task as token ids. Every rank holds all tasks, so it keeps no text, and stores a question's shots only once."""

import functools
import hashlib
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from trainer.errors import InputError
from trainer.tasks.encoding import EncodedRequest, RequestEncoder
from trainer.tasks.files import read_questions, task_names
from trainer.tasks.question import Question
from trainer.tokens.tokenizer import DOUBT, Tokenizer
from trainer.util import console
from trainer.util.batched import batched
from trainer.util.plural import count_of
from trainer.util.prefix import common_prefix

_QUESTIONS_AT_ONCE = 64  # The tokenizer keeps about 100 bytes for each token of a batch.


class ScoredIds(NamedTuple):
    """A request's ids, as the model reads them. Its log-likelihood is that of the last `scored` ids."""

    ids: np.ndarray
    scored: int


@dataclass(frozen=True, slots=True)
class EncodedQuestion:
    """A question's requests are its distinct choices. Equal choices share one, so that rounding cannot part them."""

    ids: np.ndarray  # The ids with which all requests begin, and then each request's own.
    bounds: tuple[int, ...]  # Where in `ids` each request's own begin, and where the last end.
    scored: tuple[int, ...]  # The length of each request's continuation.
    request_of_choice: tuple[int, ...]
    choice_lengths: tuple[int, ...]
    answers: tuple[int, ...]
    answer_bytes: int  # Those of the first right choice's continuation, or 0 if no choice is right.

    @property
    def lengths(self) -> list[int]:
        """The number of ids in each request."""
        return [self.bounds[0] + stop - start for start, stop in itertools.pairwise(self.bounds)]

    def request(self, index: int, seq_len: int) -> ScoredIds:
        """Returns a request. As in the harness, one that is too long for a sample loses its first ids."""
        shared = self.ids[: self.bounds[0]]
        own = self.ids[self.bounds[index] : self.bounds[index + 1]]
        return ScoredIds(np.concatenate([shared, own])[-(seq_len + 1) :], self.scored[index])


@dataclass(frozen=True)
class Task:
    """A task's requests are numbered through its questions, in order."""

    name: str
    questions: list[EncodedQuestion]

    @functools.cached_property
    def first_requests(self) -> np.ndarray:
        """The number of each question's first request, and then the count of all requests."""
        return np.cumsum([0, *(len(question.scored) for question in self.questions)])

    @functools.cached_property
    def request_lengths(self) -> np.ndarray:
        return np.array([length for question in self.questions for length in question.lengths])

    @functools.cached_property
    def digest(self) -> str:
        digest = hashlib.sha256()
        for question in self.questions:
            digest.update(question.ids.tobytes())
            digest.update(repr([question.bounds, question.scored, question.answers]).encode())
        return digest.hexdigest()

    def request(self, number: int, seq_len: int) -> ScoredIds:
        question = int(np.searchsorted(self.first_requests, number, side="right")) - 1
        return self.questions[question].request(number - self.first_requests[question], seq_len)


def load_tasks(paths: Sequence[str], tokenizer: Tokenizer | None, vocab_size: int, seq_len: int) -> list[Task]:
    """Reads and encodes the tasks, and refuses any that a model cannot score in samples of `seq_len` tokens."""
    if not paths:
        return []
    if not tokenizer or DOUBT in tokenizer.settings:
        raise InputError("eval.tasks needs the model's tokenizer, and none is known. Name it with data.tokenizer.")
    encoder = RequestEncoder(tokenizer)
    tasks = []
    for name, path in zip(task_names(paths), paths, strict=True):
        task = Task(name, list(_encoded_questions(path, encoder, vocab_size, seq_len)))
        _warn_of_cut_questions(task, seq_len)
        tasks.append(task)
    return tasks


def _encoded_questions(path: str, encoder: RequestEncoder, vocab_size: int, seq_len: int) -> Iterator[EncodedQuestion]:
    for questions in batched(read_questions(path), _QUESTIONS_AT_ONCE):
        requests = [request for question in questions for request in question.requests]
        encoded = iter(encoder.encode(requests))
        for question in questions:
            choices = list(itertools.islice(encoded, len(question.requests)))
            for choice in choices:
                _check(choice, question.place, vocab_size, seq_len)
            yield _compact(question, choices)


def _check(choice: EncodedRequest, place: str, vocab_size: int, seq_len: int) -> None:
    if not choice.context:
        raise InputError(f"{place}: the context is empty, and the tokenizer has no begin or end token to put there.")
    if not choice.continuation:
        raise InputError(f"{place}: one of the choices adds no token to its context, so it cannot be scored.")
    if len(choice.continuation) > seq_len:
        raise InputError(
            f"{place}: one of the choices has {len(choice.continuation):,} tokens, more than data.seq_len={seq_len}."
        )
    largest_id = max(*choice.context, *choice.continuation)
    if largest_id >= vocab_size:
        raise InputError(f"{place}: the text has the token id {largest_id:,}, but the model has {vocab_size:,} ids.")


def _compact(question: Question, choices: list[EncodedRequest]) -> EncodedQuestion:
    distinct = [choice for index, choice in enumerate(choices) if choice not in choices[:index]]
    shared = common_prefix([request.context for request in distinct])
    own_parts = [request.context[len(shared) :] + request.continuation for request in distinct]
    answer = question.requests[question.answers[0]].continuation if question.answers else ""
    return EncodedQuestion(
        ids=np.fromiter(itertools.chain(shared, *own_parts), dtype=np.int32),
        bounds=tuple(itertools.accumulate(map(len, own_parts), initial=len(shared))),
        scored=tuple(len(request.continuation) for request in distinct),
        request_of_choice=tuple(map(distinct.index, choices)),
        choice_lengths=tuple(question.choice_lengths),
        answers=tuple(question.answers),
        answer_bytes=len(answer.encode()),
    )


def _warn_of_cut_questions(task: Task, seq_len: int) -> None:
    cut = sum(max(question.lengths) > seq_len + 1 for question in task.questions)
    if cut:
        console.warn(
            f"With data.seq_len={seq_len}, the context loses its beginning in {count_of(cut, 'question')} of "
            f"{task.name}, as in lm_eval with that max_length. The longest has {task.request_lengths.max():,} tokens."
        )
