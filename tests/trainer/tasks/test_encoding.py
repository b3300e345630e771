"""A request's token ids, and its place in the samples."""

from pathlib import Path

import pytest

from tests.support.small import VOCAB
from tests.support.tasks import BEGIN, CHARACTERS, some_questions, write_task, write_tokenizer
from trainer.errors import InputError
from trainer.tasks.encoding import RequestEncoder
from trainer.tasks.question import Request
from trainer.tasks.samples import RequestSamples
from trainer.tasks.task import load_tasks
from trainer.tokens.tokenizer import read_tokenizer


def ids(text):
    return [CHARACTERS.index(char) for char in text]


def load(questions=None, vocab_size=VOCAB, seq_len=16):
    path = str(Path(write_task(questions)).absolute())
    [task] = load_tasks([path], read_tokenizer(write_tokenizer()), vocab_size, seq_len)
    return task


@pytest.mark.parametrize(
    ("context", "expected"),
    [
        ("ab", ([BEGIN, *ids("ab")], ids(" c"))),
        ("ab \n", ([BEGIN, *ids("ab")], ids(" \n c"))),
        ("<s>ab", ([BEGIN, *ids("ab")], ids(" c"))),
        ("", ([BEGIN], ids(" c"))),
    ],
)
def test_a_context_begins_once_and_gives_its_last_spaces_to_the_continuation(context, expected):
    assert RequestEncoder(read_tokenizer(write_tokenizer())).encode([Request(context, " c")]) == [expected]


def test_equal_choices_are_one_request_so_that_the_first_wins():
    task = load([{"context": "a", "choices": ["b", "c", "b"], "answer": 2}])
    assert task.questions[0].request_of_choice == (0, 1, 0) and len(task.request_lengths) == 2


def test_a_long_context_loses_its_beginning_with_a_warning(capsys):
    task = load([{"context": "abcdefgh", "choices": ["i", "jk"], "answer": 0}], seq_len=4)
    request = task.request(1, seq_len=4)
    assert (request.ids.tolist(), request.scored) == (ids("gh jk"), 3)
    assert "loses its beginning in 1 question of quiz" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "message"), [({"seq_len": 3}, "more than data.seq_len=3"), ({"vocab_size": 60}, "has 60 ids")]
)
def test_what_the_model_cannot_score_is_refused(options, message):
    with pytest.raises(InputError, match=f"quiz.jsonl, line .*{message}"):
        load(**options)


def test_packed_samples_hold_each_request_once_and_are_nearly_full():
    task = load(some_questions(300), seq_len=128)
    samples = RequestSamples.of(task, 128, packed=True)
    inputs = [(task.request_lengths[samples[index]] - 1).sum() for index in range(len(samples))]
    assert sorted(samples.requests) == list(range(len(task.request_lengths)))
    assert max(inputs) <= 128 and sum(inputs) > 0.95 * 128 * len(samples)
