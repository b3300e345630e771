"""Mistral 7B, Nemo and Small: Llama, with a sliding window in all layers or in none."""

from typing import Any

from trainer.errors import InputError
from trainer.model.family import Family, FamilyConfig
from trainer.model.options import Options


def read(config: FamilyConfig) -> Options:
    window = config.value("sliding_window", int | None, above=0)
    layers = config.layers_with_window(window, usual=config.layers)
    if window and len(layers) < len(config.layers):
        raise InputError(
            f"layer_types in {config.source} leaves some layers without the window. That is the ministral family, "
            "which is not implemented."
        )
    return Options(sliding_window=window, layers_with_window=layers)


def write(options: Options, layers: range) -> dict[str, Any]:
    return {"sliding_window": options.sliding_window}  # Also where it is null, since no key would mean 4096.


FAMILY = Family(
    architecture="MistralForCausalLM",
    defaults={
        "sliding_window": 4096,
        "layer_types": None,
        "num_key_value_heads": 8,
        "max_position_embeddings": 131072,
    },
    read=read,
    write=write,
)
