"""Tasks in a run and in `trainer eval`, against transformers."""

import dataclasses
import json
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

from entrypoint.cli import main
from tests.support import faults
from tests.support.families import SMALL_FAMILIES, write_family
from tests.support.in_process import QuietLink
from tests.support.small import assert_same_curve, metrics, saved_steps, stored_tensors
from tests.support.tasks import HARNESS_FILES, peer_scores, some_questions, with_quiz, write_task
from trainer.errors import InputError, Status
from trainer.job.device_kinds import DEVICE_KINDS
from trainer.model.llama import Llama


def evaluated(capsys, *arguments):
    capsys.readouterr()
    assert main(["eval", *arguments, "--json"]) == 0
    return json.loads(capsys.readouterr().out)


@pytest.fixture
def evaluation_passes(monkeypatch):
    """Gets the `starts` of each forward pass that does not train."""
    passes = []

    def note(_model, _tokens, _labels, starts=None, *_, **__):
        if not torch.is_grad_enabled():
            passes.append(starts)

    faults.before(Llama, "forward", note, monkeypatch.setattr)
    return passes


@pytest.mark.parametrize("packed", [True, False])
def test_a_run_and_eval_give_the_scores_of_transformers(train, monkeypatch, capsys, evaluation_passes, packed):
    kind = dataclasses.replace(DEVICE_KINDS["cpu"], compiles_each_shape=not packed)
    monkeypatch.setitem(DEVICE_KINDS, "cpu", kind)
    train(*with_quiz(), "data.val_path=null", "eval.every_steps=0")
    requests = sum(len(set(question["choices"])) for question in some_questions())
    assert all((starts is not None) == packed for starts in evaluation_passes)
    assert (2 * len(evaluation_passes) < requests) == packed

    assert main(["export", "run", "--out=model"]) == 0
    expected = peer_scores(AutoModelForCausalLM.from_pretrained("model"))
    assert metrics()[-1]["tasks"]["quiz"] == expected and "val_loss" not in metrics()[-1]
    assert evaluated(capsys, "run")["tasks"]["quiz"] == expected
    assert evaluated(capsys, "model", "eval.tasks=quiz.jsonl", "data.seq_len=16")["tasks"]["quiz"] == expected


@pytest.mark.parametrize("model_type", SMALL_FAMILIES)
def test_eval_gives_any_familys_model_its_whole_context(capsys, model_type):
    peer = write_family(model_type)
    questions = some_questions(longest_context=40)
    assert evaluated(capsys, "base", *with_quiz(questions))["tasks"]["quiz"] == peer_scores(peer, questions, seq_len=64)


@pytest.mark.parametrize("setting", ["train.precision=fp32", "train.precision=bf16"])
def test_training_is_the_same_bit_for_bit_with_tasks(train, setting):
    train("run.dir=plain", setting)
    train(*with_quiz(), setting, "eval.every_steps=5", "train.stop_after_steps=7")
    train(*with_quiz(), setting, "eval.every_steps=5")
    assert_same_curve("run", "plain", tolerance=0)
    ours, plain = (stored_tensors(f"{run}/checkpoints/step-00000012") for run in ("run", "plain"))
    torch.testing.assert_close(ours, plain, rtol=0, atol=0)


def test_a_stop_does_not_wait_for_the_questions(train, monkeypatch, capsys, evaluation_passes):
    link = QuietLink()
    faults.before(
        Llama, "forward", lambda *_, **__: setattr(link, "stop_requested", bool(evaluation_passes)), monkeypatch.setattr
    )
    assert train(*with_quiz(some_questions(300)), "data.val_path=null", link=link) == Status.STOPPED
    assert len(evaluation_passes) <= 2 and saved_steps()[-1] == 5 and "tasks" not in metrics()[-1]
    assert "dropped the evaluation of step 5" in capsys.readouterr().out


def test_a_later_stage_scores_at_its_own_length(train):
    train(*with_quiz(), "stages=[{after_step: 6, data.seq_len: 32}]")
    assert main(["export", "run", "--out=model"]) == 0
    assert metrics()[-1]["tasks"]["quiz"] == peer_scores(AutoModelForCausalLM.from_pretrained("model"), seq_len=32)


def test_a_task_without_a_tokenizer_is_refused_before_the_first_step(train):
    with pytest.raises(InputError, match=r"eval.tasks needs the model's tokenizer.*data\.tokenizer"):
        train(f"eval.tasks={write_task()}")
    assert not metrics()


@pytest.mark.parametrize("command", ["train", "plan", "doctor"])
def test_another_kind_of_task_is_refused_before_any_rank_starts(small_config, capsys, command):
    assert (
        main([command, "--config", small_config, "run.dir=run", f"eval.tasks={HARNESS_FILES}/generation.jsonl.gz"]) == 2
    )
    assert "generate_until" in "".join(capsys.readouterr()) and not Path("run/events.jsonl").exists()
