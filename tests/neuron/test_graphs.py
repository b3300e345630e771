"""The real recipes, traced rank by rank."""

import pytest

from entrypoint.host.devices import Devices
from tests.neuron.simulation import needs_nxd, trace
from tests.support.command import ROOT
from tests.support.documents import some_documents, write_documents
from tests.support.small import learnable_tokens, write_tokens
from tests.support.stages import stages
from tests.support.tasks import some_questions, with_quiz

pytestmark = [*needs_nxd, pytest.mark.usefixtures("forked")]


def graphs_of(found, *phases):
    return {name for phase, name in found["order"] if phase in phases}


@pytest.mark.parametrize("world", [32, 64])
@pytest.mark.parametrize("rank", [0, 1, 5])
def test_the_8b_recipe_has_few_graphs_and_never_waits_for_the_host(rank, world):
    steps = ["train.max_steps=3", f"train.global_batch_size={world // 16}"]
    found = trace(rank, world, "llama3.1-8b-trn1", *steps, weights=rank == 0)
    assert [phase for phase, _ in found["order"]].count("micro-batch") == 6
    assert [len(graphs_of(found, phase)) for phase in ("micro-batch", "update", "evaluation")] == [1, 1, 1]
    assert len(found["graphs"]) <= 6
    assert [save["step"] for save in found["saved"]] == [3] and not graphs_of(found, "save", "between steps")
    assert found["fallbacks"] == found["other_device_work"] == []
    assert found["reads"] == ["between steps", "between steps", "evaluation"]
    assert not any("float64" in graph for graph in found["graphs"].values())
    assert found["planned_bytes"] == found["device_bytes"]
    micro_batch, update = (found["graphs"][min(graphs_of(found, phase))] for phase in ("micro-batch", "update"))
    assert found["planned_flops"] == pytest.approx(micro_batch["flops"], rel=0.01)
    assert "bf16 bytes out" not in micro_batch  # Recompute's barrier would make the weights outputs.
    assert "powers of arrays" not in update  # The gradient's norm does not depend on 0 ** 0.5.
    # The update reads no old weight, so XLA cannot put a new one in its place.
    assert "bf16 bytes in" not in update and update["bf16 bytes out"] == found["planned_weight_bytes"]
    # Here the device's tensors lie in host memory too. Even so, 32 ranks fit a trn1.32xlarge.
    assert 32 * found["peak_bytes_at_start"] < 512 * 2**30
    print({key: round(found[key] / 2**30, 2) for key in ("peak_bytes_at_start", "device_bytes")})


@pytest.mark.parametrize("masked", [False, True])
def test_tasks_and_a_mix_need_no_graph_beyond_those_of_a_precompile_without_them(masked):
    settings = ["train.max_steps=1", "train.global_batch_size=2", "model.overrides.num_hidden_layers=1"]
    settings += [f"data.document_mask={masked}", "model.overrides.eos_token_id=5"]
    precompiled = trace(5, 32, "llama3.1-8b-trn1", *settings, "mode=precompile")
    mix = "data.path=[tokens, tokens]"
    found = trace(5, 32, "llama3.1-8b-trn1", *settings, mix, "data.val_path=", *with_quiz(some_questions(2)))
    assert found["graphs"].keys() <= precompiled["graphs"].keys() and len(graphs_of(found, "evaluation")) == 1
    passes = [phase for phase, _ in found["order"]].count("evaluation")
    assert passes == (1 if masked else sum(len(question["choices"]) for question in some_questions(2)))


@pytest.mark.parametrize(("rank", "graphs"), [(5, 4), (6 * 128 + 37, 6), (7 * 128 + 31, 4)])
def test_the_first_a_middle_and_the_last_stage_of_70b_on_32_nodes(rank, graphs):
    """A micro-batch has a forward and a backward graph, and a send and a receive for each neighbour."""
    found = trace(rank, 1024, "llama3.1-70b-trn1", "train.max_steps=2", "train.global_batch_size=32")
    phases = [phase for phase, _ in found["order"]]
    first_step = {name for _, name in found["order"][: phases.index("update") + 1]}
    assert graphs_of(found, "micro-batch", "update") <= first_step and phases.count("micro-batch") == 2 * 8 * graphs
    assert len(graphs_of(found, "micro-batch")) <= graphs and not graphs_of(found, "save", "between steps")
    assert found["fallbacks"] == found["other_device_work"] == []
    is_last_stage = rank >= 7 * 128
    assert found["reads"] == ["between steps", *["evaluation"] * is_last_stage]
    assert not any("float64" in graph for graph in found["graphs"].values())
    assert found["planned_bytes"] == found["device_bytes"] and 32 * found["peak_bytes_at_start"] < 512 * 2**30


@pytest.mark.parametrize(("pp_rank", "recompute"), [(1, "selective"), (3, "none")])
def test_plan_counts_what_a_stages_forward_graph_leaves_on_the_device(pp_rank, recompute):
    settings = ["train.max_steps=1", "train.global_batch_size=4", "model.overrides.num_hidden_layers=8"]
    settings += ["data.val_path=", f"train.recompute={recompute}"]
    found = trace(8 * pp_rank + 5, 32, "llama3.1-8b-pp-trn1", *settings, TEST_COUNT_KEPT="1")
    assert found["planned_activations"] / (4 - pp_rank) == pytest.approx(found["kept_bytes"], rel=0.15)


@pytest.mark.parametrize(
    ("recipe", "chip", "world"), [("llama2-7b-trn1", "trn1", 32), ("llama3.1-8b-trn2", "trn2", 64)]
)
def test_the_other_recipes_trace_cleanly(recipe, chip, world):
    shorter = ["train.max_steps=2", "train.global_batch_size=4", "model.overrides.num_hidden_layers=1"]
    found = trace(21, world, recipe, *shorter, chip=chip)
    assert len(graphs_of(found, "micro-batch", "update")) == 2
    assert found["fallbacks"] == found["other_device_work"] == []


@pytest.mark.parametrize(("chip", "cores", "tp"), [("trn1", 32, 8), ("trn2", 64, 16)])
def test_the_acceptance_scripts_small_run_traces_in_awss_layout(monkeypatch, chip, cores, tp):
    monkeypatch.syspath_prepend(ROOT / "scripts")
    from acceptance.host import SmallRun

    recipe, *settings = SmallRun.on(Devices("neuron", cores, chip)).on_device
    assert f"parallel.tp={tp}" in settings
    found = trace(
        21, cores, recipe.removeprefix("--config="), *settings, "data.val_fraction=0", "mode=precompile", chip=chip
    )
    assert len(graphs_of(found, "micro-batch", "update")) == 2 and found["fallbacks"] == []


def test_recompute_repeats_no_gather_and_tp_8_sends_far_less():
    def traced(recipe, *settings):
        shorter = ["train.max_steps=1", "train.global_batch_size=4", "model.overrides.num_hidden_layers=2"]
        found = trace(5, 32, recipe, *shorter, "data.val_path=", *settings)
        assert found["planned_flops"] == pytest.approx(
            max(g.get("flops", 0) for g in found["graphs"].values()), rel=0.05
        )
        return next(found["graphs"][name] for name in graphs_of(found, "micro-batch"))

    kept = traced("llama3.1-8b-trn1", "parallel.keep_gathered=false")
    narrow = traced("llama3.1-8b-tp8-trn1", "train.recompute=full")
    assert all(narrow[kind] == kept[kind] for kind in ("all-gather", "reduce-scatter"))
    assert kept["all-reduce"] == 2  # The loss's. Gradients are summed once a step.
    assert not {"dp bytes", "fp32 logits"} & narrow.keys()
    assert 8 * narrow["tp bytes"] < 0.3 * 32 * kept["tp bytes"]


@pytest.mark.parametrize(("rank", "layout"), [(5, ""), (21, "parallel.tp=8 parallel.pp=4 parallel.virtual_stages=2")])
def test_precompile_reaches_every_graph_of_a_fresh_run_and_of_a_resumed_one_that_stops_inside_a_step(
    train, rank, layout
):
    sizes = "hidden_size: 64, intermediate_size: 64, num_hidden_layers: 8, vocab_size: 99, head_dim: 2"
    data = write_tokens("tokens", learnable_tokens(2 * 8192 + 1, 0))
    shared = [
        "model.config=llama3.1-8b",
        f"model.overrides={{{sizes}}}",
        "data.seq_len=64",
        "train.global_batch_size=8",
    ]
    train(*shared, f"data.path={data}", "data.val_path=", "train.max_steps=1")
    longer = ["train.max_steps=5", "eval.every_steps=2", "log.every_steps=3", "optim.lr=1", "optim.weight_decay=0"]

    shared += layout.split()
    precompiled = trace(rank, 64, "llama3.1-8b-trn1", *shared, "mode=precompile")["graphs"].keys()
    for origin, stop_at, saved in (("auto", "0", 5), ("run/checkpoints/step-00000001", "4", 3)):
        settings = [*shared, *longer, f"checkpoint.resume={origin}"]
        found = trace(rank, 64, "llama3.1-8b-trn1", *settings, TEST_STOP_AT=stop_at)
        assert graphs_of(found, "evaluation") and found["graphs"].keys() <= precompiled
        assert [(save["step"], save["updates"]) for save in found["saved"]] == [(saved, saved)]
        assert found["saved"][0]["values"]


@pytest.mark.parametrize(
    ("recipe", "layers"), [("llama3.1-8b-trn1", 32), ("llama3.1-8b-tp8-trn1", 1), ("llama3.1-8b-pp-trn1", 4)]
)
def test_the_document_mask_adds_no_graph_and_holds_no_scores(tmp_path, recipe, layers):
    documents = write_documents(tmp_path / "documents", some_documents(300, seed=0, longest=900))
    held_out = write_documents(tmp_path / "held-out", some_documents(300, seed=1, longest=900))
    shared = [f"data.path={documents}", f"data.val_path={held_out}", "eval.max_samples=1", "train.max_steps=2"]
    shared += [f"model.overrides.num_hidden_layers={layers}", "train.global_batch_size=4"]

    def traced(*settings):
        return trace(13, 32, recipe, *shared, *settings, TEST_KERNELS="opaque")

    plain = traced()
    masked = traced("data.document_mask=true")
    assert len(masked["graphs"]) == len(plain["graphs"])
    assert masked["graphs"].keys() <= traced("data.document_mask=true", "mode=precompile")["graphs"].keys()
    assert masked["reads"] == plain["reads"]
    assert masked["fallbacks"] == masked["other_device_work"] == []
    # The one square is the bias, which all heads share and no product makes.
    graphs = masked["graphs"].values()
    assert max(graph.get("largest square", 0) for graph in graphs) == 8192**2
    assert not any("products that make a square" in graph for graph in graphs)


def test_kernels_without_a_bias_leave_the_scores_in_the_graph():
    """So the test above can fail."""
    settings = ["model.overrides.num_hidden_layers=1", "mode=precompile", "data.document_mask=true"]
    found = trace(5, 32, "llama3.1-8b-tp8-trn1", *settings, TEST_KERNELS="without_bias")
    [name] = graphs_of(found, "micro-batch")
    assert found["graphs"][name]["largest square"] == 4 * 8192**2
    assert found["graphs"][name]["products that make a square"]


@pytest.mark.parametrize("subgraphs", [True, False])
def test_subgraphs_can_be_switched_off_and_no_gradient_is_padded(subgraphs):
    settings = ["model.overrides.num_hidden_layers=2", "mode=precompile", f"train.subgraphs={subgraphs}"]
    found = trace(5, 32, "llama3.1-8b-trn1", *settings, TEST_KERNELS="opaque")
    [name] = graphs_of(found, "micro-batch")
    assert found["graphs"][name].get("calls", 0) == (
        2 * 12 + 2 if subgraphs else 0
    )  # Each layer's, and the last norm's.
    assert "pads" not in found["graphs"][name]


def test_precompile_reaches_the_graphs_of_every_stage_and_of_an_evaluation_at_the_start():
    sizes = "hidden_size: 64, intermediate_size: 64, num_hidden_layers: 2, vocab_size: 99, head_dim: 2"
    longer = {"data.seq_len": 128, "train.recompute": "full", "model.overrides.rope_theta": 9}
    entries = [{"after_step": 2, "train.global_batch_size": 4}, {"after_step": 4} | longer]
    shared = [f"model.overrides={{{sizes}}}", "data.seq_len=64", "train.global_batch_size=2", "train.max_steps=8"]
    shared += [stages(*entries, {"after_step": 6, "data.seq_len": 64}), "eval.every_steps=2", "eval.max_samples=2"]
    precompiled = trace(5, 32, "llama3.1-8b-trn1", *shared, "mode=precompile")
    found = trace(5, 32, "llama3.1-8b-trn1", *shared, "eval.at_start=true")
    assert found["graphs"].keys() <= precompiled["graphs"].keys()
    assert [len(graphs_of(found, phase)) for phase in ("micro-batch", "update", "evaluation")] == [3, 1, 2]
