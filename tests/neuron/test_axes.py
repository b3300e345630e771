"""Pipelines and the document mask on the real NxD, against transformers."""

from pathlib import Path

import pytest

from tests.neuron.simulation import NEURON, needs_nxd, simulated
from tests.support import faults
from tests.support.axes import FIVE_LAYERS, pass_through, two_sources
from tests.support.documents import loss_by_document, masked_data
from tests.support.peer import assert_follows_transformers, one_process
from tests.support.small import assert_same_curve, metrics, saved_steps
from tests.support.stages import assert_follows_a_loop_by_hand, kill_on_each, staged_run
from tests.support.tasks import with_quiz

pytestmark = [*needs_nxd, pytest.mark.usefixtures("forked")]


def test_pipelines_follow_transformers_through_one_checkpoint_of_both_backends(start, train, monkeypatch):
    settings = [*FIVE_LAYERS, *two_sources(), *with_quiz(), "train.max_steps=12"]
    peer, batches = one_process(train, monkeypatch, *settings)
    pass_through(start, ["pp=2 cp=2"], *settings)
    layouts = ["pp=2 tp=2", "pp=2", "pp=4", "pp=2 virtual_stages=2 tp=2 train.recompute=full"]
    pass_through(start, layouts, *settings, *NEURON, env=simulated())
    pass_through(start, ["pp=2 virtual_stages=2"], *settings)
    assert_follows_transformers(peer, batches, steps=12)
    assert_same_curve("run", "alone")


def test_with_the_mask_it_follows_transformers_on_each_document_alone(start, train, monkeypatch, tmp_path):
    settings = [*FIVE_LAYERS, *masked_data(tmp_path), *with_quiz(), "train.max_steps=4"]
    peer, batches = one_process(train, monkeypatch, *settings)
    layouts = ["pp=2 tp=2 train.recompute=selective", "tp=4 train.recompute=full"]
    pass_through(start, layouts, *settings, *NEURON, env=simulated())
    assert_follows_transformers(peer, batches, steps=4, loss_of=loss_by_document)
    assert_same_curve("run", "alone")


@pytest.mark.parametrize("layout", ["parallel.pp=4", "parallel.pp=2 parallel.virtual_stages=2"])
def test_a_pipeline_skips_a_step_and_stops_inside_another(start, train, monkeypatch, layout):
    settings = [*FIVE_LAYERS, "train.max_steps=4", "train.global_batch_size=24", "train.micro_batch_size=1"]
    faults.nan_activations([2], patch=monkeypatch.setattr)
    train("run.dir=alone", *settings)
    planted = {"nan_activations": {"steps": [2], "rank": 1}, "stop_inside": {"step": 4, "after": 2, "rank": 2}}
    planted |= {"record_micro_batches": {"folder": "."}}
    start(*settings, *NEURON, "parallel.procs_per_node=4", *layout.split(), env=simulated(), faults=planted).expect(75)
    assert all(path.read_text().split().count("4") < 24 for path in Path().glob("micro-batches-*"))
    assert saved_steps() == [3] and metrics()[1]["skipped"]
    train(*settings)
    assert_same_curve("run", "alone")


def test_stages_follow_transformers_through_kills_layouts_and_backends(start, train, monkeypatch, tmp_path):
    settings = staged_run(tmp_path)
    peer, batches = one_process(train, monkeypatch, *settings)
    kill_on_each(start, [("tp=2", 5)], *settings, *NEURON, env=simulated())
    kill_on_each(start, [("cp=2", 8)], *settings)
    kill_on_each(start, [("pp=2 tp=2", 10), ("tp=4", None)], *settings, *NEURON, env=simulated())
    assert_same_curve("run", "alone")
    assert_follows_a_loop_by_hand(peer, batches)


def test_a_rollback_loads_its_checkpoint_into_the_running_ranks(start, train, monkeypatch):
    settings = ["train.max_steps=10", "train.on_spike=rollback", "eval.at_start=true"]
    faults.nan_activations(nans := [5, 6, 7, 8], patch=monkeypatch.setattr, once=True)
    train("run.dir=alone", *settings)
    planted = {"nan_activations": {"steps": nans, "once": True}}
    layout = ["parallel.procs_per_node=4", "parallel.tp=2"]
    output = start(*settings, *NEURON, *layout, env=simulated(), faults=planted).expect(0)
    assert "Rolling back to step 4" in output and "after the warm-up" not in output
    assert_same_curve("run", "alone")
