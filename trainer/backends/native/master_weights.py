"""Mixed precision for a rank that shares its state with no other.

FSDP would do the same work, but it copies each weight in every pass and each gradient twice. Here the model keeps its
bf16 weights, and gets new values once a step.
"""

import functools
from collections.abc import Mapping

import torch
from torch import nn


class MasterWeights:
    """An fp32 copy of each trained weight, which collects the gradients and which the optimizer updates."""

    def __init__(self, weights: Mapping[str, nn.Parameter]) -> None:
        self._weights = list(weights.values())
        self.by_name: dict[str, nn.Parameter] = {}
        for name, weight in weights.items():
            master = nn.Parameter(torch.empty_like(weight, dtype=torch.float32))
            weight.register_post_accumulate_grad_hook(functools.partial(_move_gradient, master))
            self.by_name[name] = master

    @torch.no_grad()
    def copy_to_model(self) -> None:
        for weight, master in zip(self._weights, self.by_name.values(), strict=True):
            weight.copy_(master)


def _move_gradient(master: torch.Tensor, weight: torch.Tensor) -> None:
    """Adds a micro-batch's gradient to the fp32 sum. In bf16, a long sum would lose the small terms."""
    assert weight.grad is not None
    if master.grad is None:
        master.grad = weight.grad.float()
    else:
        master.grad += weight.grad
    weight.grad = None
