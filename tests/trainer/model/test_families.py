"""Each family's config, weights and arithmetic on one rank, against transformers."""

import json
from pathlib import Path

import pytest
import torch
from transformers import CONFIG_MAPPING, AutoConfig, AutoModelForCausalLM

from tests.support.families import SIZES, SMALL_FAMILIES, YARN, assert_computes_like, write_family
from trainer.config.catalog import BUILT_IN, built_in_like
from trainer.config.schema import ModelConfig
from trainer.errors import InputError
from trainer.model.config_keys import shape_from_hf
from trainer.model.families import FAMILIES
from trainer.model.hf_config import resolve_shape
from trainer.model.shape import HF_FIELDS
from trainer.model.unsupported import NEUTRAL
from trainer.model.weight_files import match_tensors

NEEDS_QWEN3_NEXT = pytest.mark.skipif("qwen3_next" not in CONFIG_MAPPING, reason="this transformers has no Qwen3-Next")
WINDOW = {"use_sliding_window": True, "sliding_window": 7}
MIXED_LAYERS = ["sliding_attention", "full_attention", "sliding_attention", "full_attention"]
BARE = {name: SIZES[name] for name in ("vocab_size", "intermediate_size")} | {
    "hidden_size": 64,
    "num_hidden_layers": 30,
    "num_attention_heads": 32,
}


def read(content, **overrides):
    Path("config.json").write_text(json.dumps(content))
    return resolve_shape(ModelConfig("config.json", overrides=overrides))


def small(model_type):
    return SIZES | SMALL_FAMILIES.get(model_type, {}) | {"model_type": model_type}


@pytest.mark.parametrize(
    ("model_type", "changes"),
    [
        *((model_type, {}) for model_type in SMALL_FAMILIES),
        ("llama", {"attention_bias": True, "mlp_bias": True}),
        ("qwen2", {"use_sliding_window": False}),
        ("qwen3", WINDOW | {"layer_types": MIXED_LAYERS, "attention_bias": True}),
        ("mistral", {"sliding_window": None, "head_dim": 10}),
        ("mistral", {"sliding_window": 1}),
        ("smollm3", WINDOW | {"no_rope_layers": [0, 1, 1, 0], "attention_bias": True}),
    ],
)
def test_losses_and_gradients_equal_those_of_transformers(model_type, changes):
    assert_computes_like(write_family(model_type, **changes))


@pytest.mark.parametrize(
    "scaling",
    [
        {"rope_type": "yarn", "factor": 4.0},
        YARN | {"original_max_position_embeddings": 256, "beta_fast": 8.0, "beta_slow": 2.0},
        YARN | {"original_max_position_embeddings": 256, "truncate": False, "attention_factor": 1.5},
        YARN | {"mscale": 1.0, "mscale_all_dim": 0.5},
        YARN | {"mscale": 2.0, "mscale_all_dim": 0},
        {"type": "linear", "factor": 3.0},
    ],
)
def test_each_kind_of_rope_scaling_equals_that_of_transformers(scaling):
    assert_computes_like(write_family("qwen3", head_dim=32, rope_scaling=dict(scaling)))


@pytest.mark.parametrize("model_type", FAMILIES)
def test_a_key_that_is_left_out_has_the_default_of_transformers(model_type):
    AutoConfig.for_model(model_type, **BARE).save_pretrained("saved")
    in_full = resolve_shape(ModelConfig("saved")).settings()
    bare = read(BARE | {"model_type": model_type}).settings()
    assert [name for name in bare if bare[name] != in_full[name] and "token" not in name] == []


def test_each_family_has_a_small_model_and_llama_refuses_its_keys():
    assert FAMILIES.keys() == {"llama", *SMALL_FAMILIES}
    # transformers gives these no meaning in a Llama, and configs that were converted to one still have them.
    inert = {"max_window_layers", "no_rope_layer_interval"}
    own_keys = {key for family in FAMILIES.values() for key in family.defaults} - {*HF_FIELDS, "layer_types"}
    assert own_keys - inert <= NEUTRAL.keys()


def test_mistral_has_a_window_where_the_key_is_absent_and_none_where_it_is_null():
    absent = BARE | {"model_type": "mistral"}
    assert read(absent).options.sliding_window == 4096
    assert read(absent | {"sliding_window": None}).options.sliding_window is None
    assert read(absent, sliding_window="null").options.sliding_window is None


def test_a_window_that_qwen_does_not_turn_on_has_no_effect():
    assert read(small("qwen2") | {"use_sliding_window": False}).windows(64) == {None}


@pytest.mark.parametrize(
    ("name", "count"),
    [
        ("mistral-7b-v0.3", 7_248_023_552),
        ("qwen2.5-0.5b", 494_032_768),
        ("qwen2.5-1.5b", 1_543_714_304),
        ("qwen2.5-3b", 3_085_938_688),
        ("qwen2.5-7b", 7_615_616_512),
        ("qwen2.5-14b", 14_770_033_664),
        ("qwen2.5-32b", 32_763_876_352),
        ("qwen2.5-72b", 72_706_203_648),
        ("qwen3-0.6b", 596_049_920),
        ("qwen3-1.7b", 1_720_574_976),
        ("qwen3-4b", 4_022_468_096),
        ("qwen3-8b", 8_190_735_360),
        ("qwen3-14b", 14_768_307_200),
        ("qwen3-32b", 32_762_123_264),
        ("smollm3-3b", 3_075_098_624),
    ],
)
def test_built_in_models_have_their_published_sizes_and_the_weights_of_transformers(name, count):
    shape = resolve_shape(ModelConfig(name))
    assert shape.parameter_count == count
    shallow = resolve_shape(ModelConfig(name, overrides={"num_hidden_layers": 1}))
    with torch.device("meta"):
        peer = AutoModelForCausalLM.from_config(AutoConfig.for_model(**shallow.to_hf()))
    assert shallow.weight_shapes() == {name: tuple(weight.shape) for name, weight in peer.named_parameters()}
    assert shape_from_hf(shape.to_hf(), "itself") == shape


@pytest.mark.parametrize(
    ("hub_id", "name"),
    [
        ("Qwen/Qwen3-8B", "qwen3-8b"),
        ("Qwen/Qwen3-0.6B-Base", "qwen3-0.6b"),
        ("Qwen/Qwen2.5-7B-Instruct", "qwen2.5-7b"),
        ("mistralai/Mistral-7B-Instruct-v0.3", "mistral-7b-v0.3"),
        ("HuggingFaceTB/SmolLM3-3B-Base", "smollm3-3b"),
        ("meta-llama/Meta-Llama-3.1-8B-Instruct", "llama3.1-8b"),
        ("Qwen/Qwen3-30B-A3B", None),
        ("Qwen/Qwen3.5-4B", None),
        ("Qwen/Qwen3-8B-FP8", None),
        ("mistralai/Mistral-7B-v0.1", None),
    ],
)
def test_a_publishers_repository_is_known_with_no_network(hub_id, name):
    assert built_in_like(hub_id) == name


@pytest.mark.parametrize(
    ("model_type", "feature"),
    [
        ("qwen3_moe", "a mixture of experts"),
        ("mixtral", "a mixture of experts"),
        ("deepseek_v3", "a mixture of experts; latent attention"),
        ("llama4", "a mixture of experts; an image encoder"),
        pytest.param("qwen3_next", "linear attention", marks=NEEDS_QWEN3_NEXT),
        ("qwen2_5_vl", "an image encoder"),
        ("mamba2", "state-space layers"),
        ("gemma3_text", "GELU"),
        ("olmo2", "norms after attention"),
        ("phi3", "stored fused"),
        ("gpt2", "LayerNorm"),
        ("t5", "an encoder and a decoder"),
    ],
)
def test_another_model_is_refused_with_the_feature_that_is_lacking(model_type, feature):
    AutoConfig.for_model(model_type).to_json_file("config.json", use_diff=False)
    with pytest.raises(InputError, match=f"{model_type}.*lacks: .*{feature}.*qwen2, qwen3"):
        resolve_shape(ModelConfig("config.json"))


@pytest.mark.parametrize(
    ("model_type", "change", "message"),
    [
        ("qwen3", {"num_experts": 8}, "a mixture of experts"),
        ("qwen3", {"layer_types": ["linear_attention"] * 4}, "linear_attention"),
        ("qwen3", {"layer_types": MIXED_LAYERS}, "no window is turned on"),
        ("qwen3", {"mlp_bias": True}, "mlp_bias"),
        ("qwen3", {"is_causal": False}, "is_causal"),
        ("qwen3", {"quantization_config": {"quant_method": "fp8"}}, "quantization_config"),
        ("qwen3", {"rope_scaling": YARN | {"attn_factor": 0.9}}, "attn_factor=null"),
        ("qwen3", {"rope_scaling": YARN | {"beta_fast": 0.5}}, "below beta_slow"),
        ("qwen3", {"rope_scaling": {"rope_type": "yarn"}}, "no factor"),
        ("qwen3", {"rope_parameters": {"rope_theta": 9.0, "partial_rotary_factor": 0.5}, "rope_scaling": None}, "0.5"),
        ("qwen3", {"rope_scaling": {"factor": 4}}, "has factor, but no rope_type"),
        ("qwen3", {"rope_scaling": {"rope_type": "default", "factor": 4}}, "has factor, but no rope_type"),
        ("qwen3", {"original_max_position_embeddings": 8}, "goes by 16"),
        ("qwen2", {"sliding_window": 0}, "sliding_window.*above 0"),
        ("qwen2", {"dual_chunk_attention_config": {"chunk_size": 8}}, "dual_chunk_attention_config"),
        ("mistral", {"attention_bias": True}, "attention_bias"),
        ("mistral", {"layer_types": MIXED_LAYERS}, "ministral"),
        ("smollm3", {"no_rope_layers": [1, 0]}, "2 entries, but the model has 4 layers"),
        ("smollm3", {"no_rope_layer_interval": None}, "no_rope_layer_interval"),
        ("llama", {"layer_types": MIXED_LAYERS}, "sliding_attention"),
        ("llama", {"no_rope_layers": [1, 1, 1, 0]}, "no_rope_layers"),
        (None, {"architectures": ["Qwen3ForCausalLM"]}, "no model_type"),
    ],
)
def test_a_key_that_would_change_the_result_is_never_ignored(model_type, change, message):
    with pytest.raises(InputError, match=message):
        read(small(model_type) | change)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"sliding_window": "512"}, "no layer gets one"),
        ({"use_sliding_window": "true", "max_window_layers": "36"}, "no layer gets one"),
        ({"no_rope_layer_interval": "4"}, "no_rope_layer_interval is no key of a qwen3 model"),
        ({"model_type": "mistral", "use_sliding_window": "false"}, "Its own keys are sliding_window"),
        ({"model_type": "qwen2", "attention_bias": "false"}, "attention_bias is no key of a qwen2 model"),
        ({"rope_scaling": {"rope_type": "yarn", "factor": 4}, "max_position_embeddings": 131072}, "was trained"),
    ],
)
def test_an_override_that_would_not_do_what_it_says_is_refused(overrides, message):
    with pytest.raises(InputError, match=message):
        resolve_shape(ModelConfig("qwen3-8b", overrides=overrides))


def test_overrides_can_cut_layers_off_change_the_kind_of_scaling_and_drop_a_key():
    saved = resolve_shape(ModelConfig("smollm3-3b")).to_hf()
    assert read(saved, num_hidden_layers="9").options.layers_without_rope == (3, 7)
    assert read(saved, num_hidden_layers="9", no_rope_layer_interval="3").options.layers_without_rope == (2, 5, 8)
    linear = {"rope_type": "linear", "factor": 2.0}
    assert read(BUILT_IN["llama3.1-8b"], rope_scaling=linear).to_hf()["rope_scaling"] == linear
    with_unknown_key = small("qwen3") | {"rope_scaling": YARN | {"attn_factor": 0.9}}
    assert read(with_unknown_key, rope_scaling={"attn_factor": "null"}) == read(small("qwen3"))


def test_overrides_of_the_window_win_over_a_saved_list_of_the_layers():
    saved = read(small("qwen2")).to_hf()
    assert read(saved, max_window_layers="3").options.layers_with_window == (3,)
    assert read(saved, use_sliding_window="false").options.layers_with_window == ()
    assert read(saved | {"layer_types": MIXED_LAYERS}, sliding_window="9").options.layers_with_window == (0, 2)


def test_scaling_that_is_added_to_a_config_of_transformers_5_cannot_lose_its_theta():
    saved = BARE | {"model_type": "qwen3", "rope_parameters": {"rope_type": "default", "rope_theta": 1e6}}
    assert read(saved, rope_scaling=YARN).rope_theta == 1e6
    with pytest.raises(InputError, match="both rope_scaling and rope_parameters"):
        read(saved | {"rope_scaling": YARN})


def test_a_family_that_is_tied_by_default_can_be_untied():
    write_family("smollm3")
    content = json.loads(Path("base/config.json").read_text())
    content.pop("tie_word_embeddings", None)
    Path("base/config.json").write_text(json.dumps(content))
    stored = match_tensors(read(content, tie_word_embeddings="false"), Path("base"))
    assert stored["lm_head.weight"] == stored["model.embed_tokens.weight"]


def test_a_vocabulary_that_would_shrink_names_the_override():
    write_family("qwen2")
    shape = resolve_shape(ModelConfig(init_from="base", overrides={"vocab_size": 60}))
    with pytest.raises(InputError, match="67 ids.*leave model.overrides.vocab_size out"):
        match_tensors(shape, Path("base"), may_grow=True)


def test_a_window_lowers_the_flops_by_the_scores_that_it_hides():
    length = 8192
    windowed = resolve_shape(ModelConfig("mistral-7b-v0.3", overrides={"sliding_window": 1024}))
    plain = resolve_shape(ModelConfig("mistral-7b-v0.3"))
    keys_seen = torch.arange(1, length + 1)
    share = keys_seen.clamp(max=1024).sum().item() / keys_seen.sum().item()
    attention = windowed.flops_per_token(length) - plain.flops_per_token(0)
    full_attention = plain.flops_per_token(length) - plain.flops_per_token(0)
    assert attention / full_attention == pytest.approx(share, rel=1e-3)
