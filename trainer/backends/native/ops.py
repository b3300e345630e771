"""Tensor- and sequence-parallel layers.

Weights are plain local tensors, laid out by `Partition`; DTensor moves the activations between layouts. That keeps
fused projections and uneven vocabularies simple, and spares every other operation DTensor's dispatch.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Shard
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from trainer.backends.native.attention import DocumentList, attention_in_pieces, causal_attention
from trainer.backends.native.context import Context
from trainer.backends.native.document_mask import DocumentMask, MakeMask
from trainer.backends.native.loss import HeadLoss
from trainer.backends.native.matmul import linear
from trainer.model.ops import Losses
from trainer.model.partition import Partition


@dataclass(eq=False)
class NativeOps:
    """The native backend's `Ops`. Given only a partition, it runs the whole model in one process."""

    partition: Partition
    mesh: DeviceMesh | None = None  # The tensor-parallel ranks, where there are several.
    context: Context | None = None  # Likewise, those that share the sequence.
    make_mask: MakeMask = DocumentList  # A phase may change it.

    @functools.cached_property
    def head_loss(self) -> HeadLoss:
        group = None if self.mesh is None else self.mesh.get_group()
        return HeadLoss(self.partition.vocab_ids, group)

    def embedding(self) -> nn.Module:
        return _Embedding(self)

    def qkv(self) -> nn.Module:
        return _QKV(self)

    def column(self, inputs: int, outputs: int) -> nn.Module:
        return _Column(self, inputs, outputs // self.partition.tp)

    def row(self, inputs: int, outputs: int) -> nn.Module:
        return _Row(self, inputs // self.partition.tp, outputs)

    def rms_norm(self, hidden: torch.Tensor, weight: torch.Tensor, eps: float) -> torch.Tensor:
        return functional.rms_norm(hidden, weight.shape, weight, eps)

    def elementwise(
        self, function: Callable[..., tuple[torch.Tensor, ...]], inputs: Sequence[torch.Tensor], *constants: Any
    ) -> tuple[torch.Tensor, ...]:
        return function(*inputs, *constants)

    def mask(self, starts: torch.Tensor, window: int | None, device: torch.device) -> DocumentMask:
        return self.make_mask(starts, device, self.context, window)

    def attend(
        self, queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, mask: DocumentMask | None
    ) -> torch.Tensor:
        if mask is not None:
            return mask.attend(queries, keys, values, self.context)
        if self.context is not None:
            return attention_in_pieces(queries, keys, values, None, self.context)
        return causal_attention(queries, keys, values)

    def loss(self, hidden: torch.Tensor, head: torch.Tensor, labels: torch.Tensor) -> Losses:
        losses = self.head_loss(self.gather(hidden).flatten(0, 1), head, labels.flatten())
        return Losses(losses.total, losses.by_token.view(labels.shape))

    def recompute(self, function: Callable[..., torch.Tensor], *inputs: Any) -> torch.Tensor:
        return checkpoint(function, *inputs, use_reentrant=False, preserve_rng_state=False)

    def recompute_activation(self, function: Callable[..., torch.Tensor], *inputs: torch.Tensor) -> torch.Tensor:
        # Recompute stops once it has all that the backward pass needs, which is before the last product.
        return self.recompute(function, *inputs)

    def gather(self, part: torch.Tensor) -> torch.Tensor:
        """Joins the ranks' parts of the sequence."""
        if self.mesh is None:
            return part
        return DTensor.from_local(part, self.mesh, [Shard(0)]).full_tensor(grad_placements=[Partial()])

    def sum_and_scatter(self, term: torch.Tensor) -> torch.Tensor:
        if self.mesh is None:
            return term
        return DTensor.from_local(term, self.mesh, [Partial()]).redistribute(placements=[Shard(0)]).to_local()


class _Layer(nn.Module):
    def __init__(self, ops: NativeOps, inputs: int, outputs: int) -> None:
        super().__init__()
        self.ops = ops
        self.weight = nn.Parameter(torch.empty(outputs, inputs))


class _Column(_Layer):
    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        return linear(self.ops.gather(hidden), self.weight)


class _Row(_Layer):
    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        return linear(hidden, self.weight)


class _QKV(_Layer):
    def __init__(self, ops: NativeOps) -> None:
        partition = ops.partition
        self.widths = [partition.query_width, partition.kv_width, partition.kv_width]
        super().__init__(ops, partition.shape.hidden_size, sum(self.widths))

    def forward(self, hidden: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return linear(self.ops.gather(hidden), self.weight).split(self.widths, dim=-1)


class _Embedding(_Layer):
    def __init__(self, ops: NativeOps) -> None:
        super().__init__(ops, ops.partition.shape.hidden_size, ops.partition.vocab_rows)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        tokens = tokens.t().contiguous()
        if self.ops.mesh is None:
            return functional.embedding(tokens, self.weight)
        ids = self.ops.partition.vocab_ids
        held_here = (tokens >= ids.start) & (tokens < ids.stop)
        rows = functional.embedding((tokens - ids.start) * held_here, self.weight)
        return self.ops.sum_and_scatter(rows * held_here[..., None])
