"""Pipelines and shared sequences on four ranks, against transformers. One run passes through all layouts of a test."""

from pathlib import Path

import pytest

from tests.support.axes import FIVE_LAYERS, pass_through, two_sources
from tests.support.documents import loss_by_document, masked_data
from tests.support.flash_on_cpu import needs_varlen
from tests.support.peer import assert_follows_transformers, initial_peer, one_process
from tests.support.small import assert_same_curve, learnable_tokens, metrics, saved_steps, write_tokens
from tests.support.tasks import with_quiz

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("forked")]


def test_every_pair_of_axes_follows_transformers_through_one_checkpoint(start, train, monkeypatch):
    layouts = ["pp=2", "pp=2 tp=2", "pp=2 cp=2", "cp=2", "cp=2 tp=2", "tp=2", "pp=4", "cp=4"]
    layouts += ["pp=2 virtual_stages=2", "pp=2 replicas=2"]
    settings = [*FIVE_LAYERS, *two_sources(), *with_quiz(), f"train.max_steps={2 * len(layouts)}"]
    peer, batches = one_process(train, monkeypatch, *settings)
    pass_through(start, layouts, *settings)
    assert_follows_transformers(peer, batches, steps=2 * len(layouts))
    assert_same_curve("run", "alone")


def test_with_the_mask_each_layout_follows_transformers_on_each_document_alone(start, train, monkeypatch, tmp_path):
    layouts = ["pp=2 tp=2 train.recompute=full train.compile=true", "cp=2 tp=2 train.compile=true"]
    layouts += ["cp=4 train.recompute=full", "pp=2 virtual_stages=2 cp=2 train.recompute=selective"]
    settings = [*FIVE_LAYERS, *masked_data(tmp_path), *with_quiz(), "train.max_steps=8"]
    peer, batches = one_process(train, monkeypatch, *settings)
    pass_through(start, layouts, *settings, faults={"compile_with": {"backend": "aot_eager"}})
    assert_follows_transformers(peer, batches, steps=8, loss_of=loss_by_document)
    assert_same_curve("run", "alone")


@needs_varlen
def test_cudas_form_of_the_mask_compiles_whole_blocks_on_every_axis(start, train, tmp_path):
    layouts = ["cp=2 tp=2 train.recompute=full train.stop_after_steps=3", "pp=2 cp=2 train.stop_after_steps=3"]
    settings = [*masked_data(tmp_path), *with_quiz(), "train.max_steps=6"]
    train("run.dir=alone", *settings)
    pass_through(start, layouts, *settings, "train.compile=true", faults={"varlen_attention": {}})
    assert_same_curve("run", "alone")


def test_a_compiled_run_with_no_mask_packs_its_tasks_and_trains_alike(start):
    settings = ["train.max_steps=6", "eval.every_steps=2", "parallel.procs_per_node=2", "train.compile=true"]
    compiler = {"compile_with": {"backend": "aot_eager"}}
    start(*settings, "run.dir=plain", faults=compiler).expect(0)
    assert "after the warm-up" not in start(*settings, *with_quiz(), faults=compiler).expect(0)
    assert_same_curve("run", "plain", tolerance=0)
    assert metrics()[-1]["tasks"]["quiz"]["count"] == 13


def test_precompile_covers_a_masked_pipeline(start, train, tmp_path):
    settings = [*masked_data(tmp_path), "train.max_steps=6"]
    train("run.dir=alone", *settings)
    settings += ["parallel.procs_per_node=2", "parallel.pp=2", "train.compile=true"]
    start(*settings, "mode=precompile").expect(0)
    compiled = set(Path("compile-cache").rglob("*.so"))
    output = start(*settings).expect(0)
    assert "fits this run" in output and "after the warm-up" not in output
    assert compiled and set(Path("compile-cache").rglob("*.so")) == compiled
    assert_same_curve("run", "alone")


@pytest.mark.parametrize("virtual_stages", [1, 2])
def test_a_pipeline_skips_a_step_and_stops_inside_another_and_resumes_exactly(start, virtual_stages):
    settings = [*FIVE_LAYERS, "train.max_steps=4", "train.global_batch_size=48", "train.micro_batch_size=1"]
    settings += ["parallel.procs_per_node=4", "parallel.pp=2", f"parallel.virtual_stages={virtual_stages}"]
    settings += ["train.precision=bf16"]
    nan = {"nan_activations": {"steps": [2], "rank": 3}}
    start(*settings, "run.dir=whole", faults=nan).expect(0)
    stop = {"stop_inside": {"step": 4, "after": 5}, "record_micro_batches": {"folder": "."}}
    assert "Dropped the unfinished step 4" in start(*settings, faults=nan | stop).expect(75)
    passes = [Path(f"micro-batches-{rank}").read_text().split().count("4") for rank in range(4)]
    first_stages, last_stages = passes[:2], passes[2:]  # Of the two pipelines, which need not be equally far.
    assert first_stages == last_stages and 5 <= max(passes) <= 14 and saved_steps() == [3]
    start(*settings).expect(0)
    assert [record["step"] for record in metrics() if record.get("skipped")] == [2]
    assert_same_curve("run", "whole", tolerance=0)


def test_a_pipeline_imports_weights_and_stops_inside_an_evaluation(start, train, tmp_path):
    held_out = write_tokens(tmp_path / "held-out", learnable_tokens(16 * 4000, seed=2))
    settings = ["model.init_from=peer", "train.max_steps=3", "eval.every_steps=2", "eval.at_start=false"]
    initial_peer(train, *FIVE_LAYERS, "run.seed=7")
    train("run.dir=alone", *settings)
    settings += ["parallel.procs_per_node=4", "parallel.pp=2", "parallel.virtual_stages=2"]
    start(*settings, f"data.val_path={held_out}", faults={"stop_in_evaluation": {"after": 3, "rank": 3}}).expect(75)
    assert saved_steps() == [2] and "val_loss" not in metrics()[-1]
    train(*settings[:4])
    assert_same_curve("run", "alone", may_drop_evaluations=True)
