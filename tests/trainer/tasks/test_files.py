"""Both formats of a task's file. The harness's own logs, and the accuracies that it has reported, are the reference."""

import gzip
import json
import re
from pathlib import Path

import pytest

from tests.support.tasks import HARNESS_FILES, some_questions, write_task
from trainer.errors import InputError
from trainer.tasks.files import read_questions, task_names
from trainer.tasks.question import Request, picks

GOOD = {"context": "Ice is frozen", "choices": ["water", "sand"], "answer": 0}
# For each logged task, where its documents say which choices are right.
ANSWERS = {
    "digits_as_target": lambda doc: [doc["choices"].index(doc["right"])],
    "several_right": lambda doc: doc["labels"],
    "no_context": lambda doc: [0],
}


def read(path):
    return list(read_questions(str(Path(path).absolute())))


def logged_rows(name):
    return [
        json.loads(line) for line in gzip.decompress((HARNESS_FILES / f"{name}.jsonl.gz").read_bytes()).splitlines()
    ]


def test_a_space_joins_the_context_and_the_choice():
    [question] = read(write_task([GOOD | {"answer": 1.0, "id": "other fields do no harm"}]))
    assert question.requests == [Request("Ice is frozen", " water"), Request("Ice is frozen", " sand")]
    assert (question.choice_lengths, question.answers) == ([5, 4], [1])


@pytest.mark.parametrize("way", ["with a byte order mark", "UTF-16", "CRLF", "as an indented array", "compressed"])
def test_a_file_is_read_however_it_was_saved(way):
    rows = [*some_questions(), GOOD | {"context": "น้ำแข็ง\u2028é"}]
    text = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)
    content = {
        "with a byte order mark": text.encode("utf-8-sig"),
        "UTF-16": text.encode("utf-16"),
        "CRLF": text.replace("\n", "\r\n\r\n").encode(),
        "as an indented array": json.dumps(rows, indent=2).encode(),
        "compressed": gzip.compress(text.encode()),
    }
    Path("saved.jsonl").write_bytes(content[way])
    assert [each.requests for each in read("saved.jsonl")] == [each.requests for each in read(write_task(rows))]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (GOOD | {"answer": 2}, "answer is 2, but must be the number of the right choice, from 0 to 1"),
        (GOOD | {"answer": -1}, "answer is -1"),
        (GOOD | {"answer": "water"}, 'answer is "water"'),
        (GOOD | {"answer": True}, "answer is true"),
        (GOOD | {"answer": [0]}, "answer is [0]"),
        (GOOD | {"choices": ["water"]}, "two or more texts"),
        (GOOD | {"choices": ["water", ""]}, "none empty"),
        (GOOD | {"choices": "water, sand"}, "two or more texts"),
        (GOOD | {"context": None}, "context is null"),
        (GOOD | {"context": "\ud800"}, "surrogate"),
        ({"question": "What is ice?", "answer": "water"}, "no context and no choices. A task has multiple-choice"),
        ([1, 2], "not a JSON object"),
    ],
)
def test_a_bad_row_is_refused_by_its_line(row, message):
    with pytest.raises(InputError, match=f"quiz.jsonl, line 2: .*{re.escape(message)}"):
        read(write_task([GOOD, row]))


def test_what_is_no_file_of_questions_is_refused():
    Path("empty.jsonl").touch()
    Path("folder").mkdir()
    Path("cut.jsonl").write_text(json.dumps(GOOD)[:-5])
    for path, message in (("empty.jsonl", "no questions"), ("folder", "the folder"), ("gone/a", "no such file")):
        with pytest.raises(InputError, match=message):
            read(path)
    with pytest.raises(InputError, match="line 1: not valid JSON"):
        read("cut.jsonl")


def test_a_task_is_named_by_its_files_stem():
    paths = ["/a/arc.v2.jsonl.gz", "s3://b/samples_piqa_2027-01-02T06-48-47.123.jsonl"]
    assert task_names(paths) == ["arc.v2", "samples_piqa_2027-01-02T06-48-47.123"]
    with pytest.raises(InputError, match="two tasks named arc"):
        task_names(["/easy/arc.jsonl", "/hard/arc.json"])


def test_a_task_is_read_from_s3(s3):
    from trainer.storage.folder import open_folder

    open_folder(f"{s3.url}/tasks").write("quiz.jsonl", Path(write_task()).read_bytes())
    assert len(list(read_questions(f"{s3.url}/tasks/quiz.jsonl"))) == 13


@pytest.mark.parametrize("name", json.loads((HARNESS_FILES / "scores.json").read_text()))
def test_logged_samples_give_the_tasks_own_answers_and_the_harnesss_accuracies(name):
    questions = read(HARNESS_FILES / f"{name}.jsonl.gz")
    rows = logged_rows(name)
    answers_of = ANSWERS.get(name, lambda doc: [doc["label"]])
    assert [question.answers for question in questions] == [answers_of(row["doc"]) for row in rows]
    for question, row in zip(questions, rows, strict=True):
        choices = list("ABCDE") if name == "letters" else row["doc"].get("contexts") or row["doc"]["choices"]
        assert question.choice_lengths == [len(choice) for choice in choices]
        log_likelihoods = [float(value) for value, _ in row["filtered_resps"][: len(choices)]]
        for kind, pick in picks(log_likelihoods, question.choice_lengths).items():
            assert (pick in question.answers) == row[kind]


@pytest.mark.parametrize(
    ("name", "kind"),
    [("generation", "generate_until"), ("last_word", "loglikelihood"), ("perplexity", "loglikelihood_rolling")],
)
def test_other_kinds_of_task_are_refused_by_name(name, kind):
    with pytest.raises(InputError, match=rf"{name}.jsonl.gz, line 1: this is a .*\({kind}\)"):
        read(HARNESS_FILES / f"{name}.jsonl.gz")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"acc": 0.37}, "scores its questions by code of its own"),  # As TruthfulQA's second task does.
        ({"acc": None, "acc_norm": None, "metrics": ["f1", "em"]}, "has no accuracy, but f1, em"),
        ({"target": "-1", "acc": 0.0, "acc_norm": 0.0}, "answers are withheld"),
        ({"filtered_resps": []}, "not a sample as lm_eval"),
    ],
)
def test_logged_samples_that_follow_another_rule_are_refused(changes, message):
    rows = [{key: value for key, value in (row | changes).items() if value is not None} for row in logged_rows("facts")]
    with pytest.raises(InputError, match=message):
        read(write_task(rows))


def test_an_answer_that_the_log_does_not_show_is_not_guessed():
    row = logged_rows("blanks")[0]
    row["arguments"]["gen_args_2"] = {"arg_0": "A third context", "arg_1": " was too large."}
    row["filtered_resps"].append(["-1", "False"])
    with pytest.raises(InputError, match="only where there are two choices"):
        read(write_task([row]))


def answers_in(rows):
    return [question.answers for question in read(write_task(rows))]


def test_a_target_may_be_a_truth_value_or_mix_indices_with_texts():
    rows = logged_rows("text_as_target")
    expected = [[row["doc"]["label"]] for row in rows]
    for row in rows[::2]:
        label = row["doc"]["label"]
        row["target"] = str(bool(label) if label < 2 else label)
    assert {"True", "False"} & {row["target"] for row in rows} and answers_in(rows) == expected


def test_a_task_with_no_accuracy_gets_its_answers_from_its_logged_correlation():
    rows = logged_rows("digits_as_target")
    expected = [ANSWERS["digits_as_target"](row["doc"]) for row in rows]
    for row, [answer] in zip(rows, expected, strict=True):
        del row["acc"], row["acc_norm"]
        row |= {"metrics": ["mcc"], "mcc": [answer, 0]}
    assert answers_in(rows) == expected


def test_arguments_may_be_lists_and_the_first_questions_contexts_equal():
    rows = logged_rows("blanks")
    expected = [[row["doc"]["label"]] for row in rows]
    for row in rows:
        row["arguments"] = [list(request.values()) for request in row["arguments"].values()]
    same = {
        "arguments": [rows[0]["arguments"][0]] * 2,
        "filtered_resps": [[-1.0, False]] * 2,
        "acc": 1.0,
        "acc_norm": 1.0,
    }
    assert answers_in([rows[0] | same, *rows]) == [[0], *expected]


def test_the_order_of_a_rows_keys_does_not_matter():
    rows = logged_rows("facts")
    turned = json.loads(json.dumps(rows), object_pairs_hook=lambda pairs: dict(reversed(pairs)))
    assert read(write_task(turned)) == read(write_task(rows))
