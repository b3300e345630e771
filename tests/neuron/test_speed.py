"""What saves time on the neuron backend changes no number, and tune and the profiler run on it."""

import sys
from pathlib import Path

import pytest

from tests.neuron.simulation import NEURON, needs_nxd, simulated, trace
from tests.support.axes import pass_through
from tests.support.command import Started
from tests.support.small import assert_same_curve, metrics

pytestmark = [*needs_nxd, pytest.mark.usefixtures("forked")]


def test_kept_inputs_give_the_same_curve_and_a_step_can_be_profiled(start, unbroken):
    layouts = ["tp=4 keep_gathered=true"]
    pass_through(start, layouts, *NEURON, "eval.every_steps=5", "train.profile_steps=2", env=simulated())
    assert_same_curve("run", unbroken, steps=2)
    assert all(record["host_s"] > 0 for record in metrics())
    assert [path.stat().st_size > 0 for path in Path("run/profiles/step-00000002").rglob("*.xplane.pb")] == [True]


@pytest.mark.parametrize(("setting", "megabytes"), [("parallel.tp_sums=fp32", 98.8), ("parallel.tp_sums=bf16", 66.0)])
def test_the_8b_recipe_recomputes_nothing_and_sends_what_plan_says(setting, megabytes):
    found = trace(
        5, 32, "llama3.1-8b-trn1", "train.max_steps=1", "train.global_batch_size=1", "data.val_path=", setting
    )
    [graph] = [found["graphs"][name] for phase, name in found["order"] if phase == "micro-batch"]
    assert 32 * graph["tp bytes"] / 8192 / 1e6 == pytest.approx(megabytes, abs=0.3)
    assert found["planned_tp_bytes"] / 1e6 == pytest.approx(megabytes, abs=0.3)
    assert round(32 * graph["flops"] / 8192 / found["model_flops"], 2) <= 1.12


def test_tune_leaves_the_graphs_and_a_receipt_in_the_cache(small_config):
    arguments = ["--config", small_config, "run.dir=run", *NEURON]
    tuned = Started(["tune", *arguments, "--fix=train.micro_batch_size"], simulated(), {"quick_trials": {}}).expect(0)
    assert "The fastest settings" in tuned and not Path("run").exists()
    assert "fits this run" in Started(["doctor", *arguments], simulated()).expect(0)


def test_plain_attention_calls_the_softmax_that_neuron_replaces():
    code = """
import torch, torch_xla, torch_neuronx
from trainer.backends.neuron.attention import plain_attention

torch.nn.functional.softmax = lambda scores, dim: torch.zeros_like(scores)
heads = torch.ones(1, 1, 4, 2)
print("sum", plain_attention(heads, heads, heads, None).sum().item())
"""
    assert "sum 0.0" in Started(["-c", code], simulated(), program=[sys.executable]).expect(0)


def test_no_placeholder_outlives_the_tracing_of_a_subgraph():
    """A graph that is cut while one lives reads a buffer that does not exist, and the rank crashes."""
    code = """
import os, time, torch
from torch_xla.debug import metrics
from trainer.backends.neuron import subgraphs

def destroyed():
    return metrics.counter_value("DestroyXlaTensor")

def square(values):
    return (values * values,)

for size in range(1, 50):
    subgraphs._traced(square, ((torch.Size([size]), torch.float32, True),), ())
    before = destroyed()
    time.sleep(0.01)
    assert destroyed() == before
print("none", flush=True)
os._exit(0)
"""
    assert "none" in Started(["-c", code], simulated(), program=[sys.executable]).expect(0)
