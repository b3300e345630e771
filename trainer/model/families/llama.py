"""Llama 2 and 3, and the many models that are published in their form."""

from typing import Any

from trainer.model.family import Family, FamilyConfig
from trainer.model.options import Options


def read(config: FamilyConfig) -> Options:
    attention_bias = config.is_on("attention_bias")
    return Options(qkv_bias=attention_bias, output_bias=attention_bias, mlp_bias=config.is_on("mlp_bias"))


def write(options: Options, layers: range) -> dict[str, Any]:
    return {"attention_bias": options.qkv_bias, "mlp_bias": options.mlp_bias}


FAMILY = Family(
    architecture="LlamaForCausalLM",
    defaults={"attention_bias": False, "mlp_bias": False},
    read=read,
    write=write,
)
