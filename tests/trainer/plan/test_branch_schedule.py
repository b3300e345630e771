"""Where a branch's schedule begins."""

import pytest

from tests.support.small import assert_same_curve, learnable_tokens, metrics, write_tokens
from tests.support.stages import stages
from trainer.errors import InputError


def branch_of(step, parent="parent"):
    return f"checkpoint.resume={parent}/checkpoints/step-{step:08d}"


def rates(run="run"):
    return [record["lr"] for record in metrics(run)]


@pytest.mark.parametrize(
    "keys",
    [
        {"optim.schedule": "linear", "optim.min_lr": 0},
        {"optim.lr": 0.002, "optim.min_lr": 0.0001},
        {"optim.lr": 0.02, "optim.min_lr": 0.001, "optim.warmup_steps": 4},
    ],
)
def test_keys_outside_a_stage_give_the_schedule_of_a_stage_also_across_a_resume(train, keys):
    train("run.dir=parent", "train.stop_after_steps=8")
    train("run.dir=staged", branch_of(8), "train.max_steps=16", stages({"after_step": 8} | keys))
    plain = [branch_of(8), "train.max_steps=16", *(f"{key}={value}" for key, value in keys.items())]
    train(*plain, "train.stop_after_steps=3")
    train(*plain)
    assert_same_curve("run", "staged", tolerance=0)


def test_an_anneal_falls_evenly_from_the_parents_rate(train):
    train("run.dir=parent", "optim.schedule=constant")
    train(branch_of(12), "train.max_steps=16", "optim.schedule=linear", "optim.min_lr=0")
    assert rates()[12:] == pytest.approx([0.0075, 0.005, 0.0025, 0])


def test_a_branch_of_a_branch_keeps_that_schedule(train):
    anneal = ["train.max_steps=20", "optim.schedule=linear", "optim.min_lr=0"]
    train("run.dir=parent", "optim.schedule=constant")
    train("run.dir=whole", branch_of(12), *anneal)
    train(branch_of(16, "whole"), *anneal)
    assert_same_curve("run", "whole", tolerance=0)


def test_a_shorter_branch_decays_from_the_rate_that_was_reached(train):
    train("run.dir=parent", "train.max_steps=1000", "train.stop_after_steps=8", "optim.schedule=linear")
    train(branch_of(8), "optim.schedule=linear")
    reached = rates()[7]
    assert rates()[8:] == pytest.approx([reached + (0.001 - reached) * done / 4 for done in (1, 2, 3, 4)])


@pytest.mark.parametrize(
    ("settings", "warm_up"),
    [
        ("train.max_steps=42", 3),
        ("train.max_steps=22", 1),
        ("train.max_steps=14", 0),
        ("train.max_steps=42 optim.schedule=linear", 3),
        ("train.max_steps=42 optim.lr=0.02", 3),
        ("train.max_steps=22 optim.warmup_steps=5", 5),
    ],
)
def test_a_branch_on_new_data_from_a_finished_run_has_the_rates_of_a_new_run(train, unbroken, settings, warm_up):
    data = f"data.path={write_tokens('new', learnable_tokens(9000, seed=5))}"
    train(branch_of(12, unbroken), data, *settings.split())
    steps = len(rates()) - 12
    train("run.dir=new-run", data, *settings.split(), f"train.max_steps={steps}", f"optim.warmup_steps={warm_up}")
    assert rates()[12:] == rates("new-run")


def test_a_finished_run_can_still_be_annealed_further_on_new_data(train, unbroken):
    data = f"data.path={write_tokens('new', learnable_tokens(9000, seed=5))}"
    train(branch_of(12, unbroken), data, "train.max_steps=16", "optim.schedule=linear", "optim.min_lr=0")
    assert rates()[12:] == pytest.approx([0.00075, 0.0005, 0.00025, 0])


def test_a_new_rate_takes_effect_in_a_run_that_follows_a_stages_schedule(train):
    constant = stages({"after_step": 2, "optim.schedule": "constant", "optim.lr": 0.005})
    train(constant, "train.stop_after_steps=4")
    train(constant, "optim.lr=0.002")
    assert rates()[2:] == [0.005] * 2 + [0.002] * 8


def test_a_schedule_that_would_stay_at_zero_is_refused(train):
    train("run.dir=parent", "optim.min_lr=0")
    with pytest.raises(InputError, match="would begin at a rate of 0"):
        train(
            branch_of(12),
            "train.max_steps=16",
            "optim.min_lr=0",
            stages({"after_step": 12, "optim.schedule": "linear"}),
        )


def test_a_branch_that_lacks_its_parents_stage_is_refused_until_it_chooses(train):
    longer = {"after_step": 2, "data.seq_len": 32, "model.overrides.rope_theta": 500}
    train("run.dir=parent", stages(longer), "train.stop_after_steps=4")
    with pytest.raises(InputError, match=r"data\.seq_len, model\.overrides\.rope_theta would go back"):
        train(branch_of(4))
    train(branch_of(4), stages({"after_step": 4, "data.seq_len": 16, "model.overrides.rope_theta": 100}))
    assert len(metrics()) == 12
