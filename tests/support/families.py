"""A small model of each family, as transformers saves it. Together they have every option and every kind of padding.

Each has 6 query heads, which tp 4 does not divide, and they differ in their KV heads. A window is shorter than the
small config's samples, and than many of its documents.
"""

import copy
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from tests.support.peer import train_alone
from tests.support.small import VOCAB
from trainer.config.schema import ModelConfig
from trainer.model.config_keys import shape_from_hf
from trainer.model.hf_config import resolve_shape
from trainer.tools.inference import load_model

SIZES = {
    "vocab_size": VOCAB,
    "hidden_size": 24,
    "intermediate_size": 42,
    "num_hidden_layers": 4,
    "num_attention_heads": 6,
    "max_position_embeddings": 64,
    "initializer_range": 0.1,
    "rope_theta": 100.0,
    "bos_token_id": None,
    "eos_token_id": None,
    "pad_token_id": None,
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}
SMALL_FAMILIES = {
    "qwen2": {
        "num_key_value_heads": 2,
        "use_sliding_window": True,
        "sliding_window": 5,
        "max_window_layers": 1,
        "tie_word_embeddings": True,
    },
    "qwen3": {"num_key_value_heads": 3, "head_dim": 8, "rope_scaling": YARN, "tie_word_embeddings": True},
    "mistral": {"num_key_value_heads": 6, "sliding_window": 3, "rope_scaling": {"rope_type": "linear", "factor": 2.0}},
    "smollm3": {"num_key_value_heads": 1, "no_rope_layer_interval": 2, "mlp_bias": True},
    "granite": {
        "num_key_value_heads": 2,
        "embedding_multiplier": 3.0,
        "attention_multiplier": 0.2,
        "residual_multiplier": 0.4,
        "logits_scaling": 0.7,
        "attention_bias": True,
        "mlp_bias": True,
        "tie_word_embeddings": True,
    },
}
WITH_THE_MASK = {"qwen2", "smollm3"}  # In the runs on several ranks. The others train on plain text.


def write_family(model_type, folder="base", **changes):
    """Saves a model whose norm weights and biases are random too, so that none can be left out unnoticed."""
    config = AutoConfig.for_model(model_type, **copy.deepcopy(SIZES | SMALL_FAMILIES.get(model_type, {}) | changes))
    torch.manual_seed(0)
    peer = AutoModelForCausalLM.from_config(config)
    for name, weight in peer.named_parameters():
        if name.endswith("bias"):
            weight.data.normal_(0, 0.3)
        elif weight.ndim == 1:
            weight.data.uniform_(0.5, 1.5)
    peer.save_pretrained(folder)
    return peer


def family_run(train, monkeypatch, model_type, *settings):
    """Writes a family's model into ./base, and trains into ./alone. Returns that model, and each step's batch."""
    peer = write_family(model_type)
    return peer, train_alone(train, monkeypatch, *settings)


def assert_computes_like(peer, folder="base"):
    """Compares the loss and each gradient on one rank, and checks that the config for an export is the same model."""
    shape = resolve_shape(ModelConfig(init_from=folder))
    model = load_model(shape, Path(folder), seq_len=40, cpu_only=True, precision="fp32")
    partition = model.partition
    tokens, labels = torch.randint(VOCAB, (2, 3, 40))

    loss = model(tokens, labels) / labels.numel()
    logits = peer(tokens).logits
    peer_loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten())
    torch.testing.assert_close(loss.squeeze(), peer_loss, rtol=0, atol=1e-5)
    loss.backward()
    peer_loss.backward()
    tiles = [tile for name, parameter in model.named_parameters() for tile in partition.tiles(name, parameter.grad)]
    peer_gradients = {name: weight.grad for name, weight in peer.named_parameters()}
    torch.testing.assert_close({tile.name: tile.values for tile in tiles}, peer_gradients, rtol=0, atol=1e-5)

    assert shape_from_hf(shape.to_hf(), "the export") == shape
    exported = AutoModelForCausalLM.from_config(AutoConfig.for_model(**shape.to_hf()))
    exported.load_state_dict(peer.state_dict())
    assert shape.to_hf()["architectures"] == [type(peer).__name__]
    torch.testing.assert_close(exported(tokens).logits, logits, rtol=0, atol=0)
