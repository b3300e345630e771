"""SmolLM3: Llama, with no RoPE in every fourth layer."""

from dataclasses import replace
from typing import Any

from trainer.model.families import llama
from trainer.model.family import Family, FamilyConfig, layer_types
from trainer.model.options import Options


def read(config: FamilyConfig) -> Options:
    without_rope = _layers_without_rope(config)
    window = config.switched_window(usual=without_rope)
    return replace(
        llama.read(config),
        layers_without_rope=without_rope,
        sliding_window=window.sliding_window,
        layers_with_window=window.layers_with_window,
    )


def _layers_without_rope(config: FamilyConfig) -> tuple[int, ...]:
    has_rope = config.by_layer("no_rope_layers", bool)  # In spite of its name, a 1 there means that a layer has RoPE.
    if has_rope:
        return tuple(layer for layer in config.layers if not has_rope[layer])
    interval = config.value("no_rope_layer_interval", int, above=0)
    return tuple(layer for layer in config.layers if (layer + 1) % interval == 0)


def write(options: Options, layers: range) -> dict[str, Any]:
    return llama.write(options, layers) | {
        "no_rope_layers": [int(layer not in options.layers_without_rope) for layer in layers],
        "use_sliding_window": bool(options.sliding_window),
        "sliding_window": options.sliding_window,
        "layer_types": layer_types(options, layers),
    }


FAMILY = Family(
    architecture="SmolLM3ForCausalLM",
    defaults={
        **llama.FAMILY.defaults,
        "no_rope_layers": None,
        "no_rope_layer_interval": 4,
        "use_sliding_window": False,
        "sliding_window": None,
        "layer_types": None,
        "num_key_value_heads": 4,
        "max_position_embeddings": 32768,
        "rope_theta": 2000000.0,
        "tie_word_embeddings": True,
    },
    read=read,
    write=write,
)
