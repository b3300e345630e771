"""Muon on the real NxD: its numbers against PyTorch's Muon, and its cost in the traced 8B step."""

import pytest
import torch

from entrypoint.planning.graph_size import INSTRUCTION_LIMIT, MATRIX_SHARE
from tests.neuron.simulation import NEURON, needs_nxd, simulated, trace
from tests.neuron.test_graphs import graphs_of
from tests.support.axes import pass_through
from tests.support.families import family_run
from tests.support.muon import (
    MUON,
    assert_follows_muon,
    assert_within_rounding_of_muon,
    check_stages_and_a_skipped_step,
    check_twelve_steps,
)
from tests.support.peer import one_process
from tests.support.small import assert_same_curve, stored_tensors

pytestmark = [*needs_nxd, pytest.mark.usefixtures("forked")]


def test_twelve_steps_follow_pytorchs_muon_through_each_pair_of_axes_and_both_backends(start, train, monkeypatch):
    """At tp 4, trn1 has the copies of a KV head on ranks that are not neighbours."""
    settings = [MUON, "model.overrides.num_hidden_layers=4"]
    peer, batches = one_process(train, monkeypatch, *settings)
    pass_through(start, ["tp=4", "tp=2", "pp=2"], *settings, *NEURON, env=simulated())
    train(*settings, "train.stop_after_steps=1")
    last_layouts = ["pp=2 tp=2", "tp=1", "pp=4"]
    pass_through(start, last_layouts, *settings, *NEURON, env=simulated())
    assert_within_rounding_of_muon(peer, batches, model_in_bf16=False)
    assert_follows_muon(peer, batches, steps=12)


@pytest.mark.parametrize("layout", ["tp=2", "pp=2", "pp=2 tp=2"])
def test_all_twelve_steps_on_one_pair_of_axes_follow_it_too(start, train, monkeypatch, layout):
    check_twelve_steps(start, train, monkeypatch, layout, NEURON, env=simulated())


def test_padded_heads_on_trn2_follow_it(start, train, monkeypatch):
    settings = [MUON, "model.init_from=base", "train.max_steps=2"]
    peer, batches = family_run(train, monkeypatch, "granite", *settings)
    pass_through(start, ["tp=4"], *settings, *NEURON, env=simulated("trn2"))
    assert_follows_muon(peer, batches, steps=2)


def test_it_goes_through_stages_that_train_only_the_embeddings_and_through_a_skipped_step(start, train, monkeypatch):
    """The NaN reaches the first value of every gradient, which is the one that XLA's collective token picks up."""
    check_stages_and_a_skipped_step(start, train, monkeypatch, NEURON, env=simulated())


def test_in_bf16_it_stays_within_rounding_and_resumes_exactly(start, train, monkeypatch):
    peer, batches = one_process(train, monkeypatch, MUON)
    settings = [MUON, *NEURON, "train.precision=bf16", "parallel.procs_per_node=4", "parallel.tp=2"]
    start(*settings, env=simulated()).expect(0)
    assert_within_rounding_of_muon(peer, batches, model_in_bf16=True)

    start(*settings, "run.dir=resumed", "checkpoint.resume=run/checkpoints/step-00000008", env=simulated()).expect(0)
    assert_same_curve("resumed", "run", tolerance=0)
    ours, expected = (stored_tensors(f"{run}/checkpoints/step-00000012") for run in ("resumed", "run"))
    torch.testing.assert_close(ours, expected, rtol=0, atol=0)


def test_the_8b_step_on_16_nodes_gains_few_flops_little_traffic_and_no_graph():
    """One micro-batch is traced in each step, and counted as often as the recipe runs it."""
    accumulation = 1024 // 16
    shorter = ["train.max_steps=3", "train.global_batch_size=16"]
    adamw = trace(5, 512, "llama3.1-8b-trn1", *shorter)
    muon = trace(5, 512, "llama3.1-8b-muon-trn1", *shorter)

    def in_the(phase, found, *keys):
        [name] = graphs_of(found, phase)
        return sum(found["graphs"][name].get(key, 0) for key in keys)

    def in_a_step(found, *keys):
        return accumulation * in_the("micro-batch", found, *keys) + in_the("update", found, *keys)

    sent = ("tp bytes", "dp bytes")
    assert in_a_step(muon, "flops") <= 1.01 * in_a_step(adamw, "flops")
    assert in_a_step(muon, *sent) <= 1.05 * in_a_step(adamw, *sent)
    assert muon["planned_muon_flops"] == in_the("update", muon, "flops")
    added_bytes = in_the("update", muon, *sent) - in_the("update", adamw, *sent)
    assert muon["planned_muon_bytes"] / 512 == pytest.approx(added_bytes, rel=0.001)
    assert muon["planned_instructions"] <= MATRIX_SHARE * INSTRUCTION_LIMIT
    assert muon["planned_bytes"] == muon["device_bytes"]

    assert len(muon["graphs"]) == len(adamw["graphs"])
    assert not graphs_of(muon, "save", "between steps")
    assert muon["reads"] == adamw["reads"]
    assert muon["fallbacks"] == muon["other_device_work"] == []
    assert in_the("update", muon, "float64", "powers of arrays", "bf16 bytes in") == 0


def test_ranks_with_other_matrices_or_with_none_share_the_precompiled_update():
    """Rank 0 has an MLP's matrix, 6 that of the values, and 31 none. No block is left for the group of rank 70."""
    settings = ["train.max_steps=2", "train.global_batch_size=3", "model.overrides.num_hidden_layers=2"]
    precompiled = trace(0, 96, "llama3.1-8b-muon-trn1", *settings, "mode=precompile")
    [update] = graphs_of(precompiled, "update")
    for rank in (6, 31, 70):
        assert graphs_of(trace(rank, 96, "llama3.1-8b-muon-trn1", *settings), "update") == {update}
