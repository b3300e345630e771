"""The model's layers, from NxD."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from neuronx_distributed.parallel_layers import layers as nxd_layers
from neuronx_distributed.parallel_layers import mappings, parallel_state
from torch import nn
from torch_xla.utils.checkpoint import checkpoint

from trainer.backends.neuron import subgraphs
from trainer.backends.neuron.attention import DocumentBias, flash_attention, plain_attention
from trainer.backends.neuron.loss import token_cross_entropy
from trainer.model.ops import Losses, first_visible
from trainer.model.partition import Partition


@dataclass(eq=False, kw_only=True)
class NeuronOps:
    """The neuron backend's `Ops`."""

    partition: Partition
    dtype: torch.dtype
    lnc: int
    call: subgraphs.Call  # How element-wise functions enter a graph.
    keep_gathered: bool
    sum_dtype: torch.dtype  # In which the tensor-parallel ranks add up activations and their gradients.
    # A phase may change these two.
    recompute_mode: str  # The value of train.recompute.
    uses_flash: bool

    @property
    def _split(self) -> bool:
        return self.partition.tp > 1

    @property
    def _options(self) -> dict[str, Any]:
        return {"dtype": self.dtype, "sequence_parallel_enabled": self._split}

    @property
    def _linear_options(self) -> dict[str, Any]:
        return self._options | {"reduce_dtype": self.sum_dtype}

    def embedding(self) -> nn.Module:
        rows = self.partition.vocab_rows * self.partition.tp
        return _Embedding(rows, self.partition.shape.hidden_size, **self._options)

    def qkv(self) -> nn.Module:
        return self._gathering_once(_QKV(self.partition, **self._linear_options), ["full"])

    def column(self, inputs: int, outputs: int) -> nn.Module:
        layer = nxd_layers.ColumnParallelLinear(
            inputs, outputs, bias=False, gather_output=False, sequence_dimension=0, **self._linear_options
        )
        return self._gathering_once(layer, ["selective", "full"])

    def row(self, inputs: int, outputs: int) -> nn.Module:
        return nxd_layers.RowParallelLinear(
            inputs, outputs, bias=False, input_is_parallel=True, reduce_output=False, dtype=self.dtype
        )

    def gather(self, part: torch.Tensor) -> torch.Tensor:
        return _Gather.apply(part, self.sum_dtype) if self._split else part

    def sum_and_scatter(self, term: torch.Tensor) -> torch.Tensor:
        if not self._split:
            return term
        summed = mappings.reduce_scatter_to_sequence_parallel_region(term.to(self.sum_dtype), dtype=term.dtype)
        return summed.to(term.dtype)

    def rms_norm(self, hidden: torch.Tensor, weight: torch.Tensor, eps: float) -> torch.Tensor:
        return self.call(_rms_norm, [hidden, weight], eps)[0]

    def elementwise(
        self, function: subgraphs.Function, inputs: Sequence[torch.Tensor], *constants: Any
    ) -> tuple[torch.Tensor, ...]:
        return self.call(function, inputs, *constants)

    def mask(self, starts: torch.Tensor, window: int | None, device: torch.device) -> DocumentBias | torch.Tensor:
        first_keys = first_visible(starts, window).to(device)
        return DocumentBias(first_keys, self.dtype) if self.uses_flash else first_keys

    def attend(self, queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, mask: Any) -> torch.Tensor:
        if self.uses_flash:
            return flash_attention(queries, keys, values, mask, self.lnc, self.call)
        if self.recompute_mode == "selective" and torch.is_grad_enabled():  # The [seq, seq] scores outweigh all else.
            return self.recompute(plain_attention, queries, keys, values, mask)
        return plain_attention(queries, keys, values, mask)

    def loss(self, hidden: torch.Tensor, head: torch.Tensor, labels: torch.Tensor) -> Losses:
        logits = torch.nn.functional.linear(self.gather(hidden), head)
        groups = parallel_state.get_tensor_model_parallel_replica_groups()
        by_token = token_cross_entropy(logits, labels, self.partition.vocab_ids, groups)
        return Losses(by_token.sum(), by_token.detach())

    def recompute(self, function: Callable[..., torch.Tensor], *inputs: Any) -> torch.Tensor:
        # torch-xla's own adds a barrier, without which the compiler would merge the two forward passes again.
        # Given a module's method, it would put the weights through that barrier, and make them outputs of the graph.
        return checkpoint(functools.partial(function), *inputs, use_reentrant=True, preserve_rng_state=False)

    def recompute_activation(self, function: Callable[..., torch.Tensor], *inputs: torch.Tensor) -> torch.Tensor:
        return function(*inputs)  # The compiler decides.

    def _gathering_once(self, layer: Any, modes: list[str]) -> nn.Module:
        """Makes a column layer keep its gathered input, on request or under recompute. NxD would gather it again."""
        linear = layer._forward_impl

        def on_gathered(input: torch.Tensor, **options: Any) -> Any:
            if not (self.keep_gathered or self.recompute_mode in modes):
                return linear(input=input, **options)
            return linear(input=self.gather(input), **options | {"sequence_parallel_enabled": False})

        if self._split:
            layer._forward_impl = on_gathered
        return layer


def _rms_norm(hidden: torch.Tensor, weight: torch.Tensor, eps: float) -> tuple[torch.Tensor]:
    exact = hidden.float()
    mean_square = exact.square().mean(-1, keepdim=True)
    normalized = exact * torch.rsqrt(mean_square + eps)
    return (normalized.to(hidden.dtype) * weight,)


class _Gather(torch.autograd.Function):
    """Joins the ranks' parts of the sequence. The gradients are summed in `sum_dtype`."""

    @staticmethod
    def forward(ctx: Any, part: torch.Tensor, sum_dtype: torch.dtype) -> torch.Tensor:
        ctx.sum_dtype = sum_dtype
        return mappings.gather_from_sequence_parallel_region(part)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return mappings.reduce_scatter_to_sequence_parallel_region(gradient.to(ctx.sum_dtype)).to(gradient.dtype), None


class _QKV(nxd_layers.ColumnParallelLinear):
    """NxD's own fused layer sums the copies' KV gradients in every micro-batch, and fails where it is frozen."""

    def __init__(self, partition: Partition, **options: Any) -> None:
        widths = [partition.query_width, partition.kv_width, partition.kv_width]
        inputs = partition.shape.hidden_size
        outputs = sum(widths) * partition.tp
        super().__init__(inputs, outputs, bias=False, gather_output=False, sequence_dimension=0, **options)
        self.widths = widths

    def forward(self, hidden: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return super().forward(hidden).split(self.widths, dim=-1)


class _Embedding(nxd_layers.ParallelEmbedding):
    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        # NxD puts the sequence first only under sequence parallelism.
        return super().forward(tokens if self.sequence_parallel_enabled else tokens.t())
