"""What `plan` says of a deadline and of a budget in tokens, against arithmetic by hand."""

import json
from datetime import UTC, datetime, timedelta

import pytest

from entrypoint.cli import main
from tests.entrypoint.planning.test_timeline import SAMPLE_S

RECIPE = ["--config=llama3.1-8b-trn1", "parallel.nodes=16", "--mfu=0.25"]
TOKENS_IN_A_STEP = 1024 * 8192
STEP_S = 1024 * SAMPLE_S / 16
COMPILING_S = 15 * 60


@pytest.fixture
def plan(capsys):
    def plan(*settings):
        assert main(["plan", *settings]) == 0
        text = capsys.readouterr().out
        assert main(["plan", *settings, "--json"]) == 0
        return text, json.loads(capsys.readouterr().out)

    return plan


def stop_in(hours):
    return f"run.stop_at={(datetime.now(UTC) + timedelta(hours=hours)).isoformat(timespec='seconds')}"


def test_it_says_where_the_deadline_finds_the_run(plan):
    text, figures = plan(*RECIPE, "train.max_tokens=200B", stop_in(48))
    deadline = figures["deadline"]
    by_hand = (48 * 3600 - COMPILING_S - deadline["margin_s"]) / STEP_S
    assert deadline["step"] == pytest.approx(by_hand, rel=0.002) and not deadline["finishes"]
    assert deadline["tokens"] == deadline["step"] * TOKENS_IN_A_STEP
    assert " of 23,842, with " in text and "learning rate has not decayed" in text


def test_the_budget_that_it_offers_ends_in_time(plan):
    _, figures = plan(*RECIPE, "train.max_tokens=200B", stop_in(48))
    text, figures = plan(*RECIPE, *figures["deadline"]["settings"], stop_in(48))
    config = figures["config"]
    assert config["optim.warmup_steps"] == config["train.max_steps"] // 10
    assert figures["deadline"]["finishes"] and "the run is finished" in text
    assert figures["estimate"]["hours"] == pytest.approx(48, rel=0.1)


@pytest.mark.parametrize(
    "setting", ["optim.schedule=constant", "train.stop_after_steps=10", "stages=[{after_step: 9000, optim.lr: 1e-4}]"]
)
def test_it_offers_no_budget_that_would_gain_nothing_or_lose_a_stage(plan, setting):
    text, figures = plan(*RECIPE, setting, stop_in(48))
    assert "it gets to step" in text and figures["deadline"]["settings"] is None


def test_a_short_run_in_a_capacity_block_shows_the_price_of_the_whole_day(plan):
    text, _ = plan("--config=qwen3-8b-finetune-trn2", "train.max_tokens=50M")
    assert f"${24 * 35.7608:.0f} for 1 day" in text


def test_a_deadline_that_leaves_no_time_for_a_step_is_named(plan):
    text, figures = plan(*RECIPE, stop_in(0.2))
    assert figures["deadline"]["step"] == 0 and "no step" in text


def test_it_makes_up_no_step_where_it_knows_no_speed(plan):
    text, figures = plan("--config=tiny", stop_in(1))
    assert figures["deadline"]["step"] is None and "run.stop_at is 1.0 hours away" in text
    assert plan("--config=tiny")[1]["deadline"] is None


def test_the_tokens_of_a_run_whose_batch_changes_add_up(plan, train, small_config):
    train("train.max_tokens=1536", "train.stop_after_steps=4")
    _, figures = plan("--config", small_config, "run.dir=run", "train.max_tokens=1536", "train.global_batch_size=16")
    assert (figures["tokens"], figures["config"]["train.max_steps"]) == (1536, 8)
