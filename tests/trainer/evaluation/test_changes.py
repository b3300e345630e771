"""When a change counts as more than noise."""

import numpy as np
import pytest

from trainer.evaluation.changes import evaluation_fields, with_new_baselines
from trainer.evaluation.scores import PARTS, Score
from trainer.metric_table import METRICS

TOKENS = np.full(PARTS, 100)
HARD_AND_EASY = np.linspace(1, 6, PARTS)  # Each part's loss at the start.


def loss(by_part, data="text"):
    return Score(METRICS["val_loss"], "thai", data, by_part * TOKENS, TOKENS)


def fields_after(changes, data="text"):
    baselines = with_new_baselines({}, [loss(HARD_AND_EASY)], step=0)
    scores = [loss(HARD_AND_EASY + changes, data)]
    return evaluation_fields(scores, [], [], with_new_baselines(baselines, scores, step=7), step=7)


def test_the_noise_is_two_standard_errors_of_the_paired_differences():
    changes = np.random.default_rng(0).normal(0.02, 0.2, PARTS)
    noise = 2 * changes.std(ddof=1) / np.sqrt(PARTS)
    expected = {"since_step": 0, "start": 3.5, "change": changes.mean(), "noise": noise}
    assert fields_after(changes)["changes"]["val_loss_of/thai"] == pytest.approx(expected)


@pytest.mark.parametrize(("change", "worse"), [(0.05, ["thai"]), (-0.05, []), (1e-4, [])])
def test_a_steady_rise_is_named_although_the_parts_differ_far_more(change, worse):
    assert fields_after(change)["worse"] == worse


def test_chance_seldom_names_a_source():
    chance = np.random.default_rng(0)
    assert sum(fields_after(chance.normal(0, 0.3, PARTS))["worse_count"] for _ in range(1000)) < 50


def test_a_score_on_other_data_is_not_compared():
    assert fields_after(2.0, data="other text").keys() == {"val_loss_by_source"}
