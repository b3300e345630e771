"""Cross entropy over a vocabulary that is split between ranks.

NxD's own indexes into fp32 logits and keeps an fp32 softmax, and each is an array of twice the logits' size. This one
computes in fp32 too, but only element by element and in sums, which a compiler can fuse.
"""

from typing import Any

import torch
import torch_xla.core.xla_model as xm

from trainer.model.ops import IGNORED

Groups = list[list[int]]


def token_cross_entropy(logits: torch.Tensor, labels: torch.Tensor, ids: range, groups: Groups) -> torch.Tensor:
    """Returns each label's loss in fp32, or 0 where the label is ignored.

    `logits` has a column for each of `ids`, and then perhaps padding.
    """
    if len(ids) < logits.shape[-1]:
        logits = logits.masked_fill(_columns(logits) >= len(ids), torch.finfo(torch.bfloat16).min)
    losses = _TokenLosses.apply(logits, (labels - ids.start).unsqueeze(-1), groups)
    return losses * (labels != IGNORED)


class _TokenLosses(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: torch.Tensor, target: torch.Tensor, groups: Groups) -> torch.Tensor:
        exact = logits.float()
        peak = _over_ranks(xm.REDUCE_MAX, exact.amax(-1, keepdim=True), groups)
        terms = [(exact - peak).exp(), exact.masked_fill(_columns(logits) != target, 0)]
        normalizer, chosen = _over_ranks(xm.REDUCE_SUM, torch.stack([term.sum(-1) for term in terms]), groups)
        log_normalizer = peak + normalizer.log().unsqueeze(-1)
        ctx.save_for_backward(logits, target, log_normalizer)
        return log_normalizer.squeeze(-1) - chosen

    @staticmethod
    def backward(ctx: Any, scale: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        logits, target, log_normalizer = ctx.saved_tensors
        error = (logits.float() - log_normalizer).exp() - (_columns(logits) == target).float()
        return (error * scale.unsqueeze(-1)).to(logits.dtype), None, None


def _columns(logits: torch.Tensor) -> torch.Tensor:
    return torch.arange(logits.shape[-1], device=logits.device)


def _over_ranks(kind: str, values: torch.Tensor, groups: Groups) -> torch.Tensor:
    return xm.all_reduce(kind, values, groups=groups, pin_layout=False) if len(groups[0]) > 1 else values
