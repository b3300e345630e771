"""Reads the files in `eval.tasks`: the trainer's own format, or the samples that lm-evaluation-harness has logged."""

import functools
import json
from collections.abc import Iterator, Sequence
from typing import Any

from trainer.errors import InputError
from trainer.prepare.files.file_names import stem_of
from trainer.prepare.inputs import Input
from trainer.prepare.readers import read_records
from trainer.prepare.readers.records import Record
from trainer.storage.folder import open_folder
from trainer.storage.textfile import bad_character
from trainer.tasks import logged_samples
from trainer.tasks.question import Question, Request

_EXAMPLE = '{"context": "Ice is frozen", "choices": ["water", "sand"], "answer": 0}'
_FORMATS = f"A task has multiple-choice questions, as lines like {_EXAMPLE}, or as lm_eval --log_samples writes them."


def task_names(paths: Sequence[str]) -> list[str]:
    """Returns each file's stem, which names its task."""
    paths_by_name: dict[str, str] = {}
    for path in paths:
        name = stem_of(path)
        if name in paths_by_name:
            raise InputError(
                f"eval.tasks has two tasks named {name}: {paths_by_name[name]} and {path}. Rename one of the files."
            )
        paths_by_name[name] = path
    return list(paths_by_name)


def read_questions(path: str) -> Iterator[Question]:
    """Yields a file's questions, and refuses any other kind of task."""
    rows = functools.partial(_rows, _find(path))
    first = next(rows(), None)
    if first is None:
        raise InputError(f"The task {path} has no questions. {_FORMATS}")
    is_logged = logged_samples.is_logged_sample(first.value)
    questions = logged_samples.questions_in(path, rows) if is_logged else map(_own_question, rows())
    for question in questions:
        for request in question.requests:
            problem = bad_character(request.context) or bad_character(request.continuation)
            if problem:
                raise InputError(f"{question.place}: {problem}")
        yield question


def _find(path: str) -> Input:
    parent, _, name = path.rpartition("/")
    folder = open_folder(parent or "/")
    size = folder.files().get(name)
    if size is None and name in folder.folders():
        raise InputError(f"eval.tasks names the folder {path}. List the task files in it, as in [a.jsonl, b.jsonl].")
    if size is None:
        raise InputError(
            f"eval.tasks names {path}, but there is no such file. Correct the path, or set eval.tasks=null."
        )
    return Input(path, size, version="", open=functools.partial(folder.open, name))


def _rows(file: Input) -> Iterator[Record]:
    for record in read_records(file, lambda columns, _: list(columns), "json"):
        if isinstance(record, InputError):
            raise record
        assert isinstance(record, Record)
        if not isinstance(record.value, dict):
            raise InputError(f"{record.place}: not a JSON object. {_FORMATS}")
        yield record


def _own_question(row: Record) -> Question:
    fields = row.value
    missing = [name for name in ("context", "choices", "answer") if name not in fields]
    if missing:
        raise InputError(f"{row.place}: the row has no {' and no '.join(missing)}. {_FORMATS}")
    context = fields["context"]
    choices = fields["choices"]
    answer = fields["answer"]

    if not isinstance(context, str):
        raise InputError(f"{row.place}: context is {_shown(context)}, but must be text.")
    are_texts = isinstance(choices, list) and all(isinstance(choice, str) and choice for choice in choices)
    if not are_texts or len(choices) < 2:
        raise InputError(f"{row.place}: choices is {_shown(choices)}, but must list two or more texts, none empty.")
    if isinstance(answer, bool) or answer not in range(len(choices)):
        raise InputError(
            f"{row.place}: answer is {_shown(answer)}, but must be the number of the right choice, "
            f"from 0 to {len(choices) - 1}."
        )
    requests = [Request(context, f" {choice}") for choice in choices]
    return Question(row.place, requests, [len(choice) for choice in choices], [int(answer)])


def _shown(value: Any) -> str:
    text = json.dumps(value, ensure_ascii=False)
    return text if len(text) <= 60 else f"{text[:60]}..."
