"""train.only on one rank, against a plain loop that freezes the other weights."""

import pytest
import torch

from tests.support import faults
from tests.support.embeddings import ONLY_EMBEDDINGS_IN, TIED, WARMING_UP
from tests.support.peer import assert_follows_transformers, one_process
from tests.support.small import assert_same_curve, stored_tensors, trained_steps
from trainer.checkpoint.locate import find_checkpoint
from trainer.errors import InputError

DEFAULT_RATES = ["optim.lr=auto", "optim.warmup_steps=auto", "model.config=null", "train.max_steps=60"]


@pytest.mark.parametrize("more", [[], [TIED]])
def test_the_rest_stands_still_and_then_joins_in_with_its_own_step_count(train, monkeypatch, more):
    peer, batches = one_process(train, monkeypatch, *WARMING_UP, *more)
    for steps in (2, 3, 3, 4):
        train(*WARMING_UP, *more, f"train.stop_after_steps={steps}")
    assert_follows_transformers(peer, batches, steps=12, only_embeddings_in=ONLY_EMBEDDINGS_IN, always_clips=False)
    assert_same_curve("run", "alone", tolerance=0)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_no_other_weight_or_moment_moves_at_all(train, precision):
    train("run.dir=initial", "train.max_steps=0")
    train("train.only=embeddings", "train.max_steps=2", f"train.precision={precision}")
    before = stored_tensors("initial/checkpoints/step-00000000")
    after = stored_tensors("run/checkpoints/step-00000002")
    moved = {name.split(".")[-2] for name in before if not torch.equal(before[name], after[name])}
    assert moved == {"embed_tokens", "lm_head"}


def test_a_skipped_step_counts_for_no_weight(train, monkeypatch):
    faults.nan_loss([2], patch=monkeypatch.setattr)
    train(*WARMING_UP, "train.stop_after_steps=5")
    manifest = find_checkpoint("run").manifest
    assert (manifest.updates, manifest.embedding_only_updates) == (4, 2)


def test_a_stage_that_has_begun_keeps_its_weights(train):
    train("stages=[{after_step: 1, train.only: embeddings}]", "train.stop_after_steps=2")
    with pytest.raises(InputError, match="A stage that has begun cannot change"):
        train("stages=[{after_step: 1, train.only: all}]")


@pytest.mark.parametrize(("stage", "peak"), [("", 1.5e-5), (", optim.lr: 1e-5", 1e-5)])
def test_by_default_the_rest_joins_in_at_its_own_rate_after_a_warm_up(train, unbroken, stage, peak):
    settings = [f"model.init_from={unbroken}", *DEFAULT_RATES, "train.only=embeddings", "checkpoint.every_steps=0"]
    settings.append(f"stages=[{{after_step: 20, train.only: all{stage}}}]")
    for steps in (10, 15, 35):
        train(*settings, f"train.stop_after_steps={steps}")
    rates = [record["lr"] for record in trained_steps()]
    assert rates[:2] == pytest.approx([1e-4, 2e-4])
    assert rates[20:24] == pytest.approx([peak * step / 4 for step in (1, 2, 3, 4)])
    assert rates[-1] == pytest.approx(peak / 10)


@pytest.mark.parametrize("how", [[], ["run.dir=branch", "checkpoint.resume=run/checkpoints/step-00000010"]])
def test_a_later_start_that_trains_all_weights_does_not_keep_the_embeddings_rate(train, unbroken, how):
    settings = [f"model.init_from={unbroken}", *DEFAULT_RATES]
    train(*settings, "train.only=embeddings", "train.stop_after_steps=10")
    train(*settings, *how, "train.stop_after_steps=3")
    rates = [record["lr"] for record in trained_steps("branch" if how else "run")]
    assert 0 < max(rates[-3:]) <= 1.5e-5


def test_a_stage_keeps_its_default_rate_and_a_rate_of_the_users_own_gets_a_warning(train, unbroken, capsys):
    settings = [f"model.init_from={unbroken}", *DEFAULT_RATES, "train.only=embeddings", "train.stop_after_steps=3"]
    settings.append("stages=[{after_step: 4, train.only: all}]")
    train(*settings)
    printed = capsys.readouterr()
    assert "optim.lr=0.0002" in printed.out and "after step 4: optim.lr=1.5e-05" in printed.out
    assert "all weights join in" not in printed.err
    train(*settings, "optim.lr=2e-4")
    assert trained_steps()[-1]["lr"] <= 1.5e-5
    train(*settings, "optim.lr=2e-4", "run.dir=own")
    assert "all weights join in at the learning rate of the embeddings" in capsys.readouterr().err


def test_a_branch_from_beyond_the_warm_up_does_not_take_the_embeddings_rate(train, unbroken):
    settings = [f"model.init_from={unbroken}", *DEFAULT_RATES, "train.stop_after_steps=8"]
    train(*settings, "run.dir=parent")
    warm_up = ["train.only=embeddings", "stages=[{after_step: 4, train.only: all}]"]
    train(*settings, *warm_up, "checkpoint.resume=parent/checkpoints/step-00000008")
    assert max(record["lr"] for record in trained_steps()) == pytest.approx(1.5e-5)
