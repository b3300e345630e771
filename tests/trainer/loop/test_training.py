"""The training step, in one process."""

import math
from pathlib import Path

import numpy as np
import pytest
import torch
from transformers import get_cosine_schedule_with_warmup

from tests.support import faults
from tests.support.peer import assert_follows_transformers, initial_peer, peer_loss
from tests.support.small import VOCAB, assert_same_curve, metrics, saved_steps, stored_tensors, write_tokens
from trainer.errors import InputError, TrainerError


@pytest.mark.parametrize("tied", [False, True])
def test_twenty_steps_follow_a_plain_transformers_loop(train, monkeypatch, tied):
    settings = [f"model.overrides.tie_word_embeddings={tied}", "optim.min_lr=0"]
    peer, batches = initial_peer(train, *settings), []
    faults.before_step(lambda _step, _module, batch: batches.append(batch), monkeypatch.setattr)
    train("train.max_steps=20", *settings)

    schedule = get_cosine_schedule_with_warmup(torch.optim.SGD(peer.parameters(), lr=0.01), 3, 20)
    rates = [0.01 * schedule.lr_lambdas[0](step) for step in range(1, 21)]
    assert_follows_transformers(peer, batches, steps=20, rates=rates)


@pytest.mark.parametrize(("limit", "samples"), [("null", 7), (3, 3)])
def test_val_loss_is_the_mean_over_each_held_out_sample(train, small_config, limit, samples):
    peer = initial_peer(train)
    train("train.max_steps=1", "optim.lr=0", f"eval.max_samples={limit}")
    stream = torch.from_numpy(np.fromfile(Path(small_config).with_name("val.bin"), np.uint16).astype(int))
    rows = stream.unfold(0, 17, 16)[:samples]
    assert metrics()[0]["val_loss"] == pytest.approx(peer_loss(peer, rows[:, :-1], rows[:, 1:]).item(), abs=1e-5)


@pytest.mark.parametrize(
    "setting",
    ["train.micro_batch_size=1", "train.micro_batch_size=8", "train.recompute=selective", "train.recompute=full"],
)
def test_accumulation_and_recompute_change_nothing(train, unbroken, setting):
    train(setting)
    assert_same_curve("run", unbroken)
    assert [record["step"] for record in metrics() if "val_loss" in record] == [5, 10, 12]


def test_recompute_keeps_fewer_activations(train):
    kept = dict.fromkeys(["none", "selective", "full"], 0)
    for mode in kept:

        def count(tensor, mode=mode):
            kept[mode] += tensor.numel()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(count, lambda tensor: tensor):
            train(f"run.dir={mode}", "train.max_steps=1", f"train.recompute={mode}")
    assert kept["none"] > kept["selective"] > kept["full"]


def test_bf16_follows_fp32_and_keeps_fp32_master_weights(train, unbroken):
    train("train.precision=bf16")
    assert_same_curve("run", unbroken, tolerance=0.05)
    assert metrics()[0]["loss"] != metrics(unbroken)[0]["loss"]
    weight = stored_tensors("run/checkpoints/step-00000012")["lm_head.weight"]
    assert not torch.equal(weight, weight.bfloat16().float())


def test_one_batch_is_learnt_by_heart_and_every_tensor_moves(train):
    data = write_tokens("one", np.random.default_rng(0).integers(VOCAB, size=16 * 8 + 1))
    settings = [f"data.path={data}", "model.overrides.initializer_range=0.02", "optim.weight_decay=0"]
    train("run.dir=initial", "train.max_steps=0", *settings)
    train("train.max_steps=200", "train.micro_batch_size=8", "checkpoint.every_steps=0", "data.val_path=", *settings)
    assert metrics()[0]["loss"] == pytest.approx(math.log(VOCAB), abs=0.05)
    assert metrics()[-1]["loss"] < 0.5
    before, after = stored_tensors("initial/checkpoints/step-00000000"), stored_tensors("run/checkpoints/step-00000200")
    assert not [name for name in before if torch.equal(before[name], after[name])]


def test_logging_every_few_steps_keeps_evaluated_and_last_steps(train, unbroken):
    train("log.every_steps=4")
    expected = [(record["step"], record["loss"]) for record in metrics(unbroken) if record["step"] in (4, 5, 8, 10, 12)]
    assert [(record["step"], record["loss"]) for record in metrics()] == expected


def test_a_skipped_step_changes_no_weight_and_is_logged_between_logged_steps(train, monkeypatch, capsys):
    faults.nan_loss([3], patch=monkeypatch.setattr)
    train("checkpoint.every_steps=1", "checkpoint.keep=null", "log.every_steps=2", "train.max_steps=4")
    assert [record["step"] for record in metrics()] == [2, 3, 4]
    assert {key: metrics()[1][key] for key in ("loss", "skipped", "tokens")} == {
        "loss": None,
        "skipped": True,
        "tokens": 3 * 8 * 16,
    }
    torch.testing.assert_close(*(stored_tensors(f"run/checkpoints/step-0000000{n}") for n in (2, 3)), rtol=0, atol=0)
    assert "Step 3 was skipped" in capsys.readouterr().err


def test_a_resume_after_a_skipped_step_is_exact(train, monkeypatch):
    faults.nan_loss([3], patch=monkeypatch.setattr)
    train("run.dir=whole")
    train("train.stop_after_steps=5")
    train()
    assert_same_curve("run", "whole", tolerance=0)


def test_too_many_skips_in_a_row_stop_the_run(train, monkeypatch):
    faults.nan_loss([2, 5, 6, 7], patch=monkeypatch.setattr)
    with pytest.raises(TrainerError, match="Steps 5 to 7 .* lower optim.lr") as failure:
        train("train.max_skipped_in_a_row=3")
    assert (failure.value.status, saved_steps()) == (1, [4])


def test_weights_that_overflow_are_not_saved(train):
    with pytest.raises(TrainerError, match="not finite at step 1"):
        train("optim.lr=1e38", "optim.weight_decay=1e9", "train.stop_after_steps=1")
    assert saved_steps() == []


def test_a_bad_id_that_the_first_sample_misses_is_refused_in_its_batch(train):
    tokens = np.ones(200_000)
    tokens[2000] = VOCAB
    settings = ["train.global_batch_size=12500", "train.micro_batch_size=500", "train.max_steps=1"]  # All samples.
    with pytest.raises(InputError, match=f"token id {VOCAB}"):
        train(f"data.path={write_tokens('bad', tokens)}", "data.val_path=", *settings)
    assert Path("run/config.yaml").exists() and metrics() == []


def test_a_weighted_mix_resumes_exactly_and_reports_by_source(train, capsys):
    sources = [write_tokens(name, np.full(16 * 21 + 1, token)) for name, token in (("ones", 1), ("twos", 2))]
    mix = ["data.path=[ones, twos]", "data.weights=[7, 1]", "data.val_path=", "data.val_fraction=0.04"]
    train("run.dir=whole", *mix)
    output = capsys.readouterr()
    assert f"1,344 tokens from {Path(sources[0]).resolve()}: 4.20 passes" in output.out and "0.60 passes" in output.out
    assert "ones repeats" in output.err and "twos repeats" not in output.err
    train(*mix, "train.stop_after_steps=5")
    train(*mix)
    assert_same_curve("run", "whole", tolerance=0)
    ones, twos = metrics()[-1]["val_loss_by_source"].values()
    assert ones != twos and metrics()[-1]["val_loss"] == pytest.approx((ones + twos) / 2)
