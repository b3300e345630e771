"""The built-in models, as Hugging Face configs."""

import re
from typing import Any


def _sizes(hidden: int, ffn: int, layers: int, heads: int, kv_heads: int) -> dict[str, Any]:
    return {
        "hidden_size": hidden,
        "intermediate_size": ffn,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "rms_norm_eps": 1e-5,
    }


def _llama3(rope_factor: float, tied: bool) -> dict[str, Any]:
    return {
        "vocab_size": 128256,
        "bos_token_id": 128000,
        "eos_token_id": 128001,
        "max_position_embeddings": 131072,
        "tie_word_embeddings": tied,
        "rope_theta": 500000.0,
        "rope_scaling": {
            "rope_type": "llama3",
            "factor": rope_factor,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 8192,
        },
    }


_LLAMA2 = {"vocab_size": 32000, "bos_token_id": 1, "eos_token_id": 2, "max_position_embeddings": 4096}
_BYTES = {"vocab_size": 258, "bos_token_id": 256, "eos_token_id": 257}

BUILT_IN: dict[str, dict[str, Any]] = {
    "llama2-7b": _sizes(4096, 11008, 32, 32, 32) | _LLAMA2,
    "llama3.1-8b": _sizes(4096, 14336, 32, 32, 8) | _llama3(8.0, tied=False),
    "llama3.1-70b": _sizes(8192, 28672, 80, 64, 8) | _llama3(8.0, tied=False),
    "llama3.2-1b": _sizes(2048, 8192, 16, 32, 8) | _llama3(32.0, tied=True),
    "llama3.2-3b": _sizes(3072, 8192, 28, 24, 8) | _llama3(32.0, tied=True),
    "tiny": _sizes(128, 384, 2, 4, 2) | _llama3(8.0, tied=False) | _BYTES,
}


def built_in_like(hub_id: str) -> str | None:
    """Returns the built-in model that has the shape of one of Meta's repositories."""
    found = re.fullmatch(r"meta-llama/(?:meta-)?llama-([\d.]+-\d+b)(?:-instruct|-chat)?(?:-hf)?", hub_id.lower())
    if not found:
        return None
    name = f"llama{found[1]}"
    return name if name in BUILT_IN else None
