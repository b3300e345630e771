"""Training on examples, on one rank."""

import collections
import json
from pathlib import Path

import numpy as np
import pytest
from transformers import AutoModelForCausalLM

from entrypoint.cli import main
from tests.support import faults
from tests.support.arrow import save_columns
from tests.support.examples import (
    example_data,
    examples_in,
    loss_by_example,
    loss_on,
    some_examples,
    write_examples,
)
from tests.support.in_process import train_here
from tests.support.peer import assert_follows_transformers, one_process
from tests.support.small import assert_same_curve, learnable_tokens, metrics, saved_steps, write_tokens
from tests.support.stages import stages
from trainer.errors import InputError


@pytest.fixture
def batches(monkeypatch):
    seen = []
    faults.before_step(lambda _step, _module, batch: seen.append(batch), monkeypatch.setattr)
    return seen


@pytest.mark.parametrize("micro_batch_size", [1, 8])
def test_packed_examples_follow_transformers_on_each_alone(train, monkeypatch, tmp_path, capsys, micro_batch_size):
    settings = example_data(tmp_path)
    peer, batches = one_process(train, monkeypatch, *settings)
    for _ in range(2):
        train(*settings, f"train.micro_batch_size={micro_batch_size}", "train.stop_after_steps=7")
    assert_follows_transformers(peer, batches, steps=12, loss_of=loss_by_example)
    assert metrics()[-1]["val_loss"] == pytest.approx(loss_on(peer, some_examples(21, 21)).item(), abs=1e-4)
    capsys.readouterr()
    assert main(["eval", "run", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["tokens"] == sum(len(answer) for _, answer in some_examples(21, 21))


def test_epochs_set_the_length_through_a_resume_with_another_batch(train, small_config, batches, tmp_path, capsys):
    examples = some_examples(150, 150)
    settings = [*example_data(tmp_path), "train.epochs=2", "optim.schedule=linear", "optim.min_lr=0"]
    assert main(["plan", "--json", f"--config={small_config}", *settings]) == 0
    planned = json.loads(capsys.readouterr().out)["config"]["train.max_steps"]
    train(*settings, "run.dir=whole")
    assert len(metrics("whole")) == planned > 12 and metrics("whole")[-1]["lr"] == 0
    train(*settings, "train.stop_after_steps=5")
    train(*settings)
    train(*settings)
    assert_same_curve("run", "whole", tolerance=0)
    assert "already finished" in capsys.readouterr().out

    batches.clear()
    train(*settings, "run.dir=smaller", "train.stop_after_steps=5")
    train(*settings, "run.dir=smaller", "train.global_batch_size=2")
    read = collections.Counter(str(each) for batch in batches for each in examples_in(batch.tokens.flatten(0, 1)))
    assert read == collections.Counter(str((list(map(int, p)), list(map(int, a)))) for p, a in examples * 2)


def test_epochs_count_anew_in_a_branch_on_other_data_whose_stage_gives_the_schedule(train, unbroken):
    data = write_tokens("other", learnable_tokens(16 * 20 + 1, seed=5))
    branch = [f"checkpoint.resume={unbroken}/checkpoints/step-00000012", f"data.path={data}", "train.epochs=1.2"]
    train(*branch, "optim.lr=0.02", "optim.schedule=constant", "run.dir=plain")
    assert [record["lr"] for record in metrics("plain")[12:]] == [0.02] * 3
    own = stages({"after_step": 12, "optim.lr": 0.03, "optim.schedule": "linear", "optim.min_lr": 0})
    for _ in range(2):
        train(*branch, own, "train.stop_after_steps=2")
    assert [record["lr"] for record in metrics()[12:]] == pytest.approx([0.02, 0.01, 0])
    with pytest.raises(InputError, match="only the schedule and train.only, and not data.seq_len"):
        train("train.epochs=1", stages({"after_step": 2, "data.seq_len": 8}))


def test_a_rollback_keeps_the_end_that_epochs_have_set_and_a_later_max_steps_replaces_it(train):
    train("train.epochs=1")
    assert main(["rollback", "run", "--to=4", "--skip-steps=20"]) == 0
    for _ in range(2):
        train("train.epochs=1", "train.stop_after_steps=3")
    assert saved_steps()[-1] == len(metrics()) == 9
    train_here("run/config.yaml", "run.dir=trial", "train.max_steps=2", "train.stop_after_steps=null")
    assert len(metrics("trial")) == 2


def test_held_out_examples_that_see_each_other_or_are_cut_draw_warnings(train, tmp_path, capsys):
    held_out = write_examples("long", some_examples(30, 0, longest=12))
    train(f"data.val_path={held_out}", "train.max_steps=1", "data.document_mask=false")
    told = capsys.readouterr().err
    assert main(["eval", "run"]) == 0
    for errors in (told, capsys.readouterr().err):
        assert "see each other" in errors and "too long for data.seq_len=16" in errors


def test_rows_that_trl_has_packed_are_taken_apart(train, tmp_path):
    settings, examples = example_data(tmp_path), some_examples(150, 150)
    rows = [examples[at : at + 3] for at in range(0, 150, 3)]
    save_columns(
        "set",
        input_ids=[[index for prompt, answer in row for index in prompt + answer] for row in rows],
        completion_mask=[[flag for p, a in row for flag in [0] * len(p) + [1] * len(a)] for row in rows],
        seq_lengths=[[len(prompt + answer) for prompt, answer in row] for row in rows],
    )
    train(*settings, "run.dir=files")
    train(*settings, "data.path=set")
    assert_same_curve("run", "files", tolerance=0)


def test_examples_and_text_are_mixed_held_out_and_shown(train, batches, tmp_path, capsys):
    examples = write_examples(tmp_path / "chat", some_examples(150, 3))
    text = write_tokens("text", learnable_tokens(16 * 99 + 1, seed=2))
    mix = [f"data.path=[{examples}, {text}]", "data.names=[chat, text]", "data.weights=[1, 1]"]
    train(*mix, "data.val_path=", "data.val_fraction=0.1")
    assert "warning" not in capsys.readouterr().err and list(metrics()[-1]["val_loss_by_source"]) == ["chat", "text"]
    assert main(["export", "run", "--out=model"]) == 0
    capsys.readouterr()
    assert main(["show", "run", "--step=3", "--json"]) == 0
    shown = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    labels = [np.where(each["counted"], each["ids"], -100)[1:].tolist() for each in shown]
    assert labels == batches[2].labels.flatten(0, 1).tolist()
    assert {(each["source"], "\u27e6" in each["marked"]) for each in shown} == {("chat", True), ("text", False)}
    assert main(["eval", "run", "--json", "data.document_mask=true", f"data.path={examples}", "data.weights=[]"]) == 0
    expected = loss_on(AutoModelForCausalLM.from_pretrained("model"), some_examples(150, 3)[135:])
    assert json.loads(capsys.readouterr().out)["val_loss"] == pytest.approx(expected.item(), abs=1e-4)


@pytest.mark.parametrize("side", ["left", "right"])
def test_an_arrow_set_with_labels_and_padding_trains_as_token_files_do(train, tmp_path, side):
    settings, columns = example_data(tmp_path), collections.defaultdict(list)
    for prompt, answer in [*some_examples(150, 150), ([5, 6], [])]:
        row = {"input_ids": prompt + answer, "labels": [-100] * len(prompt) + answer}
        for name, values in (row | {"attention_mask": [1] * len(prompt + answer)}).items():
            padding = [0 if name == "attention_mask" else 9] * (20 - len(values))  # Its labels do not mask the padding.
            columns[name].append(padding + values if side == "left" else values + padding)
    save_columns("set", **columns)
    train(*settings, "run.dir=files")
    train(*settings, "data.path=set")
    assert_same_curve("run", "files", tolerance=0)


def test_micro_batches_and_steps_with_nothing_to_count_harm_nothing(train, monkeypatch):
    def mask(step, _module, batch):
        batch.labels[: 1 if step != 2 else None] = -100

    faults.before_step(mask, monkeypatch.setattr)
    peer, batches = one_process(train, monkeypatch)
    train()
    assert_follows_transformers(peer, batches, steps=12, skipped=[2])


def test_a_resume_refuses_another_mask_or_packing(train, tmp_path):
    settings = example_data(tmp_path)
    train(*settings, "train.stop_after_steps=2")
    with pytest.raises(InputError, match="data.long_examples was cut, is skip"):
        train(*settings, "data.long_examples=skip")
    Path("examples.mask").write_bytes(b"\1" * Path("examples.mask").stat().st_size)
    with pytest.raises(InputError, match="holds other tokens"):
        train(*settings)
