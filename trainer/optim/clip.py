"""Decides how far to clip a step's gradients, and whether to apply them at all. The host reads nothing."""

from typing import NamedTuple

import torch

_EPSILON = 1e-6  # PyTorch's clip_grad_norm_ adds this to the norm.


class Clipping(NamedTuple):
    """What a step's gradients call for. All three tensors stay on the device."""

    report: torch.Tensor  # [loss, gradient norm], and then the rest of the totals.
    divisor: torch.Tensor  # What to divide the gradients by.
    finite: torch.Tensor  # Whether to apply them.


def clip_and_check(totals: torch.Tensor, clip_norm: float | torch.Tensor) -> Clipping:
    """Compares the gradients' norm with `clip_norm`, and checks that it and the loss are finite.

    `totals` is [the loss, the gradients' sum of squares], over all ranks. Any further values only pass through.
    """
    norm = totals[1].sqrt()
    finite = totals[:2].abs().sum() < torch.finfo(torch.float32).max
    report = torch.cat([totals[:1], norm.reshape(1), totals[2:]])
    divisor = ((norm + _EPSILON) / clip_norm).clamp(min=1)
    return Clipping(report, divisor, finite)
