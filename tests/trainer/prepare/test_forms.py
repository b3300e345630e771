"""Records as the common sets publish them. Each must give the ids that transformers gives its conversation."""

import csv
import json
import struct
from pathlib import Path

import pandas
import pyarrow
import pytest
from pyarrow import parquet

from tests.support.prepared_chats import (
    PAIR,
    TEMPLATES,
    assistant,
    examples,
    ids_of,
    learnt,
    prepare,
    user,
    write_lines,
)
from tests.support.published import TURN
from trainer.data.source import Source

QUESTION = PAIR[0]["content"]
SYSTEM = {"role": "system", "content": "Be brief."}
MAIL = '{"from": "ann@example.org", "text": "Hi"}'
TWO_TURNS = [user("First?"), assistant("One."), *PAIR]


@pytest.fixture(autouse=True)
def _with_a_template(chat_tokenizer):
    Path("base/chat_template.jinja").write_text(TEMPLATES["all"])


def as_json_lines(records):
    return write_lines(*records)


def as_csv_of_json(records):
    with Path("chat.csv").open("w", newline="", encoding="utf-8-sig") as stream:
        writer = csv.writer(stream)
        writer.writerow(records[0])
        for record in records:
            writer.writerow(json.dumps(cell) if isinstance(cell, list | dict) else cell for cell in record.values())
    return "chat.csv"


def as_csv_of_python(records):
    pandas.DataFrame(records).to_csv("chat.csv")
    return "chat.csv"


def as_csv_of_numpy(records):
    """As `datasets` writes CSV: its lists are NumPy's arrays, with no commas."""
    pyarrow.Table.from_pylist(records).to_pandas().to_csv("chat.csv", index=False)
    return "chat.csv"


def as_parquet(records):
    parquet.write_table(pyarrow.Table.from_pylist(records), "chat.parquet")
    return "chat.parquet"


def as_json_lines_of_a_table(records):
    return write_lines(*pyarrow.Table.from_pylist(records).to_pylist())


def as_parquet_of_json(records):
    columns = {
        name: pyarrow.array([json.dumps(each[name]) for each in records], pyarrow.json_()) for name in records[0]
    }
    parquet.write_table(pyarrow.table(columns), "chat.parquet")
    return "chat.parquet"


each_storage = pytest.mark.parametrize(
    "store",
    [
        as_json_lines,
        as_csv_of_json,
        as_csv_of_python,
        as_csv_of_numpy,
        as_parquet,
        as_json_lines_of_a_table,
        as_parquet_of_json,
    ],
)

FORMS = {
    "OpenAI": ({"messages": [SYSTEM, *PAIR]}, [SYSTEM, *PAIR]),
    "OpenAI's parts": (
        {"messages": [each | {"content": [{"type": "text", "text": each["content"]}]} for each in PAIR]},
        PAIR,
    ),
    "ShareGPT": (
        {"conversations": [{"from": "human", "value": QUESTION}, {"from": "gpt", "value": "3"}], "id": 7},
        PAIR,
    ),
    "JumpStart": ({"dialog": TWO_TURNS}, TWO_TURNS),
    "Bedrock": (
        {
            "system": [{"text": "Be brief."}],
            "messages": [each | {"content": [{"text": each["content"]}]} for each in PAIR],
        },
        [SYSTEM, *PAIR],
    ),
    "capitals": ({"Prompt": QUESTION, "Completion": "3"}, PAIR),
    "TRL": ({"prompt": PAIR[:1], "completion": PAIR[1:]}, PAIR),
    "a text, and messages for its answer": ({"prompt": QUESTION, "completion": PAIR[1:]}, PAIR),
    "messages, and a text for their answer": ({"messages": PAIR[:1], "response": "3"}, PAIR),
    "parts": ({"prompt": [{"type": "text", "text": QUESTION}], "completion": [{"type": "text", "text": "3"}]}, PAIR),
    "JSON as text": ({"prompt": MAIL, "completion": json.dumps(PAIR)}, [user(MAIL), assistant(json.dumps(PAIR))]),
    "a question twice": ({"instruction": QUESTION, "question": QUESTION, "output": "3"}, PAIR),
    "no images": ({"messages": PAIR, "images": [], "options": {"temperature": 0.7}}, PAIR),
    "pairs with a context": ({"conversation": [{"instruction": "Add.", "input": "1, 2", "output": "3"}]}, PAIR),
    "Dolly": ({"instruction": "Add.", "context": "1, 2", "response": "3", "category": "open_qa"}, PAIR),
    "a prompt with its context": ({"prompt": QUESTION, "context": "1, 2", "response": "3"}, PAIR),
    "Alpaca": ({"instruction": QUESTION, "input": "", "output": 3, "text": "Below is an instruction."}, PAIR),
    "only an input": ({"instruction": "", "input": QUESTION, "output": "3"}, PAIR),
    "history": ({"instruction": QUESTION, "output": "3", "history": [["First?", "One."]]}, TWO_TURNS),
    "Orca": ({"system_prompt": "Be brief.", "question": QUESTION, "response": "3"}, [SYSTEM, *PAIR]),
    "GSM8K": ({"question": QUESTION, "answer": "3"}, PAIR),
    "a class": ({"question": QUESTION, "answer": "3", "label": 0}, PAIR),
    "FLAN": ({"inputs": QUESTION, "targets": "3"}, PAIR),
    "LIMA": ({"conversations": ["First?", "One.", QUESTION, "3"]}, TWO_TURNS),
    "Capybara": (
        {"conversation": [{"input": "First?", "output": "One."}, {"input": QUESTION, "output": "3"}]},
        TWO_TURNS,
    ),
    "UltraFeedback": ({"prompt": QUESTION, "chosen": PAIR, "rejected": TWO_TURNS, "messages": PAIR}, PAIR),
}


@each_storage
def test_each_form_is_read_from_each_kind_of_file(store, subtests):
    for name, (record, messages) in FORMS.items():
        with subtests.test(name):
            prepare(store([record]), None, f"--out={name}")
            source = Source(name, name)
            assert source.read(0, source.length).tolist() == ids_of(messages, "base")


def tool(name, parameter):
    schema = {"type": "object", "properties": {parameter: {"type": "string"}}}
    return {"type": "function", "function": {"name": name, "parameters": schema}}


def with_call(name, arguments):
    call = {"type": "function", "function": {"name": name, "arguments": arguments}}
    return [user('It\'s "high"?'), assistant("Wait.", tool_calls=[call]), {"role": "tool", "content": "3 m"}, PAIR[1]]


@each_storage
def test_calls_and_tools_keep_their_own_keys_in_each_kind_of_file(store):
    records = [
        {"tools": [tool("tide", "port")], "messages": with_call("tide", {"port": 'Quay\'s "end"'})},
        {"tools": [tool("wind", "mast")], "messages": with_call("wind", {"mast": "é\n"})},
    ]
    records = json.loads(json.dumps(records, sort_keys=True))  # pyarrow 23 would sort the keys as it stores them.
    prepare(store(records), None)
    assert [ids for ids, _ in examples()] == [ids_of(each["messages"], tools=each["tools"]) for each in records]


ARGUMENTS = {"port": "North", "depth": None}
CALL = {"name": "tide", "arguments": ARGUMENTS}
FUNCTION = tool("tide", "port")["function"]
WITH_CALL = with_call("tide", ARGUMENTS)
ASKED = WITH_CALL[0]["content"]
TOOL_FORMS = {
    "arguments as text": {
        "tools": json.dumps([tool("tide", "port")]),
        "messages": with_call("tide", json.dumps(ARGUMENTS)),
    },
    "encoded twice": {
        "tools": [json.dumps(tool("tide", "port"))],
        "messages": with_call("tide", json.dumps(json.dumps(ARGUMENTS))),
    },
    "tools in a message": {"messages": [user(ASKED, tools=[FUNCTION]), *WITH_CALL[1:]]},
    "functions": {
        "functions": [FUNCTION],
        "messages": [
            user(ASKED),
            assistant("Wait.", function_call={"name": "tide", "arguments": json.dumps(ARGUMENTS)}),
            {"role": "function", "name": "tide", "content": "3 m"},
            PAIR[1],
        ],
    },
    "ShareGPT": {
        "tools": json.dumps([FUNCTION]),
        "conversations": [
            {"from": "human", "value": ASKED},
            {"from": "gpt", "value": "Wait."},
            {"from": "function_call", "value": json.dumps(CALL)},
            {"from": "observation", "value": "3 m"},
            {"from": "gpt", "value": "3"},
        ],
    },
    "Bedrock": {
        "toolConfig": {"tools": [{"toolSpec": {"name": "tide", "inputSchema": {"json": FUNCTION["parameters"]}}}]},
        "messages": [
            user([{"text": ASKED}]),
            assistant([{"text": "Wait."}, {"toolUse": {"toolUseId": "", "name": "tide", "input": ARGUMENTS}}]),
            user([{"toolResult": {"toolUseId": "", "content": [{"text": "3 m"}]}}]),
            assistant([{"text": "3"}]),
        ],
    },
    "Anthropic": {
        "tools": [{"name": "tide", "input_schema": FUNCTION["parameters"]}],
        "messages": [
            user(ASKED),
            assistant([{"type": "text", "text": "Wait."}, {"type": "tool_use", "name": "tide", "input": ARGUMENTS}]),
            user([{"type": "tool_result", "content": "3 m"}]),
            PAIR[1],
        ],
    },
}


@pytest.mark.parametrize("name", TOOL_FORMS)
def test_each_form_of_a_call_is_learnt_as_an_object_with_its_own_nulls(name):
    prepare(write_lines(TOOL_FORMS[name]), None)
    call = f"Wait. Call {json.dumps(CALL)}{TURN}"
    assert examples() == [(ids_of(WITH_CALL, tools=[tool("tide", "port")]), [call, f"3{TURN}"])]


@pytest.mark.parametrize(
    "answer",
    [
        assistant("3", reasoning="Sum."),
        assistant("3", thinking="Sum."),
        assistant([{"reasoningContent": {"reasoningText": {"text": "Sum."}}}, {"text": "3"}]),
        assistant([{"type": "thinking", "thinking": "Sum."}, {"type": "text", "text": "3"}]),
    ],
)
def test_each_form_of_reasoning_reaches_the_template(answer):
    prepare(write_lines({"messages": [PAIR[0], answer]}), None)
    assert learnt() == [[f"(Sum.)3{TURN}"]]


def test_mds_columns_of_bytes_are_text():
    columns = {"column_names": ["prompt", "response"], "column_encodings": ["bytes"] * 2, "column_sizes": [None] * 2}
    header = json.dumps(columns).encode()
    row = struct.pack("<II", len(QUESTION), 1) + QUESTION.encode() + b"3"
    start = 12 + len(header)
    Path("shard.mds").write_bytes(struct.pack("<III", 1, start, start + len(row)) + header + row)
    prepare("shard.mds", None)
    assert examples() == [(ids_of(PAIR), [f"3{TURN}"])]


@pytest.mark.parametrize("store", [as_json_lines, as_parquet])
def test_field_names_any_other_fields(store):
    record = {
        "Title": "Add.",
        "body": "1, 2",
        "best": {"texts": ["3"]},
        "why": "Sum.",
        "mood": "Be brief.",
        "output": "no",
    }
    names = ["prompt=title", "context=body", "answer=best.texts.0", "reasoning=why", "system=mood"]
    prepare(store([record]), None, *(f"--field={name}" for name in names))
    assert [ids for ids, _ in examples()] == [ids_of([SYSTEM, PAIR[0], assistant("3", reasoning_content="Sum.")])]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--field=promt=a"], "Did you mean prompt?"),
        (["--field=prompt=a", "--field=prompt=b"], "two fields for the prompt"),
        (["--field=answer=reply"], "needs one field 'reply', and has 'prompt', 'completion'"),
        (["--field=answer=completion", "--text-key=prompt"], "does not go with"),
    ],
)
@pytest.mark.parametrize("store", [as_json_lines, as_csv_of_json])
def test_a_wrong_field_is_named(flags, cause, store, capsys):
    prepare(store([{"prompt": "a", "completion": "b"}]), None, *flags, status=2)
    assert cause in capsys.readouterr().err


PREFERENCES = [
    {"prompt": QUESTION, "chosen": "3", "rejected": "4"},
    {"prompt": QUESTION, "chosen": PAIR, "rejected": [PAIR[0], assistant("4")], "text": "Add."},
    {"prompt": PAIR[:1], "chosen": PAIR, "rejected": [assistant("4")]},
    {"conversations": PAIR[:1], "chosen": PAIR[1], "rejected": assistant("4")},
    {"prompt": QUESTION, "messages": [PAIR[0], assistant("4")], "chosen": "3", "rejected": "4"},
]


@pytest.mark.parametrize("record", PREFERENCES)
@pytest.mark.parametrize("store", [as_json_lines, as_csv_of_python, as_parquet])
def test_a_preference_pair_is_refused_by_name_until_its_better_answer_is_asked_for(record, store, capsys):
    prepare(store([record]), None, status=2)
    assert "it is a preference pair, with chosen and rejected" in capsys.readouterr().err
    prepare(store([record]), None, "--field=answer=chosen")
    assert examples() == [(ids_of(PAIR), [f"3{TURN}"])]


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ({"message_id": "a", "parent_id": None, "role": "prompter", "text": "Hi"}, "message tree, with parent_id"),
        ({"message_tree_id": "a", "prompt": {"text": "Hi", "replies": []}}, "message tree, with message_tree_id"),
        ({"conversation_id": 1, "role": "user", "text": "Hi"}, "a single message"),
    ],
)
@pytest.mark.parametrize("flags", [[], ["--chat"]])
@pytest.mark.parametrize("store", [as_json_lines, as_parquet])
def test_pieces_of_conversations_are_refused_by_name(record, cause, flags, store, capsys):
    prepare(store([record]), None, *flags, status=2)
    assert cause in capsys.readouterr().err


@pytest.mark.parametrize(
    "mark", [{"weight": 0}, {"weight": "0.0"}, {"train": "no"}, {"label": "False"}, {"masked": True}]
)
def test_a_marked_answer_is_context_and_a_marked_record_is_left_out(mark, capsys):
    marked = [user("First?"), assistant("One.", **mark), *PAIR]
    bad_record = {"prompt": "Who?", "completion": "Go away."} | ({"label": 0} if "masked" in mark else mark)
    prepare(write_lines({"messages": marked}, bad_record), None)
    assert examples() == [(ids_of(TWO_TURNS), [f"3{TURN}"])]
    said = capsys.readouterr().err
    assert "says not to learn them: 1.\nAnswers that are only context, because a mark" in said


@pytest.mark.parametrize(
    "answer",
    [
        assistant(
            [{"text": " No. ", "train": False}, {"text": f"Yes {TURN}.", "train": True}, {"text": " Oh ", "weight": 0}]
        ),
        assistant(f" No. Yes {TURN}. Oh ", train_detail=[{"begin_offset": 5, "end_offset": 19, "train": True}]),
    ],
)
def test_a_marked_part_stays_out_of_the_loss_though_the_template_trims(answer):
    prepare(write_lines({"messages": [PAIR[0], answer]}), "headers.jinja")
    assert learnt() == [[f"Yes {TURN}.", TURN]]


@each_storage
def test_empty_answers_and_questions_are_left_out_and_counted(store, capsys):
    pairs = [(QUESTION, None), (QUESTION, "3"), (QUESTION, " "), ("", "3")]
    prepare(store([{"instruction": question, "output": answer} for question, answer in pairs]), None)
    assert examples() == [(ids_of(PAIR), [f"3{TURN}"])]
    said = capsys.readouterr().err
    assert "an empty answer, or none: 2." in said and "an empty question, or none: 1." in said


def test_an_empty_answer_or_a_greeting_within_a_conversation_is_only_context():
    messages = [assistant("Welcome."), user("First?"), assistant(""), *PAIR]
    prepare(write_lines({"messages": messages}), None)
    assert examples() == [(ids_of(messages), [f"3{TURN}"])]


@pytest.mark.parametrize(
    ("record", "flags"),
    [
        ({"prompt": "Who?", "completion": "Go away.", "label": 0}, ["--field=answer=completion"]),
        ({"conversation": [{"input": "Who?", "output": "Go away.", "weight": 0}]}, []),
        ({"input_ids": [1, 2], "labels": [-100, 2], "weight": 0}, []),
    ],
)
def test_a_mark_holds_in_every_form(record, flags):
    prepare(write_lines(record, {"prompt": QUESTION, "completion": "3"}), None, *flags)
    assert learnt() == [[f"3{TURN}"]]


def test_what_is_empty_or_ignored_inside_a_field_does_not_stop_the_job():
    with_image = user([{"type": "image", "url": "cat.png"}, {"type": "text", "text": QUESTION}])
    records = [{"turn": [with_image], "answers": {"text": texts}, "images": ["cat.png"]} for texts in ([], ["3"])]
    flags = ["--field=messages=turn", "--field=answer=answers.text.0", "--ignore-field=images"]
    prepare(write_lines(*records), None, *flags)
    assert examples() == [(ids_of(PAIR), [f"3{TURN}"])]


def test_a_file_with_nothing_to_learn_is_refused_with_the_cause(capsys):
    prepare(write_lines({"messages": PAIR[:1]}), None, status=2)
    assert "There is nothing to learn in" in capsys.readouterr().err


def test_a_record_with_a_text_is_a_document_where_there_is_no_template_or_that_is_asked_for(capsys):
    file = write_lines({"instruction": "Add.", "output": "3", "text": "Add. 3"})
    prepare(file, None, "--text-key=text", "--out=asked")
    Path("base/chat_template.jinja").unlink()
    prepare(file, None)
    assert not Source("asked", "x").has_examples and not Source("tokens", "x").has_examples
    assert "With --chat-template, instruction and output" in capsys.readouterr().out
    assert json.loads(Path("tokens/manifest.json").read_text())["format_version"] == 1


def test_a_conversation_after_many_documents_is_not_taken_for_one(capsys):
    documents = [{"text": "Words.", "messages": None}] * 150
    prepare(as_parquet([*documents, {"text": "Add. 3", "messages": PAIR}]), None, "--skip-broken", status=2)
    assert "row 151: this is a conversation, but the first records are documents" in capsys.readouterr().err


@pytest.mark.parametrize("flags", [[], ["--chat"]])
def test_a_title_above_the_header_is_the_cause_that_is_given(flags, capsys):
    Path("chat.csv").write_text("Sums, 2024\n\nquestion,answer,source\nAdd.,3,me\n")
    prepare("chat.csv", None, *flags, status=2)
    assert "line 1: this seems to be a title, above the header in line 3" in capsys.readouterr().err


def test_two_columns_of_one_name_are_refused(capsys):
    Path("chat.csv").write_text("question,answer,Answer\nAdd.,3,4\n")
    prepare("chat.csv", None, status=2)
    assert "two columns are called answer" in capsys.readouterr().err


def test_the_report_names_the_fields_and_shows_an_example_and_the_lengths(capsys):
    short = {"messages": [user("Hi\x1b", mood="glad"), assistant("Yo")], "source": "web", "empty": ""}
    prepare(write_lines(short, {"question": QUESTION, "answer": "3" * 50}), None)
    lengths = [len(ids) for ids, _ in examples()]
    said = capsys.readouterr().out
    assert f"  | Hi\\x1b{TURN}<|head|>assistant\n  | \u27e6Yo{TURN}\u27e7\n" in said
    assert (
        "Fields used, and in how many records: messages=messages (1), prompt=question (1), answer=answer (1)." in said
    )
    assert "Fields ignored, and in how many records: source (1), mood (in messages) (1)." in said
    assert f"the shortest has {lengths[0]}," in said and f"the longest {lengths[1]}." in said

    prepare("chat.jsonl", None)  # Finished files give the same report.
    assert capsys.readouterr().out.partition("\n")[2] == said.partition("\n")[2]
