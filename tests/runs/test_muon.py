"""Muon on four ranks of the native backend, against PyTorch's Muon on transformers' model."""

import pytest
import torch

from tests.support.axes import FIVE_LAYERS, pass_through
from tests.support.families import SMALL_FAMILIES, family_run
from tests.support.muon import (
    MUON,
    assert_follows_muon,
    assert_within_rounding_of_muon,
    check_stages_and_a_skipped_step,
    check_twelve_steps,
)
from tests.support.peer import one_process
from tests.support.small import assert_same_curve, stored_tensors

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("forked")]
# What the named axes leave of the four ranks is data parallelism. So these are all pairs of tp, pp, cp and dp.
PAIRS = ["tp=2 pp=2", "tp=2 cp=2", "pp=2 cp=2", "tp=2", "pp=2", "cp=2"]
OTHERS = ["tp=4", "pp=4", "replicas=4", "replicas=2", "tp=2 replicas=2", "pp=2 replicas=2 virtual_stages=2"]


@pytest.mark.parametrize("layouts", [PAIRS, OTHERS], ids=["pairs", "others"])
def test_twelve_steps_follow_pytorchs_muon_through_six_layouts(start, train, monkeypatch, layouts):
    """No axis divides the five layers, and tp 4 copies each KV head."""
    peer, batches = one_process(train, monkeypatch, MUON, *FIVE_LAYERS)
    pass_through(start, layouts, MUON, *FIVE_LAYERS)
    assert_within_rounding_of_muon(peer, batches, model_in_bf16=False)
    assert_follows_muon(peer, batches, steps=12)


@pytest.mark.parametrize("layout", PAIRS)
def test_all_twelve_steps_on_one_pair_of_axes_follow_it_too(start, train, monkeypatch, layout):
    check_twelve_steps(start, train, monkeypatch, layout)


def test_in_bf16_it_stays_as_near_to_pytorchs_muon_as_rounding_allows(start, train, monkeypatch):
    peer, batches = one_process(train, monkeypatch, MUON)
    layouts = [f"{layout} train.stop_after_steps=4" for layout in ("tp=4", "tp=2", "pp=2 replicas=2")]
    pass_through(start, layouts, MUON, "train.precision=bf16")
    assert_within_rounding_of_muon(peer, batches, model_in_bf16=True)


@pytest.mark.parametrize("model_type", SMALL_FAMILIES)
def test_each_family_follows_it_with_padded_heads_and_features(start, train, monkeypatch, model_type):
    settings = [MUON, "model.init_from=base", "train.max_steps=4"]
    peer, batches = family_run(train, monkeypatch, model_type, *settings)
    pass_through(start, ["tp=4", "tp=1"], *settings)
    assert_follows_muon(peer, batches, steps=4)


def test_it_goes_through_stages_that_train_only_the_embeddings_and_through_a_skipped_step(start, train, monkeypatch):
    check_stages_and_a_skipped_step(start, train, monkeypatch)


def test_a_resume_on_the_same_layout_is_exact(start):
    settings = [MUON, "train.precision=bf16", "train.max_steps=6", "parallel.procs_per_node=4", "parallel.tp=2"]
    start(*settings, "run.dir=whole").expect(0)
    start(*settings, faults={"stop_inside": {"step": 4, "after": 1}}).expect(75)
    start(*settings).expect(0)
    assert_same_curve("run", "whole", tolerance=0)
    ours, expected = (stored_tensors(f"{run}/checkpoints/step-00000006") for run in ("run", "whole"))
    torch.testing.assert_close(ours, expected, rtol=0, atol=0)
