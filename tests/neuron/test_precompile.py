"""Precompile mode, through the installed command and a stand-in for AWS's tool."""

import json
from pathlib import Path

import pytest

from tests.neuron.simulation import NEURON, QUICK_CODEGEN, needs_nxd, simulated
from tests.support.command import accept, node_environments
from tests.support.examples import some_examples, write_examples
from tests.support.small import assert_same_curve

pytestmark = [*needs_nxd, pytest.mark.usefixtures("forked")]


def test_precompiling_before_training_uses_the_same_launch_on_two_nodes(start, unbroken):
    settings = [*NEURON, "precompile.before_training=true", "train.micro_batch_size=4"]
    nodes = [start(*settings, env=simulated() | node, faults={"record_launch": {}}) for node in node_environments(2)]
    assert all("fits this run" in node.expect(0) for node in nodes)
    assert_same_curve("run", unbroken)
    trial, training = (json.loads(Path(f"{mode}.json").read_text()) for mode in ("precompile", "torchrun"))
    assert trial["micro_batch"] == training["micro_batch"]
    differing = {name for name, _ in trial["environment"].items() ^ training["environment"].items()}
    assert differing - {"TORCHELASTIC_ERROR_FILE"} == {"NEURON_EXTRACT_GRAPHS_ONLY"}
    assert training["environment"]["NEURON_COMPILE_CACHE_URL"] == str(Path("compile-cache").resolve())


def test_precompile_needs_no_data_writes_no_run_and_can_be_repeated(start):
    for _ in range(2):
        assert "Precompiled 1 graphs" in start(*NEURON, "mode=precompile", "data.path=", env=simulated()).expect(0)
    assert [path.name for path in Path().iterdir()] == ["compile-cache"]


def test_a_precompile_on_examples_fits_their_run_and_not_one_on_text(start):
    examples = f"data.path={write_examples('examples', some_examples(40, seed=0))}"
    start(*NEURON, "mode=precompile", examples, env=simulated()).expect(0)
    assert "fits this run" in start(*NEURON, examples, "train.max_steps=1", env=simulated()).expect(0)
    on_text = start(*NEURON, "run.dir=text", "train.max_steps=0", env=simulated()).expect(0)
    assert "data.document_mask was True, is False" in on_text


def test_a_graph_that_fails_to_compile_fails_the_job(start):
    output = start(*NEURON, "precompile.before_training=true", env=simulated(TEST_COMPILER="fails")).expect(1)
    assert "model.log" in output and "--retry_failed_compilation" in output
    assert not Path("run").exists() and not Path("compile-cache/receipts").exists()


def test_the_acceptance_script_vouches_only_for_what_can_fail_without_a_device():
    smaller = "model.overrides={hidden_size: 32, intermediate_size: 32, num_hidden_layers: 1, vocab_size: 258}"
    heads = ["model.overrides.num_attention_heads=2", "model.overrides.num_key_value_heads=1"]
    settings = [smaller, *heads, "parallel.tp=1", "data.seq_len=64", "optim.lr=1e-2"]
    assert accept("--recipe=small-trn1", *settings, status=0, env=simulated(XLA_FLAGS=QUICK_CODEGEN)) == {
        "flash kernel against the CPU": "n/a",
        "flash kernel with the document mask": "n/a",
        "flash kernel with a sliding window": "n/a",
        "precompile": "n/a",
        "stop inside a step": "pass",
        "resume": "pass",
        "a NaN step, and good ones after it": "pass",
        "no compile after precompile": "n/a",
        "losses against the CPU": "pass",
        "a masked run against the CPU": "pass",
        "a pipeline against the CPU": "pass",
        "an interleaved pipeline against the CPU": "pass",
        "a Qwen with padded heads against the CPU": "pass",
        "Muon against the CPU": "pass",
        "speed of small-trn1": "n/a",
        "tracing of small-trn1": "n/a",
        "speed with train.subgraphs=false": "n/a",
    }
