"""The dense Granite models: Llama, with constant factors on the embeddings, scores, residual branches and logits."""

from dataclasses import replace
from typing import Any

from trainer.model.families import llama
from trainer.model.family import Family, FamilyConfig
from trainer.model.options import Options

# Each has an option of the same name.
_FACTORS = ("embedding_multiplier", "attention_multiplier", "residual_multiplier", "logits_scaling")


def read(config: FamilyConfig) -> Options:
    return replace(llama.read(config), **{key: config.value(key, float, above=0) for key in _FACTORS})


def write(options: Options, layers: range) -> dict[str, Any]:
    return llama.write(options, layers) | {key: getattr(options, key) for key in _FACTORS}


FAMILY = Family(
    architecture="GraniteForCausalLM",
    defaults=llama.FAMILY.defaults | dict.fromkeys(_FACTORS, 1.0),
    read=read,
    write=write,
)
