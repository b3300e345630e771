"""Each family on four ranks of the native backend, against transformers."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from entrypoint.cli import main
from tests.support.axes import pass_through
from tests.support.documents import loss_by_document, masked_data
from tests.support.examples import lora_run
from tests.support.families import SMALL_FAMILIES, WITH_THE_MASK, family_run, write_family
from tests.support.flash_on_cpu import needs_varlen
from tests.support.lora_peer import assert_follows_peft, one_process_with_lora
from tests.support.peer import assert_follows_transformers, peer_loss
from tests.support.small import VOCAB, assert_same_curve

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("forked")]
# What the named axes leave of the four ranks is data parallelism. So these are all pairs of tp, pp, cp and dp.
PAIRS = ["tp=2 pp=2", "tp=2 cp=2", "pp=2 cp=2", "tp=2", "pp=2", "cp=2"]
MORE_LAYOUTS = {
    "qwen2": ["tp=2 replicas=2 train.recompute=full", "pp=4"],
    "qwen3": ["pp=2 replicas=2 virtual_stages=2"],
    "mistral": ["cp=2 replicas=2"],
    "smollm3": ["replicas=2 keep_gathered=true"],
}


@pytest.mark.parametrize("model_type", SMALL_FAMILIES)
def test_one_checkpoint_follows_transformers_through_every_pair_of_axes(
    start, train, monkeypatch, tmp_path, model_type
):
    masked = model_type in WITH_THE_MASK
    layouts = ["tp=4", *PAIRS, *MORE_LAYOUTS.get(model_type, [])]
    steps = 2 * len(layouts)
    settings = ["model.init_from=base", f"train.max_steps={steps}", *(masked_data(tmp_path) if masked else [])]
    peer, batches = family_run(train, monkeypatch, model_type, *settings)
    pass_through(start, layouts, *settings)
    loss_of = loss_by_document if masked else peer_loss
    assert_follows_transformers(peer, batches, steps, loss_of=loss_of, always_clips=False)
    assert_same_curve("run", "alone")

    assert main(["export", "run", "--out=exported"]) == 0
    exported = AutoModelForCausalLM.from_pretrained("exported")
    tokens = torch.randint(VOCAB, (2, 16))
    assert type(exported) is type(peer)
    torch.testing.assert_close(exported(tokens).logits, peer(tokens).logits, rtol=0, atol=1e-3)


@pytest.mark.parametrize("model_type", ["qwen2", "qwen3"])
def test_from_scratch_and_through_stages_every_layout_gives_one_curve(start, train, model_type):
    """The window hides nothing at the first stage's length, and the second stage changes the kind of RoPE scaling."""
    write_family(model_type)
    scaling = "model.overrides.rope_scaling: {rope_type: linear, factor: 2}"
    stages = f"stages=[{{after_step: 1, data.seq_len: 16}}, {{after_step: 3, {scaling}}}]"
    settings = ["model.config=base", "data.seq_len=4", stages, "train.max_steps=4"]
    train("run.dir=alone", *settings)
    pass_through(start, ["tp=4", "tp=2 pp=2"], *settings)
    assert_same_curve("run", "alone")


@pytest.mark.parametrize(("model_type", "changes"), [("qwen2", {}), ("qwen3", {"attention_bias": True})])
def test_lora_follows_peft(start, train, monkeypatch, tmp_path, model_type, changes):
    settings = lora_run(train, tmp_path)
    write_family(model_type, **changes)
    peer, batches = one_process_with_lora(train, monkeypatch, *settings)
    pass_through(start, ["tp=4", "tp=2 pp=2"], *settings)
    train(*settings)
    assert_follows_peft(peer, batches)


@needs_varlen
def test_with_cudas_form_of_the_mask_a_window_and_padding_compile_as_whole_blocks(start, train, tmp_path):
    write_family("qwen2")
    settings = ["model.init_from=base", *masked_data(tmp_path), "train.max_steps=4"]
    train("run.dir=alone", *settings)
    pass_through(start, ["tp=4", "cp=2 pp=2"], *settings, "train.compile=true", faults={"varlen_attention": {}})
    assert_same_curve("run", "alone")


def test_the_two_copies_of_a_tied_embedding_stay_equal_so_a_resume_is_exact(start):
    write_family("qwen3")
    settings = ["model.init_from=base", "train.precision=bf16", "train.max_steps=6", "parallel.procs_per_node=4"]
    start(*settings, "parallel.pp=2", "run.dir=whole").expect(0)
    start(*settings, "parallel.pp=2", "checkpoint.resume=whole/checkpoints/step-00000004").expect(0)
    assert_same_curve("run", "whole", tolerance=0)
