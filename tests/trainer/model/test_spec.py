"""The table of weights, against transformers."""

import subprocess
import sys
from dataclasses import replace

import pytest
import torch
from transformers import LlamaConfig, LlamaForCausalLM
from transformers.models.llama.modeling_llama import LlamaRMSNorm

from trainer.backends.native.ops import NativeOps
from trainer.config.catalog import BUILT_IN
from trainer.config.schema import LoraConfig, ModelConfig
from trainer.model.hf_config import resolve_shape
from trainer.model.llama import Llama
from trainer.model.partition import Partition, Tile
from trainer.model.spec import COLUMNS, ROWS, weight_table
from trainer.model.weights import SeededWeights


@pytest.mark.parametrize("name", ["llama2-7b", "llama3.1-8b", "llama3.2-1b"])
def test_it_has_the_names_shapes_splits_and_norms_of_transformers(name):
    config = LlamaConfig(**BUILT_IN[name] | {"num_hidden_layers": 2})
    with torch.device("meta"):
        peer = LlamaForCausalLM(config)
    table = resolve_shape(ModelConfig(name, overrides={"num_hidden_layers": 2})).weights
    assert {name: spec.shape for name, spec in table.items()} == {name: p.shape for name, p in peer.named_parameters()}

    norms = {f"{name}.weight" for name, module in peer.named_modules() if isinstance(module, LlamaRMSNorm)}
    assert {name for name, spec in table.items() if spec.init == "ones"} == norms
    assert {name for name, spec in table.items() if not spec.decay} == norms
    assert {name for name, spec in table.items() if not spec.split} == norms
    # A "colwise" layer splits its outputs, which are the rows of its weight.
    plan = {name: style for name, style in config.base_model_tp_plan.items() if name.endswith("_proj")}
    assert len(plan) == 7
    for module, style in plan.items():
        dim = table[f"model.{module.replace('*', '1')}.weight"].split.dim
        assert dim == {"colwise": ROWS, "rowwise": COLUMNS}[style], module


@pytest.mark.parametrize("tp", [1, 8, 32])
def test_the_model_has_the_parameters_that_the_table_gives(tp):
    partition = Partition(resolve_shape(ModelConfig("llama3.1-8b", overrides={"vocab_size": 1001})), tp)
    built = {name: p.shape for name, p in Llama(NativeOps(partition)).named_parameters()}
    assert built == {name: partition.local_shape(name) for name in partition.shape.weights_by_parameter}


@pytest.mark.parametrize("name", ["layers.0.self_attn.qkv_proj.bias", "layers.0.self_attn.qkv_proj", "lm_head.wieght"])
def test_an_unknown_parameter_is_an_error(name):
    partition = Partition(resolve_shape(ModelConfig("tiny")))
    with pytest.raises(KeyError, match=f"no row for the parameter {name}"):
        partition.shape.weights_in(name)
    with pytest.raises(KeyError, match=f"no row for the parameter {name}"):
        partition.local_shape(name)


def test_the_biases_of_fused_layers_are_fused_and_split_alike():
    shape = resolve_shape(ModelConfig("llama3.1-8b", overrides={"attention_bias": True}))
    partition = Partition(shape, tp=8, rank=1, head_rank=1)
    assert partition.local_shape("layers.3.self_attn.qkv_proj.weight") == (768, 4096)
    assert partition.local_shape("layers.3.self_attn.qkv_proj_bias") == (768,)
    tiles = partition.tiles("layers.3.self_attn.qkv_proj_bias", torch.zeros(768))
    assert {tile.name: tile.slices for tile in tiles} == {
        "model.layers.3.self_attn.q_proj.bias": (slice(512, 1024),),
        "model.layers.3.self_attn.k_proj.bias": (slice(128, 256),),
        "model.layers.3.self_attn.v_proj.bias": (slice(128, 256),),
    }


def test_a_bias_gets_no_adapter():
    lora = LoraConfig(rank=4)
    with_biases = resolve_shape(ModelConfig("tiny", overrides={"attention_bias": True, "mlp_bias": True}))
    assert with_biases.with_lora(lora).trained == resolve_shape(ModelConfig("tiny")).with_lora(lora).trained


def test_each_norm_takes_its_own_size_from_the_table(monkeypatch):
    sizes = {
        "layers.0.input_layernorm.weight": (3,),
        "layers.1.input_layernorm.weight": (5,),
        "layers.1.post_attention_layernorm.weight": (7,),
        "norm.weight": (11,),
    }

    def with_other_sizes(shape):
        return [replace(weight, shape=sizes.get(weight.parameter, weight.shape)) for weight in weight_table(shape)]

    monkeypatch.setattr("trainer.model.shape.weight_table", with_other_sizes)
    model = Llama(NativeOps(Partition(resolve_shape(ModelConfig("tiny")))))
    assert {name: model.get_parameter(name).shape for name in sizes} == sizes


def test_it_needs_no_torch():
    code = "import sys, trainer.model.spec, trainer.model.partition; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_scaled_first_weights_have_the_deviations_of_mlperfs_reference():
    """Megatron-Core 0.11 gives o_proj and down_proj 0.02 / sqrt(2 x 32), and every other matrix 0.02."""
    shape = resolve_shape(ModelConfig("llama3.1-8b"))
    for name in (name for name, weight in shape.weights.items() if len(weight.shape) == 2 and ".1" not in name):
        SeededWeights(shape, 0, scaled=True).fill([Tile(name, (0, 0), values := torch.empty(128, 128))])
        assert values.std() == pytest.approx(
            0.0025 if name.endswith(("o_proj.weight", "down_proj.weight")) else 0.02, rel=0.03
        )
