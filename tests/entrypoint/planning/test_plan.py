import dataclasses
import math
from pathlib import Path

import pytest
import torch

from entrypoint.cli import main
from entrypoint.planning.memory import memory_needed
from tests.support import faults
from tests.support.in_process import built_backend, job_for
from tests.support.small import metrics, write_tokens
from tests.support.tasks import some_questions, write_task, write_tokenizer
from trainer.job.device_kinds import DEVICE_KINDS
from trainer.model.llama import Llama
from trainer.runs.progress import Progress

AS_AWS_RUNS_IT = ["parallel.keep_gathered=false", "train.recompute=selective"]


@pytest.mark.parametrize("recipe", ["llama3.1-8b-trn1", "llama2-7b-trn1", "llama3.1-8b-trn2"])
@pytest.mark.parametrize("nodes", [1, 16])
def test_the_layouts_that_aws_publishes_fit_and_are_marked(plan, recipe, nodes):
    found = plan(recipe, f"parallel.nodes={nodes}")
    assert found["fits"]
    assert [item["tp"] for item in found["layouts"] if item["published_by_aws"]] == [found["layout"]["tp"]]
    assert found["should_compile"]
    assert found["layouts"][0]["should_compile"]


@pytest.mark.parametrize(
    "recipe",
    [
        "qwen3-8b-continue-trn1",
        "qwen3-8b-continue-trn2",
        "qwen3-8b-finetune-trn1",
        "qwen3-8b-finetune-trn2",
        "llama3.1-8b-continue-trn2",
    ],
)
def test_the_recipes_for_published_weights_fit_with_no_network(plan, recipe):
    found = plan(recipe)
    assert found["fits"]
    assert found["should_compile"]
    assert found["padded_heads"] == 0


def test_padded_heads_are_counted_as_a_model_with_so_many_heads(plan, capsys):
    qwen = ["qwen3-8b-continue-trn1", "model.init_from=Qwen/Qwen2.5-7B", "model.config=qwen2.5-7b"]
    padded = plan(*qwen)
    wider = plan(*qwen, "model.overrides={num_attention_heads: 32, head_dim: 128}")
    assert padded["fits"]
    assert (padded["padded_heads"], wider["padded_heads"]) == (4, 0)
    assert padded["memory_bytes"] == wider["memory_bytes"]
    assert padded["matrix_instructions"] == wider["matrix_instructions"]
    assert padded["flops_per_token"] < wider["flops_per_token"]
    assert 0 < padded["padding_cost"] < 4 / 28
    assert main(["plan", "--config", *qwen]) == 0
    assert "tp 32 pads the 28 query heads to 32" in capsys.readouterr().out


def test_an_odd_number_of_heads_on_a_trn2_rank_is_marked(plan):
    found = plan("llama3.1-8b-trn2", "model.config=qwen2.5-7b")
    by_tp = {item["tp"]: item["attends_on_one_core"] for item in found["layouts"]}
    assert (by_tp[4], by_tp[16]) == (True, False)


def test_layouts_that_pad_no_heads_come_first(plan):
    found = plan("llama3.1-8b-gpu", "model.config=qwen2.5-7b")
    pads = [item["padded_heads"] > 0 for item in found["layouts"]]
    assert set(pads) == {False, True}
    assert pads == sorted(pads)


def test_a_window_costs_the_flash_kernels_bias_only_where_it_hides_a_key(plan):
    def activations(window):
        found = plan("llama3.1-8b-trn1", "model.config=mistral-7b-v0.3", f"model.overrides.sliding_window={window}")
        return found["memory_bytes"]["activations"]

    assert activations(8192) == activations("null")
    assert activations(4096) - activations("null") == 2 * 8192**2


def test_of_two_layouts_the_one_that_only_adds_traffic_or_idle_time_ranks_later(plan):
    """The model is small enough to need no recompute in any layout, so every layout computes as much."""
    untied_1b = ["model.config=llama3.2-1b", "model.overrides.tie_word_embeddings=false"]
    found = plan("llama3.1-8b-gpu", *untied_1b, "data.seq_len=2048", "parallel.keep_gathered=true")
    assert {item["recompute"] for item in found["layouts"]} == {"none"}
    ranking = [(item["tp"], item["pp"], item["cp"]) for item in found["layouts"]]
    assert ranking[0] == (1, 1, 1)
    assert [tp for tp, pp, cp in ranking if pp == cp == 1] == [1, 2, 4, 8]
    assert [pp for tp, pp, cp in ranking if tp == cp == 1] == [1, 2, 4, 8]


@pytest.mark.parametrize(
    ("recipe", "nodes", "gib"),
    [
        ("llama3.1-8b-trn1", 1, 6.7),
        ("llama3.1-8b-tp8-trn1", 1, 14.1),
        ("llama3.1-8b-tp8-trn1", 4, 12.0),
        ("llama2-7b-trn1", 1, 10.2),
        ("llama3.1-8b-trn2", 1, 9.5),
        ("small-trn1", 1, 2.8),
    ],
)
def test_the_updates_peak_counts(plan, recipe, nodes, gib):
    """The totals were worked out from the buffers of dumped graphs."""
    settings = AS_AWS_RUNS_IT if recipe in ("llama3.1-8b-trn1", "llama2-7b-trn1") else AS_AWS_RUNS_IT[:1]
    assert plan(recipe, f"parallel.nodes={nodes}", *settings)["memory_bytes"]["total"] / 2**30 == pytest.approx(
        gib, abs=0.06
    )


def test_a_layout_that_may_not_compile_is_neither_ranked_first_nor_advised(plan, capsys):
    found = plan("llama3.1-8b-tp8-trn1")
    assert found["fits"]
    assert not found["should_compile"]
    assert found["matrix_instructions"] == pytest.approx(4e6, rel=0.05)
    ranked = [(item["tp"], item["pp"], item["should_compile"]) for item in found["layouts"]]
    assert ranked == [(8, 2, True), (8, 4, True), (32, 1, True), (8, 1, False)]
    assert "parallel.tp=32" in plan("llama3.1-8b-tp8-trn1", "train.recompute=none")["advice"]
    assert not plan("llama3.1-8b-trn1", "train.micro_batch_size=4")["should_compile"]
    assert plan("llama3.1-8b-gpu")["matrix_instructions"] is None
    assert main(["plan", "--config=llama3.1-8b-tp8-trn1"]) == 0
    assert "It may not compile" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("grace_s", "nodes", "warns"), [(300, 1, False), (120, 4, False), (30, 1, True), (3, 64, True)]
)
def test_a_stop_that_cannot_fit_the_grace_period_draws_a_warning(capsys, grace_s, nodes, warns):
    """A step of 8B on one node takes 11 minutes. Only its micro-batches and the save have to fit."""
    assert main(["plan", "--config=llama3.1-8b-trn1", f"checkpoint.grace_s={grace_s}", f"parallel.nodes={nodes}"]) == 0
    assert (f"longer than the {grace_s} s between" in capsys.readouterr().err) == warns


def test_time_and_cost_reproduce_torchtitans_published_run(plan):
    """For this model on 8 H100s, it reports both 6,667 tokens a second on each, and 39% MFU."""
    found = plan("llama3.1-8b-gpu", "--mfu=0.39", "--price=2")
    hours = 30000 * 1024 * 8192 / (8 * 6667) / 3600
    assert (found["parameters"], found["checkpoint_bytes"]) == (8_030_261_248, 12 * 8_030_261_248)
    estimate = found["estimate"]
    assert estimate["hours_by_part"]["training"] == pytest.approx(hours, rel=0.01)
    assert [estimate["hours"], estimate["cost"]] == pytest.approx([hours, hours * 2], rel=0.02)


def test_trainiums_time_goes_by_its_data_sheet_and_its_cost_by_the_node(plan):
    """A trn1.32xlarge has 16 chips of 190 bf16 TFLOP/s, and a p5.48xlarge has 8 GPUs of 989."""
    gpu, trn1 = (
        plan(name, "parallel.nodes=32", "--price=2", "--mfu=0.25")["estimate"]
        for name in ("llama3.1-8b-gpu", "llama3.1-8b-trn1")
    )
    assert trn1["hours_by_part"]["training"] / gpu["hours_by_part"]["training"] == pytest.approx(8 * 989 / (16 * 190))
    assert trn1["cost"] == pytest.approx(trn1["hours"] * 64)


def test_a_layout_that_will_not_fit_says_what_to_change(plan):
    found = plan("llama3.1-8b-trn1", "parallel.tp=2")
    assert found["fits"] is False and plan("llama3.1-8b-trn1", *found["advice"].rstrip(".").split()[1:])["fits"]
    large = ["llama3.1-8b-trn1", "model.config=llama3.1-70b"]
    assert "parallel.tp=32 parallel.pp=8" in plan(*large, "parallel.nodes=32")["advice"]
    assert "parallel.pp" in plan(*large, "parallel.nodes=1")["advice"]
    long = plan("llama3.1-8b-128k-gpu", "parallel.cp=1", "train.recompute=none")
    assert plan("llama3.1-8b-128k-gpu", "parallel.cp=1", *long["advice"].rstrip(".").split()[1:])["fits"]


@pytest.mark.parametrize("size", ["70b-trn1", "8b-pp-trn1", "70b-gpu", "8b-128k-gpu"])
def test_the_recipes_with_a_pipeline_or_a_shared_sequence_fit(plan, size):
    found = plan(f"llama3.1-{size}")
    assert found["fits"]
    assert found["should_compile"]
    assert sum(sum(rank["layers"]) for rank in found["pipeline"]) == found["model"]["num_hidden_layers"]


def test_a_pipelines_memory_is_that_of_its_fullest_rank(plan):
    """With the 1F1B order, rank r of 4 keeps 4 - r micro-batches. Only the last rank holds logits."""

    def planned(vocab_size):
        sizes = f"model.overrides={{num_hidden_layers: 16, vocab_size: {vocab_size}}}"
        found = plan("tiny", sizes, "parallel.procs_per_node=4", "parallel.pp=4", "train.recompute=none")
        return found["memory_bytes"], found["pipeline"]

    memory, ranks = planned(vocab_size=257)
    assert [rank["layers"] for rank in ranks] == [[3], [5], [5], [3]]
    kept = [rank["memory_bytes"]["activations"] for rank in ranks]
    assert 2 * kept[1] == 3 * kept[2]
    assert memory == ranks[1]["memory_bytes"]  # It keeps 3 x 5 blocks' activations, and rank 0 keeps 4 x 3.

    memory, ranks = planned(vocab_size=200_000)
    assert memory == ranks[3]["memory_bytes"]


def test_a_pipeline_has_megatrons_bubble_and_at_tp_8_a_quarter_of_the_traffic(plan, capsys):
    """By Narayanan et al. (2021), idle over working time is (pp - 1) / (virtual stages x micro-batches)."""
    for virtual_stages in (1, 2):
        bubble = plan("llama3.1-70b-trn1", f"parallel.virtual_stages={virtual_stages}")["bubble"]
        assert bubble / (1 - bubble) == pytest.approx(7 / (virtual_stages * 256))
    narrow, wide = (
        plan(name, *AS_AWS_RUNS_IT)["traffic_bytes_per_token"] for name in ("llama3.1-8b-pp-trn1", "llama3.1-8b-trn1")
    )
    assert narrow < 0.25 * wide
    assert main(["plan", "--config=llama3.1-70b-trn1"]) == 0
    assert "bubble is 2.7% of a step" in capsys.readouterr().out


def test_the_mask_costs_one_bias_for_each_sample_and_the_8b_recipe_fits_with_it(plan, capsys):
    masked = ["llama3.1-8b-trn1", "data.document_mask=true"]
    assert plan(*masked)["document_mask_bytes"] == 128 * 2**20  # 8192 x 8192 values in bf16.
    assert plan(*masked, "train.micro_batch_size=2")["document_mask_bytes"] == 256 * 2**20
    assert plan("llama3.1-8b-128k-gpu")["document_mask_bytes"] is None
    assert plan(masked[0])["document_mask_bytes"] is None
    assert main(["plan", "--check", f"--config={masked[0]}", masked[1]]) == 0
    assert "data.document_mask takes 0.12 GiB" in capsys.readouterr().out


@pytest.mark.parametrize("recipe", ["llama3.1-8b-trn1", "llama3.1-8b-trn2-native"])
def test_scores_are_counted_only_at_a_length_that_the_flash_kernel_does_not_take(plan, recipe):
    def activations(length):
        settings = ["data.document_mask=true", "train.recompute=none", f"data.seq_len={length}"]
        return plan(recipe, *settings)["memory_bytes"]["activations"]

    assert activations(8160) - activations(8192) > 32 * 8160**2 * 5  # Each layer keeps a head's scores and weights.


def test_a_length_that_loses_the_flash_kernel_is_named(capsys):
    assert main(["plan", "--config=llama3.1-8b-trn1", "data.seq_len=3072"]) == 0
    assert "The flash kernel needs data.seq_len to be a multiple of 2048." in capsys.readouterr().out


@pytest.mark.parametrize("recipe", ["llama3.1-8b-trn2-native", "llama3.1-70b-trn2-native"])
def test_no_layout_for_torch_neuron_shares_a_sequence_inside_a_node(plan, recipe):
    assert {item["cp"] for item in plan(recipe)["layouts"]} == {1}


def test_passes_are_counted_where_the_data_is_at_hand_and_unknown_elsewhere(plan, capsys):
    write_tokens("tokens", [1] * (128 * 800 + 1))
    assert list(plan("tiny", "data.path=tokens")["passes"].values()) == [4]
    assert plan("tiny", "data.path=/not/here")["passes"] is None
    assert main(["plan", "--config=llama3.1-8b-continue-trn1"]) == 0
    assert "not known without the data" in capsys.readouterr().out


@pytest.mark.parametrize("recompute", ["none", "selective", "full"])
@pytest.mark.parametrize(
    ("sizes", "settings"),
    [
        ("hidden_size: 64, intermediate_size: 224, num_hidden_layers: 2", "data.seq_len=64 train.micro_batch_size=1"),
        ("hidden_size: 128, intermediate_size: 256, num_hidden_layers: 6", "data.seq_len=256 train.micro_batch_size=2"),
        (
            "hidden_size: 256, num_key_value_heads: 4, tie_word_embeddings: true",
            "data.seq_len=128 train.precision=bf16",
        ),
    ],
)
def test_the_memory_plan_against_a_real_model(sizes, settings, recompute):
    job = job_for("tiny", f"model.overrides={{{sizes}}}", f"train.recompute={recompute}", *settings.split())
    kept = {}

    def note(tensor):
        # Weights and the rotary tables are saved too, but exist anyway.
        if not isinstance(tensor if tensor._base is None else tensor._base, torch.nn.Parameter):
            kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with built_backend(job) as backend:
        backend.load_state({}, Progress())
        model = backend.model_part
        tokens = torch.zeros(job.config.train.micro_batch_size, job.config.data.seq_len, dtype=torch.long)
        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            loss = model(tokens, tokens)
        loss.backward()
        state = [tensor.nbytes for shard in backend.shards() for tensor in shard.tensors.values()]
        gradients = sum(4 * math.prod(parameter.grad.shape) for parameter in backend.parameters.values())
    measured = sum(size for at, size in kept.items() if at not in (model.cos.data_ptr(), model.sin.data_ptr()))
    planned = memory_needed(job.workload_at(1))
    assert (planned.weights, planned.gradients, planned.optimizer) == (sum(state[::3]), gradients, 2 * sum(state[1::3]))
    print(f"estimate / measured: {planned.activations / measured:.3f}")
    assert planned.activations == pytest.approx(measured, rel=0.2)


@pytest.mark.parametrize(("tp", "status", "answer"), [(32, 0, "The job should fit"), (2, 2, "The job will not fit")])
def test_the_answer_comes_first_and_check_makes_it_the_status(tp, status, answer, capsys):
    assert main(["plan", "--config=llama3.1-8b-trn1", f"parallel.tp={tp}"]) == 0
    said = capsys.readouterr().out
    assert said.startswith(answer) and said.index("hours") < said.index("max_steps:") < said.index("PJRT_DEVICE")
    assert main(["plan", "--config=llama3.1-8b-trn1", f"parallel.tp={tp}", "--check"]) == status


def test_a_finished_run_with_stages_has_no_time_left(train, capsys):
    train("stages=[{after_step: 4, optim.lr: 0.005}]")
    one_gpu = ["parallel.device=cuda", "parallel.instance_type=p5.48xlarge", "parallel.procs_per_node=1"]
    assert main(["plan", "--config=run/config.yaml", *one_gpu]) == 0
    assert "It takes an estimated 0.0 hours, and costs $0.00." in capsys.readouterr().out


def test_the_model_that_is_planned_is_the_one_that_would_be_trained(plan):
    recipe = "llama3.1-8b-continue-trn1"
    assert plan(recipe, "model.init_from=meta-llama/Llama-3.1-70B-Instruct")["parameters"] == 70_553_706_496
    assert plan(recipe, "model.config=llama3.1-70b")["parameters"] == 8_030_261_248
    for elsewhere in ("owner/other", "/not/here"):
        assert main(["plan", f"--config={recipe}", f"model.init_from={elsewhere}"]) == 2
        assert plan(recipe, f"model.init_from={elsewhere}", "model.config=llama2-7b")["parameters"] == 6_738_415_616


@pytest.mark.parametrize("packed", [True, False])
def test_the_share_of_evaluation_follows_the_forward_passes_of_the_real_run(
    plan, small_config, train, monkeypatch, packed
):
    monkeypatch.setitem(DEVICE_KINDS, "cpu", dataclasses.replace(DEVICE_KINDS["cpu"], compiles_each_shape=not packed))
    Path("text.txt").write_text("many words. " * 200)
    assert main(["prepare", "text.txt", f"--tokenizer={write_tokenizer()}", "--out=text"]) == 0
    questions = some_questions(40, longest_context=3)
    settings = ["data.path=text", "data.val_path=null", "data.val_fraction=0.1", "eval.at_start=true"]
    settings += [f"eval.tasks={write_task(questions)}", "stages=[{after_step: 6, eval.every_steps: 4}]"]
    passes = []
    faults.before(Llama, "forward", lambda *_, **__: passes.append(torch.is_grad_enabled()), monkeypatch.setattr)
    train(*settings)
    found = plan(small_config, "run.dir=planned", *settings)["evaluation"]
    work = [3 if trains else 1 for trains in passes]  # A backward pass costs two forward passes.
    assert found["evaluations"] == len([record for record in metrics() if "tasks" in record]) == 4
    assert found["share"] == pytest.approx(work.count(1) / sum(work), rel=0.1 if packed else 1e-6)


def test_the_plan_says_what_evaluation_takes_and_what_it_cannot_count(capsys):
    settings = [
        f"eval.tasks=[{write_task()}, s3://bucket/far.jsonl]",
        "data.val_path=/elsewhere",
        "eval.max_samples=null",
    ]
    assert main(["plan", "--config=llama3.1-8b-trn1", *settings]) == 0
    text = capsys.readouterr().out
    assert "Its 60 evaluations will take an estimated" in text and "With data.document_mask=true" in text
    assert "not on this machine: s3://bucket/far.jsonl, /elsewhere." in text
