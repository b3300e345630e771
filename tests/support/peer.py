"""A plain transformers loop, as the reference for the small config's runs."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from entrypoint.cli import main
from tests.support import faults
from tests.support.small import stored_tensors, trained_steps


def initial_peer(train, *settings):
    train("run.dir=initial", *settings, "train.max_steps=0")
    assert main(["export", "initial", "--out", "peer"]) == 0
    return AutoModelForCausalLM.from_pretrained("peer")


def train_alone(train, monkeypatch, *settings):
    """Trains into ./alone, and returns each step's batch."""
    batches = []
    with monkeypatch.context() as patches:
        faults.before_step(lambda _step, _module, batch: batches.append(batch), patches.setattr)
        train("run.dir=alone", *settings)
    return batches


def one_process(train, monkeypatch, *settings):
    """Trains into ./alone. Returns transformers' model with the same first weights, and each step's batch."""
    peer = initial_peer(train, *settings)
    return peer, train_alone(train, monkeypatch, *settings)


def peer_loss(peer, tokens, labels):
    return torch.nn.functional.cross_entropy(peer(tokens).logits.flatten(0, 1), labels.flatten())


def train_only_embeddings(weights, is_on):
    """Freezes all of these named weights but the embedding and the head, or thaws them."""
    for name, weight in weights:
        weight.requires_grad_(not is_on or "embed_tokens" in name or "lm_head" in name)


def adamw_for(peer):
    matrices, vectors = ([weight for weight in peer.parameters() if weight.ndim == ndim] for ndim in (2, 1))
    groups = [{"params": matrices, "weight_decay": 0.1}, {"params": vectors, "weight_decay": 0}]
    return torch.optim.AdamW(groups, betas=(0.9, 0.95))


def assert_follows_transformers(
    peer,
    batches,
    steps,
    skipped=(),
    rates=None,
    loss_of=peer_loss,
    always_clips=True,
    only_embeddings_in=(),
    optimizer=None,
):
    """Compares each step of ./run, and its last weights. Unless `rates` are given, they are the run's own."""
    optimizer = optimizer or adamw_for(peer)
    records = trained_steps()
    assert [record["step"] for record in records if record.get("skipped")] == list(skipped) and len(records) == steps
    norms = []
    for batch, record, rate in zip(batches, records, rates or [record["lr"] for record in records], strict=True):
        if record["step"] not in skipped:
            for group in optimizer.param_groups:
                group["lr"] = rate
            train_only_embeddings(peer.named_parameters(), record["step"] in only_embeddings_in)
            loss = loss_of(peer, batch.tokens.flatten(0, 1), batch.labels.flatten(0, 1))
            loss.backward()
            norm = torch.nn.utils.clip_grad_norm_(peer.parameters(), 0.7)
            optimizer.step()
            optimizer.zero_grad()
            assert (record["loss"], record["grad_norm"]) == pytest.approx((loss.item(), norm.item()), abs=1e-4)
            norms.append(norm)
    assert (min if always_clips else max)(norms[:12]) > 0.7  # So clipping is at work.
    ours = stored_tensors(f"run/checkpoints/step-{steps:08d}")
    for name, weight in peer.named_parameters():
        torch.testing.assert_close(ours[name], weight.detach(), rtol=0, atol=1e-4)
        state = optimizer.state[weight]
        kind = "momentum_buffer" if "momentum_buffer" in state else "exp_avg"
        torch.testing.assert_close(ours[f"optimizer.{kind}.{name}"], state[kind], rtol=0, atol=1e-5)
