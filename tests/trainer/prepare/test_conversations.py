"""Conversations through `trainer prepare`, against transformers' apply_chat_template."""

import itertools
import json
from pathlib import Path

import numpy as np
import pytest

from entrypoint.cli import main
from tests.support.in_process import train_here
from tests.support.prepared_chats import CHAT, PAIR, assistant, examples, ids_of, learnt, prepare, write_lines
from tests.support.published import END, TURN, write_model
from trainer.data.source import Source
from trainer.prepare import chunks, encode

pytestmark = pytest.mark.usefixtures("chat_tokenizer")


@pytest.mark.parametrize(
    ("template", "answers"),
    [
        ("headers.jinja", [f"yes{TURN}", f"assistant 🙂{TURN}"]),
        ("turns.jinja", [f"yes{TURN}", f"\n assistant 🙂 {TURN}"]),
        ("marked.jinja", [f"yes{END}", f"\n assistant 🙂 {END}"]),
        ("instruction", [f"yes{END}", f"\n assistant 🙂 {END}"]),
    ],
)
def test_the_ids_are_those_of_transformers_and_only_the_answers_count(template, answers):
    prepare(write_lines({"messages": CHAT}), template)
    assert examples() == [(ids_of(CHAT), answers)]


def test_a_flag_names_the_end_token_that_the_template_writes():
    prepare(write_lines({"messages": PAIR}), "marked.jinja", f"--end-token={TURN}")
    assert learnt() == [[f"3{TURN}"]]


def test_a_tools_call_counts_and_a_turn_without_weight_does_not():
    call = [{"function": {"name": "add", "arguments": {"a": 10, "b": "<é>", "c": None}}}]
    chat = [*PAIR, PAIR[0], {"role": "assistant", "tool_calls": call}, {"role": "tool", "content": "3"}, PAIR[1]]
    prepare(write_lines({"messages": [chat[0], chat[1] | {"weight": 0}, *chat[2:]]}))
    assert examples() == [(ids_of(chat), [json.dumps(call, ensure_ascii=False) + TURN, f"3{TURN}"])]


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ({"messages": [{"role": "narrator", "content": "x"}]}, "the role 'narrator'"),
        ({"messages": [{"role": "user", "content": [{"type": "image"}]}]}, "other than text"),
        ({"messages": [{"role": "user", "msg": "Hi"}, PAIR[1]]}, "message 1 has no content. Its other keys are msg"),
        ({"messages": [PAIR[0], assistant("3", weight=0.5)]}, "the weight 0.5"),
        ({"messages": "[{'role': 'user', 'content': 'Add"}, "neither JSON"),
        ({"messages": PAIR, "images": ["cat.png"]}, "--ignore-field images"),
        ({"question": "Which?", "choices": ["Ice", "Sand"], "answer": 0}, "its choices are not in its question"),
        ({"messages": [PAIR[0], assistant("", function_call={"name": "f", "arguments": "{a"})]}, "not an object"),
        ({"messages": [PAIR[0], {"role": "assistant", "tool_calls": [{}]}]}, "the call in message 2 has no name"),
        ({"input_ids": [1, 2, 3, 4], "labels": [2, 3, 4, 5]}, "Do not shift them"),
        ({"input_ids": [1, 2, 3, 4], "labels": [-100, 3, 4, 5]}, "Do not shift them"),
        ({"prompt": "Add.", "completion": '[{"role": "assistant", "content": "3'}, "neither JSON"),
        ({"messages": [PAIR[0], assistant("", tool_calls=[{"name": "f", "with": {"a": 1}}])]}, "but has with"),
        ({"messages": PAIR, "tools": [{"function": [{}, {}]}]}, "must be one object"),
        ({"messages": {"role": ["user", "assistant"], "content": ["Add."]}}, "differ in length"),
        ({"messages": "hello"}, "not a list"),
        ({"question": "Add."}, "Its fields are 'question'. Name its fields with --field"),
        ({"prompt": "\ud83d", "completion": "x"}, "surrogate"),
        ({"messages": [{"role": "tool", "content": "x"}, PAIR[1]]}, "refused it: This template has no role tool"),
    ],
)
def test_a_conversation_that_cannot_be_used_is_an_error_or_is_skipped_and_counted(record, cause, capsys):
    file = write_lines({"messages": PAIR}, record, {"messages": CHAT})
    prepare(file, "instruction", status=2)
    error = capsys.readouterr().err
    assert "chat.jsonl, line 2: " in error and cause in error and "--skip-broken" in error
    prepare(file, "instruction", "--skip-broken")
    assert [ids for ids, _ in examples()] == [ids_of(PAIR), ids_of(CHAT)] and "skipped: 1." in capsys.readouterr().err


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        (None, "has no chat template, as is usual for a base model"),
        ("{% for %}", "a mistake in line 1"),
        ("{{ cycler.__init__.__globals__.os.mkdir('ran') }}", "unsafe"),
        ("{{ messages[0].content }}", "message 2 has text, and the chat template has no place for that"),
        ("{% for m in messages %}{% endfor %}{% break %}", "cannot be compiled"),
    ],
)
def test_a_template_that_cannot_be_used_is_refused(template, cause, capsys):
    Path("mine.jinja").write_text(template or "")
    prepare(write_lines({"messages": PAIR}), template and "mine.jinja", status=2)
    assert cause in capsys.readouterr().err and not Path("ran").exists()


def test_it_continues_after_a_kill_and_refuses_another_template(monkeypatch, capsys):
    file = write_lines(*({"prompt": "x" * n, "completion": str(n)} for n in range(30)))
    prepare(file)
    Path("tokens").rename("whole")
    with monkeypatch.context() as patches, pytest.raises(ZeroDivisionError):
        patches.setattr(chunks, "_CHUNK_CHARACTERS", 500)
        patches.setattr(encode, "BOOKMARK_EVERY_S", 0)
        append, calls = encode.TokenWriter.append, itertools.count(-3)
        patches.setattr(encode.TokenWriter, "append", lambda *given: [append(*given), 1 / next(calls)])
        prepare(file)
    for _ in range(2):
        prepare(file)
    assert all(path.read_bytes() == Path("tokens", path.name).read_bytes() for path in Path("whole").iterdir())
    prepare(file, "instruction", status=2)
    Path("tokens/tokens.mask").unlink()
    with pytest.raises(Exception, match=r"tokens\.mask is missing"):
        Source("tokens", "x")


def test_llm_foundrys_turns_need_no_template():
    turns = [{"input_ids": [1, 2], "labels": [3]}, {"input_ids": [4], "labels": [5, 6]}]
    padded = {"input_ids": [7, 8, 9, 0], "labels": [-100, 8, 9, 0], "attention_mask": [1, 1, 1, 0]}
    prepare(write_lines({"turns": turns}, padded), template=None)
    source = Source("tokens", "x")
    assert source.read(0, source.length).tolist() == [*range(1, 10)]
    assert np.flatnonzero(source.counted(0, 9)).tolist() == [2, 4, 5, 7, 8]


def test_a_base_model_goes_out_with_the_template_that_it_has_learnt_and_stops_at_its_turns(small_config, capsys):
    write_model("base")
    prepare(write_lines(*[{"prompt": "Hi", "completion": "Hello"}] * 20))
    settings = ["model.init_from=base", "data.path=tokens", "data.val_path=", "data.seq_len=64", "train.max_steps=40"]
    for _ in range(2):
        train_here(small_config, "run.dir=run", *settings, "optim.lr=0.03", "train.stop_after_steps=20")
    assert main(["export", "run", "--out=model"]) == 0 and ids_of(CHAT, "model") == ids_of(CHAT)
    assert json.loads(Path("model/generation_config.json").read_text())["eos_token_id"] == [257, 258]
    capsys.readouterr()
    assert main(["generate", "model", "--chat", "--prompt=Hi", "--temperature=0"]) == 0
    assert capsys.readouterr().out == "Hello\n"
