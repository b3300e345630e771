"""Reads the questions from a file that `lm_eval --log_samples` has written, as of lm-evaluation-harness 0.4.

A row has each choice's context and continuation, with any shots. It does not have the task's settings, so it leaves
open what its `target` means, and which delimiter stands before a choice. But it has the log-likelihoods of the model
that the harness ran, and whether that model was right. So the reader tries each convention, and takes one that
reproduces the logged accuracies. A task that no convention fits is scored by code of its own, and is refused.
"""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from trainer.errors import InputError
from trainer.prepare.readers.records import Record
from trainer.tasks.question import Question, Request, picks
from trainer.util.prefix import common_prefix

_ACCURACIES = ("acc", "acc_norm")
# What the harness itself computes for a multiple-choice task.
_USUAL_METRICS = {*_ACCURACIES, "acc_bytes", "acc_mutual_info", "exact_match", "f1", "mcc", "brier_score", "likelihood"}
_BETWEEN_SHOTS = ("\n\n", "\n", "")  # The harness's default comes first.
_INDICES = re.compile(r"False|True|\d{1,9}|\[\d{1,9}(, \d{1,9})*\]")  # One right choice, or a list of them.
_ONLY_MULTIPLE_CHOICE = "The trainer scores only multiple-choice tasks. Run this one with lm_eval on an export."


@dataclass(frozen=True)
class _Sample:
    """One logged question."""

    place: str
    requests: list[Request]
    target: str
    doc_texts: set[str]  # All texts in the data set's own row.
    log_likelihoods: list[float]  # Those of the model that the harness ran.
    accuracies: dict[str, float]  # Whether that model was right, by the kinds of accuracy that the task logs.
    logged_answer: int | None  # The metrics f1 and mcc log it.

    @property
    def contexts_vary(self) -> bool:
        """Whether the choices are contexts for one continuation, as in Winogrande. `target` is then no answer."""
        return len({request.context for request in self.requests}) > 1


class _Convention(NamedTuple):
    """One way to fill in what the rows leave open."""

    answer_from: Literal["index", "text", "accuracy"]  # With "index", a target that is no number is still text.
    delimiter: str  # What stands before a choice: at the start of a continuation, or after the shots in a context.


def is_logged_sample(fields: dict[str, Any]) -> bool:
    return "arguments" in fields and "doc" in fields


def questions_in(path: str, rows: Callable[[], Iterator[Record]]) -> Iterator[Question]:
    """Yields the questions. `rows` reads the file from its beginning."""
    # Where all choices are the same, a question does not show whether its contexts or its continuations vary.
    telling = (sample for sample in map(_sample, rows()) if len(set(sample.requests)) > 1)
    conventions = _conventions_for(next(telling, None) or _sample(next(rows())))
    convention = _find_convention(path, conventions, map(_sample, rows()))
    for row in rows():
        yield _question(_sample(row), convention)


def _sample(row: Record) -> _Sample:
    try:
        return _read_sample(row.value, row.place)
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise InputError(f"{row.place}: not a sample as lm_eval 0.4 logs it with --log_samples.") from error


def _read_sample(fields: dict[str, Any], place: str) -> _Sample:
    arguments = [_as_list(request, "arg") for request in _as_list(fields["arguments"], "gen_args")]
    other_kind = _other_kind(arguments)
    if other_kind:
        raise InputError(f"{place}: this is a {other_kind}. {_ONLY_MULTIPLE_CHOICE}")
    metrics = fields.get("metrics", ())
    accuracies = {name: fields[name] for name in _ACCURACIES if name in fields}
    if not accuracies and not (metrics and _USUAL_METRICS.issuperset(metrics)):
        raise InputError(
            f"{place}: this task has no accuracy, but {', '.join(metrics) or 'other metrics'}. {_ONLY_MULTIPLE_CHOICE}"
        )

    # For that metric, the harness scores each choice a second time, with no context.
    choices = len(arguments) // 2 if "acc_mutual_info" in fields else len(arguments)
    requests = [Request(*request) for request in arguments[:choices]]
    log_likelihoods = [float(fields["filtered_resps"][index][0]) for index in range(choices)]
    logged_answer = next((fields[name][0] for name in ("f1", "mcc") if isinstance(fields.get(name), list)), None)
    doc_texts = set(_texts_in(fields["doc"]))
    return _Sample(place, requests, str(fields["target"]), doc_texts, log_likelihoods, accuracies, logged_answer)


def _as_list(items: dict[str, Any] | list[Any], prefix: str) -> list[Any]:
    """The harness logs a list as an object with numbered keys. Its early versions log it as it is."""
    if isinstance(items, dict):
        return [items[f"{prefix}_{number}"] for number in range(len(items))]
    return list(items)


def _texts_in(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _texts_in(item)


def _other_kind(arguments: list[list[Any]]) -> str | None:
    """Names the kind of task that has such requests, with the harness's `output_type`, unless it is multiple choice."""
    first = arguments[0]
    if len(first) == 1:
        return "perplexity task (loglikelihood_rolling)"
    if isinstance(first[1], dict):
        return "generation task (generate_until)"
    if len(first) > 2:
        return "task with images or sound"
    if len(arguments) == 1:
        return "task with one continuation and no choices (loglikelihood)"
    if not all(isinstance(text, str) for request in arguments for text in request):
        raise TypeError
    return None


def _find_convention(path: str, conventions: list[_Convention], samples: Iterator[_Sample]) -> _Convention:
    """Returns a convention that reproduces all logged accuracies.

    In a small file, several may. The one wins that gives the most questions an answer, and then the one whose choices
    most often stand in the data set's rows.
    """
    answered = dict.fromkeys(conventions, 0)
    found_in_doc = dict.fromkeys(answered, 0)
    for sample in samples:
        for convention in list(answered):
            question = _question(sample, convention)
            if _reproduces(question, sample):
                answered[convention] += bool(question.answers)
                found_in_doc[convention] += sample.doc_texts.issuperset(_choices(sample, convention))
            else:
                del answered[convention]
        if not answered:
            logged = " and ".join(f"{name}={value}" for name, value in sample.accuracies.items()) or "answer"
            raise InputError(
                f"{sample.place}: the usual rule for multiple choice does not give the logged {logged}. So this task "
                "scores its questions by code of its own, or the file joins tasks of different forms. Give each task "
                "its own file, or run this one with lm_eval on an export."
            )
    best = max(answered, key=lambda convention: (answered[convention], found_in_doc[convention]))
    if not answered[best]:
        raise InputError(f"No question in {path} has a right answer. Is it a test split whose answers are withheld?")
    return best


def _conventions_for(sample: _Sample) -> list[_Convention]:
    """Lists the conventions that a file with this question may follow, the most usual first."""
    if sample.contexts_vary:
        return [_Convention("accuracy", delimiter) for delimiter in _BETWEEN_SHOTS]
    shared = common_prefix([request.continuation for request in sample.requests])
    delimiters = [shared[:length] for length in range(len(shared) + 1)]
    delimiters.sort(key=lambda delimiter: not delimiter.isspace())
    return [_Convention(answer_from, delimiter) for delimiter in delimiters for answer_from in ("index", "text")]


def _question(sample: _Sample, convention: _Convention) -> Question:
    choices = _choices(sample, convention)
    if convention.answer_from == "accuracy":
        answers = _answers_by_accuracy(sample)
    elif convention.answer_from == "index" and _INDICES.fullmatch(sample.target):
        answers = _answers_by_index(sample)
    else:
        answers = [choices.index(sample.target)] if sample.target in choices else []
    return Question(sample.place, sample.requests, [len(choice) for choice in choices], answers)


def _choices(sample: _Sample, convention: _Convention) -> list[str]:
    """Returns the choices' own texts: the continuations without the delimiter, or the contexts without the shots."""
    delimiter = convention.delimiter
    if convention.answer_from != "accuracy":
        return [request.continuation.removeprefix(delimiter) for request in sample.requests]
    contexts = [request.context for request in sample.requests]
    if not delimiter:
        return contexts
    shots, last_delimiter, _ = common_prefix(contexts).rpartition(delimiter)
    return [context.removeprefix(shots + last_delimiter) for context in contexts]


def _answers_by_index(sample: _Sample) -> list[int]:
    digits = sample.target.replace("False", "0").replace("True", "1")
    indices = map(int, re.findall(r"\d+", digits))
    return [index for index in indices if index < len(sample.requests)]


def _answers_by_accuracy(sample: _Sample) -> list[int]:
    """Of two choices, the right one is the logged model's pick if that was right, and otherwise the other."""
    if len(sample.requests) != 2 or "acc" not in sample.accuracies:
        raise InputError(
            f"{sample.place}: this question's choices are its contexts, and lm_eval does not log which is right. "
            "The trainer can work that out only where there are two choices, and the task has the metric acc."
        )
    first, second = sample.log_likelihoods
    pick = int(second > first)
    return [pick if sample.accuracies["acc"] else 1 - pick]


def _reproduces(question: Question, sample: _Sample) -> bool:
    has_other_answer = question.answers and sample.logged_answer not in (None, *question.answers)
    if has_other_answer:
        return False
    picked = picks(sample.log_likelihoods, question.choice_lengths)
    return all(logged == (picked[name] in question.answers) for name, logged in sample.accuracies.items())
