"""What a run says of its change since the start, and of each source's training loss."""

import json

import pytest
import torch

from entrypoint.cli import main
from tests.support.languages import NAMES, forgetting_run, with_both_languages, write_languages
from tests.support.peer import one_process, peer_loss
from tests.support.small import VOCAB, metrics


def test_a_run_that_forgets_a_language_says_so_with_default_settings(train, capsys):
    settings = forgetting_run(train)
    capsys.readouterr()
    train(*settings, "train.stop_after_steps=6")
    train(*settings)
    first, *_, last = metrics()
    assert first["step"] == 0 and not first["changes"] and last["worse"] == ["up"]
    for name in ("up", "down"):
        start = first["val_loss_by_source"][name]
        change = last["changes"][f"val_loss_of/{name}"]
        assert (change["since_step"], change["start"]) == (0, pytest.approx(start))
        assert change["change"] == pytest.approx(last["val_loss_by_source"][name] - start)

    warning = "warning: Worse than at step 0, by more than the noise: up.\n"
    assert warning in capsys.readouterr().err
    assert main(["eval", "run"]) == 0
    printed = capsys.readouterr()
    assert warning in printed.err and "Source up: val_loss=" in printed.out and "since step 0" in printed.out


def test_weights_that_hardly_move_are_not_called_worse(train):
    train(*forgetting_run(train), "optim.lr=1e-6")
    assert metrics()[-1]["changes"]["val_loss_of/up"]["change"] > 0 and metrics()[-1]["worse"] == []


def test_a_single_source_is_named_by_its_path_and_a_resume_keeps_its_baseline(train, tmp_path, capsys):
    settings = [*forgetting_run(train), "data.val_path=held-out-up", "data.val_names=null"]
    train(*settings, "train.stop_after_steps=3")
    train(*settings)
    assert "step=3 val_loss" not in capsys.readouterr().out
    assert metrics()[-1]["worse"] == [f"{tmp_path}/held-out-up"]


def test_a_branch_is_compared_with_where_it_left_its_parent(train):
    held_out = write_languages()
    train("run.dir=parent", "data.path=up", held_out, NAMES, "train.max_steps=20")
    train("checkpoint.resume=parent/checkpoints/step-00000020", "data.path=down", held_out, NAMES, "train.max_steps=60")
    change = metrics()[-1]["changes"]["val_loss_of/up"]
    assert (change["since_step"], metrics()[-1]["worse"]) == (20, ["up"])
    assert change["start"] == pytest.approx(metrics("parent")[-1]["val_loss_by_source"]["up"])


def test_the_start_is_kept_through_a_rollback_and_a_new_name(train):
    settings = forgetting_run(train)
    train(*settings, "train.stop_after_steps=10")
    assert main(["rollback", "run", "--to=4"]) == 0
    train(*settings, "data.val_names=[north, south]")
    assert metrics()[-1]["changes"]["val_loss_of/north"]["start"] == pytest.approx(
        metrics()[0]["val_loss_by_source"]["up"]
    )


@pytest.mark.parametrize("stop_after", [4, 12])
def test_a_stage_that_measures_otherwise_takes_new_baselines_before_it_trains(train, stop_after):
    """The stage is too short for two evaluations of its own, and it ruins what the run has just learnt."""
    settings = [
        *forgetting_run(train),
        "stages=[{after_step: 4, data.seq_len: 32, data.path: up}]",
        "eval.every_steps=0",
    ]
    settings += ["optim.schedule=constant", "optim.warmup_steps=0", "optim.betas=[0, 0.95]"]
    train(*settings, f"train.stop_after_steps={stop_after}")
    train(*settings)
    assert [record["step"] for record in metrics()] == list(range(13))
    assert metrics()[-1]["changes"]["val_loss_of/down"]["since_step"] == 4 and metrics()[-1]["worse"] == ["down"]


@pytest.mark.parametrize("setting", ["eval.at_start=false", "data.val_path=null data.val_names=null"])
def test_there_is_no_first_evaluation_if_it_is_turned_off_or_has_no_data(train, capsys, setting):
    train(*forgetting_run(train), *setting.split())
    assert metrics()[0]["step"] == 1 and "no effect" not in capsys.readouterr().err


def test_a_run_from_scratch_is_compared_with_its_first_evaluation(unbroken):
    assert metrics(unbroken)[0]["step"] == 1 and metrics(unbroken)[-1]["changes"]["val_loss"]["since_step"] == 5


def test_each_sources_training_loss_is_that_of_transformers_on_its_samples(train, monkeypatch, capsys):
    peer, [batch, *_] = one_process(train, monkeypatch, *with_both_languages())
    tokens = batch.tokens.flatten(0, 1)
    labels = batch.labels.flatten(0, 1)
    counts_up = (labels[:, 0] - tokens[:, 0]) % VOCAB <= 3
    with torch.no_grad():
        by_rows = {"up": counts_up, "down": ~counts_up}
        expected = {name: peer_loss(peer, tokens[rows], labels[rows]).item() for name, rows in by_rows.items()}
    assert metrics("alone")[0]["loss_by_source"] == pytest.approx(expected, abs=1e-5)
    assert f"  Training loss by source: up={expected['up']:.4f} down=" in capsys.readouterr().out
    assert main(["status", "alone", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)[0]["loss_by_source"] == metrics("alone")[-1]["loss_by_source"]
