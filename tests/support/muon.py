"""`torch.optim.Muon` on transformers' model, as the reference for runs with optim.name=muon."""

import contextlib
import copy
from unittest import mock

import torch

from tests.support import faults
from tests.support.axes import pass_through
from tests.support.embeddings import ONLY_EMBEDDINGS_IN, WARMING_UP
from tests.support.peer import assert_follows_transformers, one_process, peer_loss
from tests.support.small import stored_tensors, trained_steps

MUON = "optim.name=muon"


def without_rounding():
    """PyTorch's Muon always iterates in bf16. Within this block, it keeps the gradient's own type."""
    return mock.patch.object(torch.Tensor, "bfloat16", torch.Tensor.clone)


def update_by_pytorch(gradient):
    """Returns what the first step of PyTorch's Muon subtracts from a weight of zero, at a learning rate of 1."""
    weight = torch.nn.Parameter(torch.zeros_like(gradient))
    weight.grad = gradient.clone()
    torch.optim.Muon([weight], lr=1, adjust_lr_fn="match_rms_adamw").step()
    return -weight.detach()


class MuonAndAdamW:
    """PyTorch's Muon for the linear layers of the blocks, and its AdamW for all other weights."""

    def __init__(self, peer, in_bf16=False):
        layers = [module for module in peer.model.layers.modules() if isinstance(module, torch.nn.Linear)]
        matrices = {layer.weight for layer in layers}
        others = [weight for weight in peer.parameters() if weight not in matrices]
        groups = [
            {"params": [weight for weight in others if weight.ndim == 2], "weight_decay": 0.1},
            {"params": [weight for weight in others if weight.ndim == 1], "weight_decay": 0},
        ]
        self.adamw = torch.optim.AdamW(groups, betas=(0.9, 0.95))
        self.muon = torch.optim.Muon(list(matrices), weight_decay=0.1, adjust_lr_fn="match_rms_adamw")
        self.param_groups = self.adamw.param_groups + self.muon.param_groups
        self.in_bf16 = in_bf16

    @property
    def state(self):
        return self.adamw.state | self.muon.state

    def step(self):
        self.adamw.step()
        with contextlib.nullcontext() if self.in_bf16 else without_rounding():
            self.muon.step()

    def zero_grad(self):
        self.adamw.zero_grad()
        self.muon.zero_grad()


def assert_follows_muon(peer, batches, steps, **options):
    """In fp32, ./run is PyTorch's Muon with its rounding taken out, to the tolerance that holds for AdamW."""
    assert_follows_transformers(peer, batches, steps, optimizer=MuonAndAdamW(peer), always_clips=False, **options)


def check_twelve_steps(start, train, monkeypatch, layout, backend=(), **options):
    peer, batches = one_process(train, monkeypatch, MUON)
    pass_through(start, [f"{layout} train.stop_after_steps=12"], MUON, *backend, **options)
    assert_within_rounding_of_muon(peer, batches, model_in_bf16=False)
    assert_follows_muon(peer, batches, steps=12)


def check_stages_and_a_skipped_step(start, train, monkeypatch, backend=(), **options):
    """Some stages train only the embeddings, and one of four ranks has a NaN in step 6."""
    settings = [MUON, *WARMING_UP]
    with monkeypatch.context() as patches:
        faults.nan_activations([6], patch=patches.setattr)
        peer, batches = one_process(train, monkeypatch, *settings)
    nan = {"nan_activations": {"steps": [6], "rank": 3}}
    pass_through(start, ["tp=2 train.stop_after_steps=12"], *settings, *backend, faults=nan, **options)
    assert_follows_muon(peer, batches, steps=12, skipped=[6], only_embeddings_in=ONLY_EMBEDDINGS_IN)


def assert_within_rounding_of_muon(peer, batches, model_in_bf16):
    """Compares ./run with PyTorch's Muon as it is. They may differ by as much as bf16 moves PyTorch's own result."""
    exact = _trained(peer, batches, muon_in_bf16=False, model_in_bf16=False)
    rounded = _trained(peer, batches, muon_in_bf16=True, model_in_bf16=model_in_bf16)
    ours = stored_tensors(f"run/checkpoints/step-{len(batches):08d}")

    rounding = _distance(rounded, exact)
    assert rounding < 0.2 * _distance(dict(peer.named_parameters()), exact)  # So the bound below says something.
    assert _distance(rounded, ours) < 1.5 * rounding


def _trained(peer, batches, muon_in_bf16, model_in_bf16):
    """Returns the weights that a copy of the peer has after the steps of ./run."""
    peer = copy.deepcopy(peer)
    optimizer = MuonAndAdamW(peer, muon_in_bf16)
    for batch, record in zip(batches, trained_steps(), strict=True):
        for group in optimizer.param_groups:
            group["lr"] = record["lr"]
        computing = copy.deepcopy(peer).bfloat16() if model_in_bf16 else peer
        peer_loss(computing, batch.tokens.flatten(0, 1), batch.labels.flatten(0, 1)).backward()
        for master, weight in zip(peer.parameters(), computing.parameters(), strict=True):
            master.grad = weight.grad.float()
        torch.nn.utils.clip_grad_norm_(peer.parameters(), 0.7)
        optimizer.step()
        optimizer.zero_grad()
    return dict(peer.named_parameters())


def _distance(weights, others):
    return sum((weight - others[name]).square().sum().item() for name, weight in weights.items()) ** 0.5
