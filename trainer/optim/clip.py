"""Decides how far to clip a step's gradients, and whether to apply them at all. The host reads nothing."""

import torch


def clip_and_check(
    totals: torch.Tensor, clip_norm: float | torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Returns the report [loss, gradient norm], what to divide the gradients by, and whether they are finite.

    `totals` is [the loss, the gradients' sum of squares], over all ranks.
    """
    norm = totals[1].sqrt()
    finite = totals.abs().sum() < torch.finfo(torch.float32).max
    return torch.stack([totals[0], norm]), ((norm + 1e-6) / clip_norm).clamp(min=1), finite
