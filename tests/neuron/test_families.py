"""Each family on the real NxD, against transformers, and the large models' traced steps."""

import pytest

from tests.neuron.simulation import NEURON, needs_nxd, simulated, trace
from tests.neuron.test_graphs import graphs_of
from tests.support import faults
from tests.support.axes import pass_through
from tests.support.documents import long_masked_run, loss_by_document, masked_data
from tests.support.examples import lora_run
from tests.support.families import SMALL_FAMILIES, WITH_THE_MASK, family_run, write_family
from tests.support.peer import assert_follows_transformers, peer_loss
from tests.support.small import assert_same_curve

pytestmark = [*needs_nxd, pytest.mark.usefixtures("forked")]
USUAL_LAYOUTS = ("trn1", ["tp=4", "pp=2 tp=2"])
OTHER_LAYOUTS = {
    "qwen2": ("trn1", ["tp=4", "pp=4"]),
    "qwen3": ("trn2", ["tp=4 train.recompute=full", "pp=2 tp=2 virtual_stages=2"]),
    "mistral": ("trn1", ["tp=4 train.recompute=selective", "pp=2 tp=2"]),
    "smollm3": ("trn2", ["tp=4", "pp=2"]),
}


@pytest.mark.parametrize("model_type", SMALL_FAMILIES)
def test_one_checkpoint_follows_transformers_through_both_backends(start, train, monkeypatch, tmp_path, model_type):
    chip, layouts = OTHER_LAYOUTS.get(model_type, USUAL_LAYOUTS)
    masked = model_type in WITH_THE_MASK
    settings = ["model.init_from=base", "train.max_steps=6", *(masked_data(tmp_path) if masked else [])]
    peer, batches = family_run(train, monkeypatch, model_type, *settings)
    pass_through(start, layouts, *settings, *NEURON, env=simulated(chip))
    train(*settings)
    loss_of = loss_by_document if masked else peer_loss
    assert_follows_transformers(peer, batches, steps=6, loss_of=loss_of, always_clips=False)
    assert_same_curve("run", "alone")


def test_a_tied_pipeline_in_bf16_stays_near_the_native_backend_through_a_nan(start, train, monkeypatch):
    write_family("qwen2")
    settings = ["model.init_from=base", "train.precision=bf16", "train.max_steps=4", "train.global_batch_size=4"]
    faults.nan_activations([2], patch=monkeypatch.setattr)
    train("run.dir=alone", *settings)
    layout = ["parallel.procs_per_node=4", "parallel.pp=2", "train.micro_batch_size=1"]
    start(*NEURON, *settings, *layout, env=simulated(), faults={"nan_activations": {"steps": [2], "rank": 0}}).expect(0)
    assert_same_curve("run", "alone", tolerance=0.05)


def test_lora_on_padded_heads_follows_the_native_backend(start, train, tmp_path):
    settings = [*lora_run(train, tmp_path), "train.max_steps=4"]
    write_family("qwen2", num_hidden_layers=2)
    train("run.dir=alone", *settings)
    pass_through(start, ["tp=4", "pp=2 tp=2"], *settings, *NEURON, env=simulated())
    assert_same_curve("run", "alone")


@pytest.mark.parametrize("masked", ["true", "false"])
def test_a_window_goes_through_the_flash_kernel(start, train, tmp_path, masked):
    write_family("qwen2", num_hidden_layers=2, num_attention_heads=2, num_key_value_heads=1, sliding_window=100)
    data = [setting for setting in long_masked_run(tmp_path) if not setting.startswith("model.")]
    settings = [*data, "model.init_from=base", f"data.document_mask={masked}", "train.max_steps=2"]
    train("run.dir=native", *settings)
    assert "plain attention" not in start(*NEURON, *settings, env=simulated()).expect(0)
    assert_same_curve("run", "native")


# At tp 32, rank 31 has Qwen2.5 7B's last head of padding, and no other.
@pytest.mark.parametrize(("model", "rank"), [("qwen3-8b", 5), ("qwen2.5-7b", 31)])
def test_a_large_model_has_few_graphs_and_never_waits_for_the_host(model, rank):
    settings = [f"model.config={model}", "model.init_from=", "train.max_steps=3", "train.global_batch_size=2"]
    found = trace(rank, 32, "qwen3-8b-continue-trn1", *settings)
    assert [len(graphs_of(found, phase)) for phase in ("micro-batch", "update", "evaluation")] == [1, 1, 1]
    assert not graphs_of(found, "save", "between steps")
    assert found["fallbacks"] == found["other_device_work"] == []
    assert set(found["reads"]) == {"between steps", "evaluation"}
    assert not any("float64" in graph for graph in found["graphs"].values())
    assert found["planned_bytes"] == found["device_bytes"]
    micro_batch = found["graphs"][min(graphs_of(found, "micro-batch"))]
    assert found["planned_flops"] == pytest.approx(micro_batch["flops"], rel=0.01)
    assert len(found["graphs"]) == 5  # Two more load the state.


def test_each_rank_of_a_pipeline_takes_part_in_the_sum_of_a_tied_embedding():
    """A middle rank drops the sum. If XLA then left out its collective, the others would wait for ever."""
    model = ["model.config=qwen3-0.6b", "model.overrides.num_hidden_layers=4", "data.seq_len=2048", "data.val_path="]
    settings = [*model, "train.max_steps=2", "train.global_batch_size=4"]
    sent = []
    for pp_rank in (0, 1, 3):
        found = trace(8 * pp_rank + 5, 32, "llama3.1-8b-pp-trn1", *settings)
        [update] = graphs_of(found, "update")
        sent.append(found["graphs"][update]["pp bytes"])
        assert found["planned_bytes"] == found["device_bytes"]
    assert len(set(sent)) == 1
    assert sent[0] > 4 * 151936 * 1024 / 8
