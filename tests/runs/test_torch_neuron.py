"""The native backend on Trainium, through a stand-in that keeps TorchNeuron's stated rules."""

import json
from pathlib import Path

import pytest

from tests.support import faults
from tests.support.documents import long_masked_run
from tests.support.muon import MUON, assert_follows_muon
from tests.support.peer import assert_follows_transformers, initial_peer, one_process
from tests.support.small import assert_same_curve, metrics
from tests.support.torch_neuron import on_torch_neuron

pytestmark = pytest.mark.slow
DETECTED = ["parallel.device=auto", "train.precision=fp32", "run.compile_timeout_s=7200"]


def test_a_run_from_detection_to_its_end_clips_and_skips_as_transformers_although_adamw_ignores_the_hooks(
    start, train, monkeypatch
):
    peer, batches = initial_peer(train), []
    faults.before_step(lambda _step, _module, batch: batches.append(batch), monkeypatch.setattr)
    train("run.dir=for-its-batches")
    host = on_torch_neuron("Trn3", TEST_FALLBACK_OPS="aten::rare", NEURON_RT_VISIBLE_CORES="0-1,2-3")
    poison = {"nan_activations": {"steps": [3], "rank": 3}}
    output = start(*DETECTED, "parallel.tp=2", env=host, faults=poison).expect(0)
    assert "1 x 4 neuron ranks (tp 2, dp 2), on the native backend" in output
    assert output.count("fell back to the CPU, which is slow: aten::rare") == 1
    assert_follows_transformers(peer, batches, steps=12, skipped=[3])


def test_muon_gets_the_same_update_with_no_all_to_all(start, train, monkeypatch):
    peer, batches = one_process(train, monkeypatch, MUON)
    start(*DETECTED, MUON, "parallel.tp=2", env=on_torch_neuron()).expect(0)
    assert_follows_muon(peer, batches, steps=12)


def test_precompiling_with_no_device_leaves_a_receipt_and_all_graphs(start):
    settings = [*DETECTED, "parallel.device=neuron", "parallel.procs_per_node=1", "train.compile=true"]
    no_device = on_torch_neuron(devices=0, NEURON_RT_FAKE_INSTANCE_TYPE="trn2.48xlarge")
    assert "the device computes nothing" in start(*settings, env=no_device).expect(2)
    assert "Precompiled" in start(*settings, "mode=precompile", env=no_device).expect(0)
    [receipt] = Path("compile-cache/receipts").iterdir()
    graphs = {path.stem for path in Path("compile-cache").rglob("*.neff")}
    assert set(json.loads(receipt.read_text())["graphs"]) == graphs and not metrics()

    assert "fits this run" in start(*settings, env=on_torch_neuron()).expect(0)
    assert {path.stem for path in Path("compile-cache").rglob("*.neff")} == graphs and len(metrics()) == 12


def test_a_masked_run_compiles_whole_blocks_and_precompiling_reaches_them(start, train, tmp_path):
    settings = [*long_masked_run(tmp_path), "model.overrides.num_key_value_heads=2", "data.seq_len=512"]
    settings += ["train.max_steps=3", "train.recompute=selective", "train.global_batch_size=4"]
    train("run.dir=cpu", *settings)
    settings += [*DETECTED, "parallel.tp=2", "train.compile=true"]
    start(*settings, "mode=precompile", env=on_torch_neuron()).expect(0)
    graphs = set(Path("compile-cache").rglob("*.neff"))
    assert any("attend_in_bounds" in graph.read_text() for graph in graphs)
    output = start(*settings, env=on_torch_neuron()).expect(0)
    assert "(tp 2, dp 2)" in output
    assert set(Path("compile-cache").rglob("*.neff")) == graphs
    assert_same_curve("run", "cpu")


def test_trn1_is_shown_the_way_to_the_other_backend(start):
    output = start(*DETECTED, env=on_torch_neuron("Trn1")).expect(2)
    assert "does not run on trn1. Use parallel.backend=neuron" in output
