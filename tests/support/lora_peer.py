"""A plain PEFT loop, as the reference for LoRA."""

import pytest
import torch
from peft import PeftModel, get_peft_model_state_dict
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from entrypoint.cli import main
from tests.support.examples import loss_by_example
from tests.support.peer import train_alone, train_only_embeddings
from tests.support.small import metrics, trained_steps


def one_process_with_lora(train, monkeypatch, *settings):
    """Trains into ./alone. Returns PEFT's model with the same first adapters, and each step's batch."""
    train("run.dir=initial", *settings, "train.max_steps=0")
    assert main(["export", "initial", "--adapter", "--out=first"]) == 0
    batches = train_alone(train, monkeypatch, *settings)
    peer = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained("base"), "first", is_trainable=True)
    config = peer.peft_config["default"]
    if config.modules_to_save and peer.config.tie_word_embeddings and not hasattr(config, "ensure_weight_tying"):
        # PEFT 0.17, which AWS's image has, would train two copies.
        embedding = peer.get_input_embeddings().modules_to_save["default"]
        peer.get_output_embeddings().modules_to_save["default"].weight = embedding.weight
    return peer, batches


def assert_follows_peft(peer, batches, run="run", only_embeddings_in=()):
    named = [(name, weight) for name, weight in peer.named_parameters() if weight.requires_grad]
    trained = [weight for _, weight in named]
    optimizer, norms = torch.optim.AdamW(trained, betas=(0.9, 0.95), weight_decay=0.1), []
    for batch, record in zip(batches, trained_steps(run), strict=True):
        optimizer.param_groups[0]["lr"] = record["lr"]
        train_only_embeddings(named, record["step"] in only_embeddings_in)
        (loss := loss_by_example(peer, batch.tokens.flatten(0, 1), None)).backward()
        norms.append(torch.nn.utils.clip_grad_norm_(trained, 0.3).item())
        optimizer.step()
        optimizer.zero_grad()
        assert (record["loss"], record["grad_norm"]) == pytest.approx((loss.item(), norms[-1]), abs=1e-4)
    assert len(norms) == 20 and max(norms) > 0.3 and metrics(run)[-1]["loss"] < trained_steps(run)[0]["loss"]
    assert main(["export", run, "--adapter", "--out=last"]) == 0
    ours = load_file("last/adapter_model.safetensors")
    torch.testing.assert_close(ours, get_peft_model_state_dict(peer), rtol=0, atol=1e-4)
