"""Qwen2 and Qwen2.5: biases on the queries, keys and values, and optionally a window in the later layers."""

from dataclasses import replace
from typing import Any

from trainer.model.family import Family, FamilyConfig, layer_types
from trainer.model.options import Options


def read_window(config: FamilyConfig) -> Options:
    first_with_window = config.value("max_window_layers", int, at_least=0)
    return config.switched_window(usual=config.layers[first_with_window:])


def read(config: FamilyConfig) -> Options:
    return replace(read_window(config), qkv_bias=True)  # No key says so.


def write(options: Options, layers: range) -> dict[str, Any]:
    keys = {
        "use_sliding_window": bool(options.sliding_window),
        "sliding_window": options.sliding_window,
        "max_window_layers": min(options.layers_with_window, default=len(layers)),
    }
    if options.sliding_window:
        return keys | {"layer_types": layer_types(options, layers)}
    return keys


FAMILY = Family(
    architecture="Qwen2ForCausalLM",
    defaults={
        "use_sliding_window": False,
        "sliding_window": 4096,
        "max_window_layers": 28,
        "layer_types": None,
        "num_key_value_heads": 32,
        "max_position_embeddings": 32768,
    },
    read=read,
    write=write,
)
