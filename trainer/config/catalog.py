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


def _qwen2(vocab: int, context: int, tied: bool) -> dict[str, Any]:
    return {
        "model_type": "qwen2",
        "vocab_size": vocab,
        "bos_token_id": 151643,
        "eos_token_id": 151643,
        "max_position_embeddings": context,
        "tie_word_embeddings": tied,
        "rope_theta": 1000000.0,
        "rms_norm_eps": 1e-6,
        "max_window_layers": 0,  # If model.overrides turns the window on, all layers get it.
    }


def _qwen3(tied: bool) -> dict[str, Any]:
    return _qwen2(151936, 40960, tied) | {"model_type": "qwen3", "head_dim": 128}


_MISTRAL = {
    "model_type": "mistral",
    "vocab_size": 32768,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "max_position_embeddings": 32768,
    "rope_theta": 1000000.0,
    "sliding_window": None,
}
_SMOLLM3 = {
    "model_type": "smollm3",
    "vocab_size": 128256,
    "bos_token_id": 128000,
    "eos_token_id": 128001,
    "max_position_embeddings": 65536,
    "rope_theta": 5000000.0,
    "rms_norm_eps": 1e-6,
}
_LLAMA2 = {"vocab_size": 32000, "bos_token_id": 1, "eos_token_id": 2, "max_position_embeddings": 4096}
_BYTES = {"vocab_size": 258, "bos_token_id": 256, "eos_token_id": 257}

BUILT_IN: dict[str, dict[str, Any]] = {
    "llama2-7b": _sizes(4096, 11008, 32, 32, 32) | _LLAMA2,
    "llama3.1-8b": _sizes(4096, 14336, 32, 32, 8) | _llama3(8.0, tied=False),
    "llama3.1-70b": _sizes(8192, 28672, 80, 64, 8) | _llama3(8.0, tied=False),
    "llama3.2-1b": _sizes(2048, 8192, 16, 32, 8) | _llama3(32.0, tied=True),
    "llama3.2-3b": _sizes(3072, 8192, 28, 24, 8) | _llama3(32.0, tied=True),
    "mistral-7b-v0.3": _sizes(4096, 14336, 32, 32, 8) | _MISTRAL,
    "qwen2.5-0.5b": _sizes(896, 4864, 24, 14, 2) | _qwen2(151936, 32768, tied=True),
    "qwen2.5-1.5b": _sizes(1536, 8960, 28, 12, 2) | _qwen2(151936, 131072, tied=True),
    "qwen2.5-3b": _sizes(2048, 11008, 36, 16, 2) | _qwen2(151936, 32768, tied=True),
    "qwen2.5-7b": _sizes(3584, 18944, 28, 28, 4) | _qwen2(152064, 131072, tied=False),
    "qwen2.5-14b": _sizes(5120, 13824, 48, 40, 8) | _qwen2(152064, 131072, tied=False) | {"rms_norm_eps": 1e-5},
    "qwen2.5-32b": _sizes(5120, 27648, 64, 40, 8) | _qwen2(152064, 131072, tied=False) | {"rms_norm_eps": 1e-5},
    "qwen2.5-72b": _sizes(8192, 29568, 80, 64, 8) | _qwen2(152064, 131072, tied=False) | {"rms_norm_eps": 1e-5},
    "qwen3-0.6b": _sizes(1024, 3072, 28, 16, 8) | _qwen3(tied=True),
    "qwen3-1.7b": _sizes(2048, 6144, 28, 16, 8) | _qwen3(tied=True),
    "qwen3-4b": _sizes(2560, 9728, 36, 32, 8) | _qwen3(tied=True),
    "qwen3-8b": _sizes(4096, 12288, 36, 32, 8) | _qwen3(tied=False),
    "qwen3-14b": _sizes(5120, 17408, 40, 40, 8) | _qwen3(tied=False),
    "qwen3-32b": _sizes(5120, 25600, 64, 64, 8) | _qwen3(tied=False),
    "smollm3-3b": _sizes(2048, 11008, 36, 16, 4) | _SMOLLM3,
    "tiny": _sizes(128, 384, 2, 4, 2) | _llama3(8.0, tied=False) | _BYTES,
}


# The publishers' repositories, in lower case. The groups of a pattern, joined, give a built-in name.
_REPOSITORIES = [
    r"meta-llama/(?:meta-)?(llama)-([\d.]+-\d+b)(?:-instruct|-chat)?(?:-hf)?",
    r"qwen/(qwen[\d.]+-[\d.]+b)(?:-base|-instruct)?",
    r"mistralai/(mistral-7b)(?:-instruct)?(-v0\.3)",
    r"huggingfacetb/(smollm3-3b)(?:-base)?",
]


def built_in_like(hub_id: str) -> str | None:
    """Returns the built-in model that has the shape of a publisher's repository."""
    for pattern in _REPOSITORIES:
        found = re.fullmatch(pattern, hub_id.lower())
        name = "".join(found.groups()) if found else None
        if name in BUILT_IN:
            return name
    return None
