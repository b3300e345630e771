"""The head and the cross entropy in one operation, a chunk of tokens at a time, so the full logits never exist."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as collectives  # torch.compile keeps these within a graph.

from trainer.backends.native.matmul import linear, takes_onednn, weight_gradient
from trainer.model.kernels import loss_chunk_tokens
from trainer.model.ops import IGNORED, Losses


class _Scores(NamedTuple):
    """A chunk's losses, and what their gradient is made from. All but `is_label` are [tokens, 1]."""

    losses: torch.Tensor
    peak: torch.Tensor  # The largest logit, over all ranks.
    normalizer: torch.Tensor  # The sum of exp(logit - peak), over all ranks.
    counted: torch.Tensor
    is_label: torch.Tensor  # It has the shape of the logits.


@dataclass(eq=False)
class HeadLoss:
    """The loss over a vocabulary that may be split between ranks."""

    ids: range  # The tokens whose rows this rank's head holds. Any rows after them are padding.
    group: dist.ProcessGroup | None = None  # The ranks that hold the other rows.
    chunk_tokens: int | None = None  # Default: as many as keep the device busy.

    def __post_init__(self) -> None:
        self.run_chunk = self._run_chunk
        self._is_compiled = False

    def compile(self, **options: Any) -> None:
        """Fuses the work on a chunk's logits. The options are those of `torch.compile`."""
        self.run_chunk = torch.compile(self._run_chunk, **options)
        self._is_compiled = True

    def __call__(self, hidden: torch.Tensor, head: torch.Tensor, labels: torch.Tensor) -> Losses:
        """Returns the losses of [tokens, hidden] states."""
        # Choosing rows changes the shapes with each batch, and would make the host wait for an accelerator.
        may_choose_rows = head.is_cpu and not self._is_compiled
        if torch.is_grad_enabled() or not may_choose_rows:
            return self._in_chunks(hidden, head, labels)
        # Most of a task's tokens are context, which an evaluation need not put through the head.
        is_counted = labels != IGNORED
        of_counted = self._in_chunks(hidden[is_counted], head, labels[is_counted])
        by_token = torch.zeros(labels.shape).masked_scatter(is_counted, of_counted.by_token)
        return Losses(of_counted.total, by_token)

    def _in_chunks(self, hidden: torch.Tensor, head: torch.Tensor, labels: torch.Tensor) -> Losses:
        chunk_tokens = self.chunk_tokens or loss_chunk_tokens(len(head), head.is_cpu)
        return Losses(*_InChunks.apply(hidden, head, labels, self.run_chunk, chunk_tokens, torch.is_grad_enabled()))

    def _run_chunk(
        self,
        hidden: torch.Tensor,
        head: torch.Tensor,
        labels: torch.Tensor,
        head_grad: torch.Tensor | None,
        training: bool,
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        """Returns each token's loss and the gradient of `hidden`. Adds the head's gradient to `head_grad`."""
        if not training:
            return self._score(linear(hidden, head), labels[:, None]).losses, None
        losses, logits_grad = self._cross_entropy(linear(hidden, head), labels[:, None])
        if head_grad is not None:
            _add_product(head_grad, logits_grad, hidden)
        return losses, linear(logits_grad, head.T)

    def _cross_entropy(self, logits: torch.Tensor, labels: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Returns the losses of [tokens, 1] labels, and the gradient of their sum."""
        scores = self._score(logits, labels)
        # With the exponentials taken again, a compiler need not keep them. An infinite normalizer makes them zeros.
        log_normalizer = torch.where(scores.counted, scores.peak + scores.normalizer.log(), torch.inf)
        dtype = logits.dtype
        probabilities = (logits - log_normalizer).exp_()
        del logits  # Or three arrays would exist at once.
        return scores.losses, probabilities.add_(scores.is_label, alpha=-1).to(dtype)

    def _score(self, logits: torch.Tensor, labels: torch.Tensor) -> _Scores:
        """Computes the loss of each of the [tokens, 1] labels, in fp32. It masks the logits' padding in place.

        A comparison finds each label's column. A scatter is reported to race with collectives on Trainium.
        """
        columns = torch.arange(logits.shape[1], dtype=torch.int32, device=logits.device)
        if len(self.ids) < len(columns):
            logits.masked_fill_(columns >= len(self.ids), -torch.inf)
        held_here = (labels >= self.ids.start) & (labels < self.ids.stop)
        is_label = columns == torch.where(held_here, labels - self.ids.start, -1).int()
        chosen = torch.where(is_label, logits, 0).sum(dim=1, keepdim=True).float()

        # The operations work in place, because without torch.compile each result is an array of the chunk's size.
        peak = self._over_ranks(logits.amax(dim=1, keepdim=True).float(), "max")
        normalizer = (logits - peak).exp_().sum(dim=1, keepdim=True)
        normalizer, chosen = self._over_ranks(torch.stack([normalizer, chosen]), "sum").unbind()
        counted = labels != IGNORED
        losses = (normalizer.log() + (peak - chosen)) * counted
        return _Scores(losses, peak, normalizer, counted, is_label)

    def _over_ranks(self, values: torch.Tensor, reduction: str) -> torch.Tensor:
        if self.group is None:
            return values
        return collectives.wait_tensor(collectives.all_reduce(values, reduction, self.group))


class _InChunks(torch.autograd.Function):
    """Takes the gradients in the forward pass, while each chunk's logits are at hand, so nothing is computed twice."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: torch.Tensor,
        head: torch.Tensor,
        labels: torch.Tensor,
        run_chunk: Callable[..., tuple[torch.Tensor, torch.Tensor | None]],
        chunk_tokens: int,
        training: bool,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        trains_head = training and ctx.needs_input_grad[1]
        ctx.head_grad = _zero_gradient(hidden, head) if trains_head else None
        ctx.hidden_grads = []
        total = hidden.new_zeros((), dtype=torch.float32)
        chunk_losses = []
        for states, targets in zip(hidden.detach().split(chunk_tokens), labels.split(chunk_tokens), strict=True):
            losses, hidden_grad = run_chunk(states, head.detach(), targets, ctx.head_grad, training)
            total += losses.sum()
            chunk_losses.append(losses)
            ctx.hidden_grads.append(hidden_grad)
        by_token = torch.cat(chunk_losses).flatten()
        ctx.mark_non_differentiable(by_token)
        return total, by_token

    @staticmethod
    def backward(ctx: Any, scale: torch.Tensor, _: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        hidden_grad = torch.cat(ctx.hidden_grads).mul_(scale)
        head_grad = None if ctx.head_grad is None else ctx.head_grad.mul_(scale).to(hidden_grad.dtype)
        del ctx.hidden_grads, ctx.head_grad  # Autograd can then adopt the gradients without a copy.
        return hidden_grad, head_grad, None, None, None, None


def _zero_gradient(hidden: torch.Tensor, head: torch.Tensor) -> torch.Tensor:
    """Returns the fp32 array in which the chunks add up the head's gradient."""
    if takes_onednn(hidden, head):  # oneDNN gives it transposed.
        return hidden.new_zeros(head.T.shape).T
    return torch.zeros_like(head, dtype=torch.float32)


def _add_product(total: torch.Tensor, logits_grad: torch.Tensor, hidden: torch.Tensor) -> None:
    """Adds `logits_grad.T @ hidden` to an fp32 sum."""
    if takes_onednn(hidden, total):
        total += weight_gradient(logits_grad, hidden)
    elif hidden.dtype == torch.float32:
        total.addmm_(logits_grad.T, hidden)
    else:
        total += logits_grad.T @ hidden
