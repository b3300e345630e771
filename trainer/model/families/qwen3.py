"""The dense Qwen3 models: a norm on each head's query and key, and Qwen2's window."""

from dataclasses import replace
from typing import Any

from trainer.model.families import qwen2
from trainer.model.family import Family, FamilyConfig
from trainer.model.options import Options


def read(config: FamilyConfig) -> Options:
    attention_bias = config.is_on("attention_bias")
    return replace(qwen2.read_window(config), qk_norm=True, qkv_bias=attention_bias, output_bias=attention_bias)


def write(options: Options, layers: range) -> dict[str, Any]:
    return qwen2.write(options, layers) | {"attention_bias": options.qkv_bias}


FAMILY = Family(
    architecture="Qwen3ForCausalLM",
    defaults=qwen2.FAMILY.defaults | {"attention_bias": False, "head_dim": 128},
    read=read,
    write=write,
)
