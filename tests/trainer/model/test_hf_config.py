import json
from pathlib import Path

import pytest
import torch
from transformers import LlamaConfig, LlamaForCausalLM
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

from trainer.config.catalog import BUILT_IN
from trainer.config.schema import ModelConfig
from trainer.errors import InputError
from trainer.model.hf_config import resolve_shape
from trainer.model.rope import frequencies

LLAMA31 = BUILT_IN["llama3.1-8b"]
SCALING = LLAMA31["rope_scaling"]
NO_ROPE = {name: value for name, value in LLAMA31.items() if not name.startswith("rope")}


def read(content, **overrides):
    Path("config.json").write_text(json.dumps(content))
    return resolve_shape(ModelConfig("config.json", overrides=overrides))


@pytest.mark.parametrize(
    ("name", "count"),
    [
        ("llama2-7b", 6_738_415_616),
        ("llama3.1-8b", 8_030_261_248),
        ("llama3.1-70b", 70_553_706_496),
        ("llama3.2-1b", 1_235_814_400),
        ("llama3.2-3b", 3_212_749_824),
    ],
)
def test_built_in_models_have_their_published_sizes_and_the_weights_and_rope_of_transformers(name, count):
    shape = resolve_shape(ModelConfig(name))
    config = LlamaConfig(**shape.to_hf())
    with torch.device("meta"):
        peer = LlamaForCausalLM(config)
    assert shape.parameter_count == count
    assert shape.weight_shapes() == {name: tuple(weight.shape) for name, weight in peer.named_parameters()}
    torch.testing.assert_close(frequencies(shape), LlamaRotaryEmbedding(config).inv_freq, rtol=1e-6, atol=0)


@pytest.mark.parametrize(
    "content",
    [
        NO_ROPE | {"rope_parameters": SCALING | {"rope_theta": 500000.0}, "head_dim": 128, "dtype": "bfloat16"},
        LLAMA31 | {"rope_scaling": {name.replace("rope_", ""): value for name, value in SCALING.items()}},
        LLAMA31 | {"auto_map": {"AutoModel": "no.such"}, "pad_token_id": 0, "sequence_parallel_enabled": False},
        LLAMA31 | {"head_dim": None, "attention_bias": False, "attention_dropout": 0.0, "eos_token_id": [128001]},
    ],
)
def test_every_spelling_gives_the_same_model(content):
    assert read(content) == resolve_shape(ModelConfig("llama3.1-8b"))


def test_what_transformers_saves_is_read_back():
    LlamaConfig(**LLAMA31).save_pretrained("saved")
    assert resolve_shape(ModelConfig("saved")) == resolve_shape(ModelConfig("llama3.1-8b"))


def test_absent_keys_take_the_defaults_of_transformers():
    shape = read({name: value for name, value in NO_ROPE.items() if name != "num_key_value_heads"})
    assert (shape.rope_theta, shape.rope_scaling, shape.num_key_value_heads) == (10000, None, 32)


def test_llama31_with_no_scaling_is_pointed_out(capsys):
    assert read(LLAMA31 | {"rope_scaling": None}).rope_scaling is None
    assert "not Llama 3.1" in capsys.readouterr().err


def test_overrides_reach_into_either_rope_spelling():
    newer = NO_ROPE | {"rope_parameters": SCALING | {"rope_theta": 500000.0}}
    shape = read(newer, rope_theta="1e6", rope_scaling={"factor": "32"})
    assert (shape.rope_theta, shape.rope_scaling.factor, shape.rope_scaling.high_freq_factor) == (1e6, 32, 4)
    assert read(newer, rope_scaling="null").rope_scaling is None


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"rope_scaling": {"rope_type": "longrope", "factor": 2}}, "'longrope'"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "'dynamic'"),
        ({"sliding_window": 4096}, "sliding_window"),
        ({"attention_dropout": 0.1}, "attention_dropout"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"model_type": "falcon"}, "model_type"),
        ({"num_key_value_heads": 5}, "does not divide"),
        ({"hidden_size": None}, "has no hidden_size"),
        ({"num_hidden_layers": 0}, "num_hidden_layers.*above 0"),
    ],
)
def test_what_is_not_implemented_is_refused(change, message):
    with pytest.raises(InputError, match=message):
        read(LLAMA31 | change)


def test_misspelt_names_get_a_suggestion():
    with pytest.raises(InputError, match="Did you mean num_hidden_layers"):
        read(LLAMA31, num_layers=2)
    with pytest.raises(InputError, match="Did you mean llama3.1-8b"):
        resolve_shape(ModelConfig("llama-3.1-8B"))
