"""Adapters that PEFT writes, and the logits that PEFT gives them."""

import copy
import json
import warnings
from pathlib import Path

import peft
import torch
from transformers import AutoModelForCausalLM

IDS = torch.arange(1, 25).view(2, 12)


def write_adapter(folder, base="base", vocab_size=None, **settings):
    """Saves an adapter whose trained tensors all differ from their first values. Returns the model that was saved."""
    torch.manual_seed(3)
    model = AutoModelForCausalLM.from_pretrained(Path(base).absolute())
    if vocab_size:
        model.resize_token_embeddings(vocab_size)
    defaults = {"r": 3, "lora_alpha": 5, "target_modules": "all-linear", "task_type": "CAUSAL_LM"}
    config = peft.LoraConfig(**defaults | copy.deepcopy(settings))  # PEFT edits the lists that it is given.
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        adapted = peft.get_peft_model(model, config)
        for weight in adapted.parameters():
            if weight.requires_grad:
                weight.data += 0.1 * torch.randn_like(weight)
        adapted.save_pretrained(folder)
    return adapted.eval()


def edit_adapter_config(folder, **changes):
    path = Path(folder, "adapter_config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def assert_same_logits(model, expected):
    torch.testing.assert_close(model(IDS).logits, expected(IDS).logits, rtol=0, atol=1e-4)
