"""Compares the loss of each token, as the ranks of a real run compute it, with transformers."""

import os
from pathlib import Path

import torch
from torch.nn import functional

from trainer.model.ops import IGNORED


def peer_token_losses(peer, tokens, labels):
    with torch.no_grad():
        logits = peer(tokens).logits
    return functional.cross_entropy(logits.transpose(1, 2), labels, reduction="none")


@torch.no_grad()
def record(backend, micro_batch):
    """Scores a micro-batch with every third label ignored, and writes this rank's results into the working folder."""
    tokens = micro_batch.tokens
    labels = micro_batch.labels.clone()
    labels.view(-1)[::3] = IGNORED
    positions = backend.place(torch.arange(tokens.shape[1])[None])
    losses = backend.model_part(backend.place(tokens), backend.place(labels), per_token=True).by_token
    summed = backend.model_part(backend.place(tokens), backend.place(labels))
    backend.end_micro_batch()
    backend.end_evaluation()
    found = {"tokens": tokens, "labels": labels, "positions": positions[0], "losses": losses, "summed": summed}
    torch.save({name: tensor.cpu() for name, tensor in found.items()}, f"token-losses-{os.environ['RANK']}.pt")


def assert_records_follow(peer, ranks):
    """Each rank must have the losses of its own positions, and together they must have all positions."""
    records = [torch.load(path) for path in Path().glob("token-losses-*.pt")]
    assert len(records) == ranks
    for found in records:
        own = found["positions"]
        expected = peer_token_losses(peer, found["tokens"], found["labels"])
        torch.testing.assert_close(found["losses"], expected[:, own], rtol=0, atol=1e-4)
        assert torch.equal(found["losses"] == 0, found["labels"][:, own] == IGNORED)
        torch.testing.assert_close(found["losses"].sum(), found["summed"])
    covered = torch.cat([found["positions"] for found in records]).unique()
    assert len(covered) == records[0]["tokens"].shape[1]
