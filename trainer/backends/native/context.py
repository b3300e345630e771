"""Context parallelism: ranks share one sample's sequence, and gather its keys and values, as in Llama 3."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from trainer.backends.native.collectives import gathered, summed_and_scattered


@dataclass(eq=False)
class Context:
    """One rank's share of the sequence. That is cut into two chunks for each rank, which takes one from each end.

    A late query attends to more keys than an early one, so each rank then has the same work.
    """

    group: dist.ProcessGroup
    seq_len: int  # A phase may change it.

    def spans(self, rank: int | None = None) -> tuple[range, range]:
        """Returns the positions of a rank's two chunks. The default is this rank."""
        size = self.seq_len // (2 * self.group.size())
        if rank is None:
            rank = self.group.rank()
        early = range(rank * size, (rank + 1) * size)
        late = range(self.seq_len - early.stop, self.seq_len - early.start)
        return early, late

    def own_part(self, whole: torch.Tensor, dim: int, rank: int | None = None) -> torch.Tensor:
        """Returns a rank's positions of a tensor whose dimension `dim` is the whole sequence."""
        return torch.cat([whole.narrow(dim, span.start, len(span)) for span in self.spans(rank)], dim)

    def gather(self, part: torch.Tensor) -> torch.Tensor:
        """Joins the ranks' [seq, ...] parts, in the order of the positions."""
        return _Gather.apply(part, self)

    def gather_heads(self, keys: torch.Tensor, values: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """Returns the whole sequence's [batch, heads, seq, head_dim] keys and values, through one collective."""
        own = torch.stack([keys.permute(2, 0, 1, 3), values.permute(2, 0, 1, 3)], dim=1)
        return self.gather(own).permute(1, 2, 3, 0, 4).unbind()


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, part: torch.Tensor, context: Context) -> torch.Tensor:
        ctx.context = context
        parts = gathered(part, context.group)
        chunks = parts.chunk(2 * context.group.size())
        early_chunks = chunks[::2]
        late_chunks = chunks[::-2]  # The last rank has the first of them.
        return torch.cat([*early_chunks, *late_chunks])

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        context = ctx.context
        ranks = context.group.size()
        # In fp32, since a sum of many ranks' terms would lose the small ones in bf16.
        terms = torch.cat([context.own_part(gradient, 0, rank) for rank in range(ranks)]).float()
        own = summed_and_scattered(terms, context.group)
        return own.to(gradient.dtype), None
