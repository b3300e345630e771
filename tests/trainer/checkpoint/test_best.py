"""`checkpoint.keep_best` and `export --best`."""

import errno
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from entrypoint.cli import main
from tests.support import faults
from tests.support.languages import forgetting_run
from tests.support.small import metrics, saved_steps, stored_tensors, trained_steps
from tests.support.tasks import some_questions, with_quiz
from trainer.checkpoint.best import Candidate, best_first, steps_to_spare
from trainer.checkpoint.store import CheckpointStore
from trainer.errors import InputError

OFTEN = ["eval.every_steps=1", "checkpoint.keep=1", "train.max_steps=24"]


def best_in_metrics(source):
    evaluated = [record for record in trained_steps() if "val_loss" in record]
    return min(evaluated, key=lambda record: record["val_loss_by_source"][source])["step"]


def assert_exports(step):
    assert main(["export", "run", "--best", f"--out=best-{step}"]) == 0
    stored = stored_tensors(f"run/checkpoints/step-{step:08d}")
    for name, weight in load_file(f"best-{step}/model.safetensors").items():
        assert torch.equal(weight, stored[name])


def test_the_best_step_is_saved_spared_through_restarts_and_exported(train, capsys):
    settings = [*forgetting_run(train), *OFTEN, "checkpoint.keep_best=val_loss_of/down", "checkpoint.every_steps=0"]
    settings += ["eval.every_steps=3", "stages=[{after_step: 5, data.path: up}]"]
    for _ in range(2):
        train(*settings, "train.stop_after_steps=8")
    train(*settings)
    best = best_in_metrics("down")
    assert best in (3, 6), "Only keep_best may be the reason for this checkpoint."
    assert saved_steps() == [best, 24] and metrics()[-1]["best_step"] == best
    assert_exports(best)
    assert f"step {best} has the best val_loss" in capsys.readouterr().out
    assert main(["status", "run"]) == 0
    assert f"step {best}, with val_loss" in capsys.readouterr().out


def test_a_restart_that_leaves_the_key_out_does_not_prune_the_best(train):
    settings = [*forgetting_run(train), *OFTEN, "optim.warmup_steps=0"]
    train(*settings, "checkpoint.keep_best=val_loss_of/up", "train.stop_after_steps=8")
    train(*settings)
    assert saved_steps() == [1, 24]
    assert_exports(1)


def test_a_higher_accuracy_is_better(train):
    train(*with_quiz(some_questions(60)), *OFTEN, "checkpoint.keep_best=acc_of/quiz")
    accuracies = [record["tasks"]["quiz"]["acc"] for record in metrics()]
    assert len(set(accuracies)) > 1
    assert_exports(1 + accuracies.index(max(accuracies)))


@pytest.mark.parametrize("keeping", ["checkpoint.keep=2", "checkpoint.keep=1 checkpoint.keep_every_steps=8"])
def test_a_rollback_retires_a_later_best_and_finds_the_earlier_one(train, keeping):
    """The steps 4 and 12 are the best in their time, and the run goes back to a step between them."""
    settings = [*forgetting_run(train), "checkpoint.keep_best=val_loss_of/down", "eval.every_steps=4"]
    settings += [*keeping.split(), "train.max_steps=16", "optim.schedule=constant", "optim.betas=[0, 0.95]"]
    settings.append("optim.warmup_steps=0")
    train(
        *settings,
        "stages=[{after_step: 4, data.path: up}, {after_step: 8, data.path: down}]",
        "train.stop_after_steps=12",
    )
    assert [record["best_step"] for record in metrics() if "best_step" in record] == [4, 4, 12]
    assert saved_steps() == [4, 8, 12]
    assert main(["rollback", "run", "--to=8"]) == 0
    assert_exports(4)
    train(*settings, "stages=[{after_step: 4, data.path: up}]")
    assert metrics()[-1]["best_step"] == 4 and saved_steps()[0] == 4


def test_a_best_step_whose_save_fails_is_not_named(train, monkeypatch, capsys):
    def fill_the_disk(_store, manifest):
        if manifest.step == 1:
            raise OSError(errno.ENOSPC, "No space left on device")

    settings = forgetting_run(train)
    faults.before(CheckpointStore, "commit", fill_the_disk, monkeypatch.setattr)
    train(*settings, *OFTEN, "checkpoint.keep_best=val_loss_of/up", "optim.warmup_steps=0")
    assert best_in_metrics("up") == 1
    assert metrics()[-1]["best_step"] == 2 and saved_steps() == [2, 24]
    assert_exports(2)
    start = metrics()[0]["val_loss_by_source"]["up"]
    assert f"the run began had a better val_loss_of/up: {start:.4f}" in capsys.readouterr().err


def test_without_keep_best_the_export_chooses_among_what_is_left_and_passes_over_damage(train, capsys):
    train("eval.every_steps=4")
    assert_exports(12)
    assert "no checkpoint.keep_best" in capsys.readouterr().err
    damaged = next(Path("run/checkpoints/step-00000012").glob("*.distcp"))
    damaged.write_bytes(bytes(damaged.stat().st_size))
    assert_exports(8)


def test_scores_on_other_data_do_not_compete():
    candidates = [
        Candidate(1, 2.0, "short"),
        Candidate(2, 2.5, "short"),
        Candidate(3, 4.0, "long"),
        Candidate(4, 4.0, "long"),
    ]
    assert [candidate.step for candidate in best_first(candidates, "val_loss")] == [3, 4]
    assert steps_to_spare(candidates, "val_loss", kept_steps=[4]) == {1, 3}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("checkpoint.keep_best=loss", "no score of an evaluation. Give one of val_loss,"),
        ("checkpoint.keep_best=val_loss data.val_path=null", "there is nothing to evaluate"),
        ("checkpoint.keep_best=acc_of/arc", "does not measure. Its scores are: val_loss"),
        ("checkpoint.keep_best=val_bits_per_byte", "does not measure"),
    ],
)
def test_a_score_that_the_run_will_not_have_is_refused(train, settings, message):
    with pytest.raises(InputError, match=message):
        train(*settings.split())
    assert not metrics()


def test_best_needs_a_run_with_an_evaluated_checkpoint(train, capsys):
    train("data.val_path=null")
    for run, message in (("run", "val_loss was measured"), ("run/checkpoints/step-00000012", "is one checkpoint")):
        assert main(["export", run, "--best", "--out=best"]) == 2
        assert message in capsys.readouterr().err
