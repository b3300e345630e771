"""The script that the image's workflow runs, with a stand-in for the compiler. It shows nothing about the real one."""

import sys
from pathlib import Path

import pytest

from tests.neuron.simulation import needs_nxd, simulated
from tests.support.command import ROOT, Started

pytestmark = [*needs_nxd, pytest.mark.usefixtures("forked")]


def compile_graphs(recipe, status, *options, **variables):
    arguments = ["--out=out", f"--recipe={recipe}", *options, "model.overrides.num_hidden_layers=1"]
    environment = {"PATH": simulated()["PATH"], "PYTHONPATH": str(ROOT), **variables}
    program = [sys.executable, "-m", "tests.neuron.compile_graphs"]
    return Started(arguments, env=environment, program=program).expect(status)


def test_the_compiler_gets_each_graph_without_float64_and_a_stand_in_kernel_is_no_success():
    table = compile_graphs("llama3.1-8b-trn2", 1)
    assert all(
        f"1 layers | trn2 | {graph} | stand-in | compiled" in table for graph in ("micro-batch", "update", "evaluation")
    )
    assert "data.document_mask=true, 1 layers | trn2 | micro-batch | stand-in | compiled" in table
    assert "train.subgraphs=false, 1 layers | trn2 | micro-batch | stand-in | compiled" in table
    read_by_xla = [path.read_text() for path in Path("out").glob("*/*.log")]
    assert len(read_by_xla) == table.count("| compiled")
    assert all("ENTRY" in text and "f64[" not in text for text in read_by_xla)
    assert any("reduce-scatter" in text for text in read_by_xla)


def test_an_experimental_recipe_is_reported_and_fails_nothing():
    assert "| trn1 | micro-batch | stand-in | FAILED" in compile_graphs(
        "llama3.1-8b-tp8-trn1", 0, "--variant=as-it-is", TEST_COMPILER="fails"
    )
