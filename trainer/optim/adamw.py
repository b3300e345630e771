"""AdamW's state, and its step on the native backend. The neuron backend has a form of its own, for XLA."""

from collections.abc import Sequence
from typing import Any

import torch

from trainer.config.schema import OptimConfig
from trainer.job.optimizer_state import MOMENTS


def make_adamw(
    optim: OptimConfig, decayed: Sequence[torch.Tensor], undecayed: Sequence[torch.Tensor], fused: bool
) -> torch.optim.Optimizer:
    """Makes the optimizer with its state allocated, so that a checkpoint can be loaded before the first step."""
    groups = [{"params": decayed, "weight_decay": optim.weight_decay}, {"params": undecayed, "weight_decay": 0.0}]
    optimizer = torch.optim.AdamW(groups, optim.lr, optim.betas, optim.eps, fused=fused or None)
    for parameter in (*decayed, *undecayed):
        moments = {kind: torch.empty_like(parameter) for kind in MOMENTS}
        step = torch.zeros((), device=parameter.device if fused else "cpu")
        optimizer.state[parameter] = {"step": step, **moments}
    return optimizer


def step_portable(
    optimizer: Any, lr: float, gradients: Sequence[torch.Tensor], divisor: torch.Tensor, apply: bool
) -> None:
    """Does what `step_fused` does on any device. The host has to know whether to `apply` the gradients."""
    if apply:
        for gradient in gradients:
            gradient.div_(divisor)
        _step(optimizer, lr)
    optimizer.zero_grad()


def step_fused(optimizer: Any, lr: float, divisor: torch.Tensor, finite: torch.Tensor) -> None:
    """Applies the gradients over `divisor` if they are finite, and clears them."""
    # These are the hooks for loss scaling. They clip and skip inside AdamW's one pass, with no read by the host.
    optimizer.grad_scale = divisor
    optimizer.found_inf = (~finite).float()
    _step(optimizer, lr)
    optimizer.zero_grad()


def _step(optimizer: torch.optim.Optimizer, lr: float) -> None:
    for group in optimizer.param_groups:
        group["lr"] = lr
    optimizer.step()
