"""The neuron backend, on the real NxD and through the installed command, against the native one."""

import signal
from pathlib import Path

import pytest
import torch

from tests.neuron.simulation import NEURON, needs_nxd, simulated
from tests.support import faults, fork_server
from tests.support.command import STOPPING, reached, release
from tests.support.documents import long_masked_run
from tests.support.small import assert_same_curve, learnable_tokens, metrics, saved_steps, stored_tensors, write_tokens
from tests.support.torch_neuron import on_torch_neuron

pytestmark = [*needs_nxd, pytest.mark.usefixtures("forked")]
LAST = "checkpoints/step-00000012"


def assert_same_state(run, reference):
    ours, expected = stored_tensors(f"{run}/{LAST}"), stored_tensors(f"{reference}/{LAST}")
    for name, values in expected.items():
        # Relative, because Adam's moments are small, and only they show the value that gradients were clipped at.
        assert (ours[name] - values).norm() <= 1e-3 * values.norm(), name


@pytest.mark.parametrize(
    ("chip", "settings"),
    [
        ("trn1", "parallel.procs_per_node=2 parallel.tp=2 train.recompute=selective train.subgraphs=false"),
        ("trn1", "parallel.procs_per_node=4 parallel.tp=2 train.recompute=full"),
        ("trn1", "parallel.procs_per_node=4 parallel.tp=4"),
        ("trn2", "parallel.procs_per_node=4 parallel.tp=4"),
    ],
)
def test_every_layout_follows_the_native_backend(start, unbroken, chip, settings):
    """Guards against NxD's silent faults.

    Its trn2 KV initialisation, or trn1 heads in the wrong order, would change the first loss. Its norm would miscount
    fused and replicated weights. Its clipping at 1.0 and early sum of the norms' gradients would change the state.
    """
    output = start(*NEURON, "train.micro_batch_size=4", *settings.split(), env=simulated(chip)).expect(0)
    assert_same_curve("run", unbroken)
    assert_same_state("run", unbroken)
    assert min(record["grad_norm"] for record in metrics()) > 1.0  # So clipping at 0.7 and at 1.0 differ.
    assert "Using plain attention" in output and "Gloo" not in output


def test_tied_embeddings_and_a_nan_on_one_rank_where_xla_has_to_be_told_of_the_others(start, train, monkeypatch):
    tied = ["model.overrides.tie_word_embeddings=true", "train.micro_batch_size=8"]
    faults.nan_loss([3], patch=monkeypatch.setattr)
    train("run.dir=native", *tied)
    layout = ["parallel.procs_per_node=2", "parallel.tp=2"]
    stock = simulated(TEST_STOCK_XLA="1")
    start(*NEURON, *tied, *layout, env=stock, faults={"nan_loss": {"steps": [3], "rank": 1}}).expect(0)
    assert metrics()[2]["skipped"]
    assert_same_curve("run", "native")
    assert_same_state("run", "native")


def test_four_ranks_in_bf16_follow_the_native_backend_through_a_nan_and_a_stop(start, train, monkeypatch):
    """The NaN reaches the first value of every gradient, which is the one that XLA's collective token picks up."""
    bf16 = ["train.precision=bf16", "train.max_steps=6", "train.global_batch_size=4", "train.micro_batch_size=1"]
    faults.nan_activations([2], patch=monkeypatch.setattr)
    train("run.dir=native", *bf16)
    settings = [*NEURON, *bf16, "parallel.procs_per_node=4", "parallel.tp=2"]
    nan = {"nan_activations": {"steps": [2], "rank": 3}}
    start(*settings, env=simulated(), faults=nan | {"stop_inside": {"step": 4, "after": 1}}).expect(75)
    assert saved_steps() == [3]
    start(*settings, env=simulated()).expect(0)
    assert [record["step"] for record in metrics() if record.get("skipped")] == [2]
    assert_same_curve("run", "native", tolerance=0.05)


def test_a_replica_that_is_far_behind_stops_where_it_is(start):
    """ZeRO-1's replicas meet only in the update. Rank 0 waits for it, while rank 1 is in its second micro-batch."""
    settings = [*NEURON, "parallel.procs_per_node=2", "train.global_batch_size=40", "train.micro_batch_size=1"]
    held = {"record_micro_batches": {"folder": "."}, "wait_inside": {"step": 2, "after": 2, "folder": ".", "rank": 1}}
    job = start(*settings, "model.overrides.num_hidden_layers=1", env=simulated(), faults=held)

    def begun(rank):
        return Path(f"micro-batches-{rank}").read_text().split().count("2")

    job.wait_for(lambda: reached(2)() and begun(0) == 20).process.send_signal(signal.SIGTERM)
    job.wait_for(STOPPING)
    release()
    job.expect(75)
    assert (begun(1), saved_steps(), len(metrics())) == (2, [1], 1)


def test_a_checkpoint_moves_between_backends_and_layouts(start, train):
    sizes = ["train.global_batch_size=6", "train.stop_after_steps=3"]
    train("run.dir=whole", sizes[0])
    start(*NEURON, *sizes, "parallel.procs_per_node=4", "parallel.tp=4", env=simulated("trn1")).expect(0)
    torch_neuron = on_torch_neuron(**{fork_server.ADDRESS: ""})  # Its stand-in loads with torch.
    assert "on the native backend" in start(
        *NEURON, *sizes, "parallel.procs_per_node=2", "parallel.tp=2", env=torch_neuron
    ).expect(0)
    start(*NEURON, *sizes, "parallel.procs_per_node=3", env=simulated()).expect(0)  # ZeRO-1 has to pad.
    train(*sizes)
    assert_same_curve("run", "whole")
    assert_same_state("run", "whole")


def test_bf16_saves_its_master_weights_and_resumes_bit_for_bit(start, unbroken):
    bf16 = [*NEURON, "train.precision=bf16", "train.micro_batch_size=8"]
    start(*bf16, "run.dir=whole", env=simulated()).expect(0)
    start(*bf16, "checkpoint.resume=whole/checkpoints/step-00000004", env=simulated()).expect(0)
    assert_same_curve("whole", unbroken, tolerance=0.05)
    assert_same_curve("run", "whole", tolerance=0)
    weight = stored_tensors(f"run/{LAST}")["lm_head.weight"]
    assert not torch.equal(weight, weight.bfloat16().float())


@pytest.mark.parametrize(("chip", "heads"), [("trn1", 2), ("trn2", 2), ("trn2", 3)])
def test_the_flash_kernel_gets_its_true_layout(start, train, chip, heads):
    data = [f"data.path={write_tokens('long', learnable_tokens(9000, 0))}", "data.val_path=", "data.seq_len=2048"]
    model = [f"model.overrides={{num_attention_heads: {heads}, num_key_value_heads: 1, head_dim: 8}}"]
    settings = [*data, *model, "train.max_steps=2", "train.global_batch_size=1", "train.micro_batch_size=1"]
    train("run.dir=native", *settings)
    output = start(*NEURON, *settings, env=simulated(chip)).expect(0)
    assert_same_curve("run", "native")
    assert "plain attention" not in output


@pytest.mark.parametrize(
    ("kernels", "setting"), [("", "train.micro_batch_size=2"), ("", "train.recompute=full"), ("without_bias", "")]
)
def test_the_mask_follows_the_native_backend_and_a_kernel_with_no_bias_is_named(
    start, train, tmp_path, kernels, setting
):
    settings = [*long_masked_run(tmp_path), "train.max_steps=2", *setting.split()]
    train("run.dir=native", *settings)
    output = start(*NEURON, *settings, env=simulated(TEST_KERNELS=kernels)).expect(0)
    assert_same_curve("run", "native")
    assert ("take no logit_bias" in output) == (kernels == "without_bias")


def test_nothing_compiles_after_the_first_save_and_evaluation(start):
    schedule = ["train.max_steps=1200", "optim.min_lr=0", "optim.lr=3e-4", "train.global_batch_size=2"]
    intervals = ["checkpoint.every_steps=250", "eval.every_steps=200", "log.every_steps=7"]
    probes = {"record_compilations": {}, "nan_loss": {"steps": [600]}}
    model = "model.overrides.num_hidden_layers=1"
    output = start(*NEURON, *schedule, *intervals, model, env=simulated(), faults=probes).expect(0)
    counts = list(map(int, Path("compilations").read_text().split()))
    new_graphs_in = [step for step in range(1, 1200) if counts[step] > counts[step - 1]]
    assert new_graphs_in == [1, 200]
    assert "Step 600 was skipped" in output and "after the warm-up" not in output


def test_a_compile_after_the_warm_up_is_reported(start):
    output = start(*NEURON, env=simulated(), faults={"new_graph_at": {"step": 7}}).expect(0)
    assert output.count("after the warm-up") == 1 and "Step 7 compiled" in output


def test_ignored_labels_are_weighed_as_on_the_native_backend(start):
    counts = {"count_only": {"tokens_by_sample": [1, 1, 15, 15, 16, 3, 0, 9]}}
    start("run.dir=native", "train.max_steps=2", faults=counts).expect(0)
    start(*NEURON, "parallel.procs_per_node=2", "train.max_steps=2", env=simulated(), faults=counts).expect(0)
    assert_same_curve("run", "native")
