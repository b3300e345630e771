"""The time of a step, against throughputs that others have published. `-s` prints the table of docs/cost.md.

The assumed speeds were fitted to these same runs, so this pins the fit, and proves nothing of other runs.
"""

import json

import pytest

from entrypoint.cli import main
from tests.support.command import ROOT


def model(hidden, mlp, layers, heads, kv_heads, vocab):
    sizes = f"hidden_size: {hidden}, intermediate_size: {mlp}, num_hidden_layers: {layers}, vocab_size: {vocab}"
    return f"model.overrides={{{sizes}, num_attention_heads: {heads}, num_key_value_heads: {kv_heads}}}"


def mpt(hidden, layers):
    """A Llama that computes as much: its MLP has three matrices of 8/3 the hidden size, and MPT's has two of 4."""
    return model(hidden, 8 * hidden // 3, layers, hidden // 128, hidden // 128, vocab=50368)


def on_trn1(recipe, *settings, nodes, length, samples_per_s):
    as_aws_runs_it = ["parallel.keep_gathered=false", "train.recompute=selective"]
    arguments = [f"--config={recipe}", *as_aws_runs_it, *settings, f"parallel.nodes={nodes}", f"data.seq_len={length}"]
    return arguments, samples_per_s * length


def on_gpus(*settings, gpus, length, batch, micro_batch, recompute, tokens_per_s_each, instance="p5.48xlarge"):
    arguments = ["--config=llama3.1-8b-gpu", *settings, f"parallel.instance_type={instance}"]
    arguments += [f"parallel.nodes={gpus // 8}", f"data.seq_len={length}", f"train.recompute={recompute}"]
    arguments += [f"train.global_batch_size={batch}", f"train.micro_batch_size={micro_batch}"]
    return arguments, gpus * tokens_per_s_each


def torchtitan(*settings, recompute="selective", **run):
    return on_gpus(*settings, length=8192, recompute=recompute, **run)


def on_8_a100s(*settings, **run):
    return on_gpus(*settings, gpus=8, instance="p4de.24xlarge", **run)


LLAMA2_13B = model(5120, 13824, 40, 40, 40, 32000)
LLAMA2_70B = model(8192, 28672, 80, 64, 8, 32000)
PUBLISHED = {
    # aws-neuron/aws-neuron-sdk, benchmarks/trn1/training_data_decoder.csv: SDK 2.24 for Llama 3.1, 2.16 for Llama 2.
    "Llama 3.1 8B, 32 trn1 nodes, `tp` 32": on_trn1("llama3.1-8b-trn1", nodes=32, length=8192, samples_per_s=47.95),
    "Llama 3.1 70B, 32 trn1 nodes, `tp` 32, `pp` 8": on_trn1(
        "llama3.1-70b-trn1", nodes=32, length=8192, samples_per_s=7.94
    ),
    "Llama 2 7B, 16 trn1 nodes, `tp` 8": on_trn1("llama2-7b-trn1", nodes=16, length=4096, samples_per_s=93.3),
    "Llama 2 13B, 32 trn1 nodes, `tp` 8, `pp` 4": on_trn1(
        "llama2-7b-trn1", LLAMA2_13B, "parallel.pp=4", nodes=32, length=4096, samples_per_s=85.65
    ),
    "Llama 2 70B, 32 trn1 nodes, `tp` 32, `pp` 4": on_trn1(
        "llama2-7b-trn1", LLAMA2_70B, "parallel.tp=32", "parallel.pp=4", nodes=32, length=4096, samples_per_s=15.34
    ),
    # pytorch/torchtitan, benchmarks/llama3_h100_202412_torchtitan.md and asyncTP_llama3_h100_2025-06_torchtitan.md.
    "Llama 3.1 8B, 8 H100s": torchtitan(gpus=8, batch=16, micro_batch=2, tokens_per_s_each=6667),
    "Llama 3.1 8B, 8 H100s, not compiled": torchtitan(
        "train.compile=false", gpus=8, batch=16, micro_batch=2, tokens_per_s_each=5762
    ),
    "Llama 3.1 8B, 128 H100s": torchtitan(gpus=128, batch=256, micro_batch=2, tokens_per_s_each=6514),
    "Llama 3.1 8B, 64 H100s, `tp` 8": torchtitan(
        "parallel.tp=8", gpus=64, batch=96, micro_batch=12, tokens_per_s_each=4378
    ),
    "Llama 3.1 70B, 256 H100s, `tp` 8": torchtitan(
        "model.config=llama3.1-70b",
        "parallel.tp=8",
        recompute="full",
        gpus=256,
        batch=512,
        micro_batch=16,
        tokens_per_s_each=597.3,
    ),
    # mosaicml/llm-foundry, scripts/train/benchmarking/README.md.
    "MPT 7B, 8 H100s": on_gpus(
        mpt(4096, 32), gpus=8, length=2048, batch=48, micro_batch=6, recompute="none", tokens_per_s_each=10643
    ),
    "MPT 7B, 8 H100s, length 32,768": on_gpus(
        mpt(4096, 32), gpus=8, length=32768, batch=32, micro_batch=2, recompute="full", tokens_per_s_each=3318
    ),
    "MPT 13B, 64 H100s": on_gpus(
        mpt(5120, 40), gpus=64, length=2048, batch=128, micro_batch=2, recompute="none", tokens_per_s_each=4800
    ),
    "MPT 7B, 8 A100s": on_8_a100s(
        mpt(4096, 32), length=2048, batch=96, micro_batch=6, recompute="none", tokens_per_s_each=4641
    ),
    "MPT 13B, 8 A100s, length 8,192": on_8_a100s(
        mpt(5120, 40), length=8192, batch=120, micro_batch=5, recompute="full", tokens_per_s_each=1795
    ),
}


@pytest.mark.parametrize("name", PUBLISHED)
def test_the_estimate_is_near_a_published_throughput_and_the_manual_says_how_near(name, capsys):
    arguments, published = PUBLISHED[name]
    assert main(["plan", "--json", *arguments]) == 0
    plan = json.loads(capsys.readouterr().out)
    estimated = plan["tokens"] / (3600 * plan["estimate"]["hours_by_part"]["training"])
    row = f"| {name} | {published:,.0f} | {estimated:,.0f} | {estimated / published:.2f}x |"
    print(row)
    assert estimated == pytest.approx(published, rel=0.2)
    assert row in (ROOT / "docs/cost.md").read_text()
