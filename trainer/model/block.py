"""One transformer block, and the layers in it. Shapes are described in `ops`.

Each layer is given its own name within the model as `module`, such as layers.0.mlp. It finds its parameters in the
table of weights under that name.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from trainer.model.lora import Adapters, adapters_for
from trainer.model.ops import Ops
from trainer.model.rope import rotate
from trainer.model.spec import ROWS


def linear_layer(ops: Ops, module: str) -> nn.Module:
    """Builds a linear layer as the table of weights describes it."""
    partition = ops.partition
    parameter = f"{module}.weight"
    outputs, inputs = partition.local_shape(parameter)
    split = partition.shape.weights_in(parameter)[0].split
    assert split, f"{module} is not split, so it cannot be a parallel layer."
    if split.dim == ROWS:
        return ops.column(inputs, outputs * partition.tp)
    return ops.row(inputs * partition.tp, outputs)


def _bias(ops: Ops, module: str) -> nn.Parameter | None:
    """Builds the bias of a linear layer, if the table of weights has one."""
    parameter = f"{module}_bias"
    if parameter not in ops.partition.shape.weights_by_parameter:
        return None
    return nn.Parameter(torch.empty(ops.partition.local_shape(parameter)))


def _with_bias(outputs: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    return outputs if bias is None else outputs + bias


def scaled(values: torch.Tensor, factor: float) -> torch.Tensor:
    """Multiplies by a constant. A factor of 1 adds no operation to the graph."""
    return values if factor == 1 else values * factor


def _adapted(layer: nn.Module, adapters: Adapters | None, hidden: torch.Tensor) -> torch.Tensor:
    """Calls a linear layer whose fused weights have one size, and its adapters if it has any."""
    if not adapters:
        return layer(hidden)
    frozen_outputs = layer(hidden).chunk(len(adapters.names), dim=-1)
    outputs = adapters(hidden, frozen_outputs)
    del frozen_outputs  # Or it would lie beside the parts and their concatenation.
    return torch.cat(outputs, dim=-1) if len(outputs) > 1 else outputs[0]


def _rotated_heads(
    queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, head_dim: int
) -> tuple[torch.Tensor, ...]:
    """Turns [seq, batch, features] into [batch, heads, seq, head_dim], and applies RoPE to the queries and keys."""
    queries, keys, values = (part.unflatten(-1, (-1, head_dim)) for part in (queries, keys, values))
    queries = rotate(queries, cos, sin)
    keys = rotate(keys, cos, sin)
    return tuple(part.permute(1, 2, 0, 3) for part in (queries, keys, values))


def _plain_heads(
    queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, head_dim: int
) -> tuple[torch.Tensor, ...]:
    """Does the same for a layer with no RoPE."""
    return tuple(part.unflatten(-1, (-1, head_dim)).permute(1, 2, 0, 3) for part in (queries, keys, values))


def _joined_heads(attended: torch.Tensor) -> tuple[torch.Tensor]:
    """Turns [batch, heads, seq, head_dim] back into [seq, batch, features]."""
    return (attended.permute(2, 0, 1, 3).flatten(2),)


def _gated(gate_up: torch.Tensor) -> tuple[torch.Tensor]:
    gate, up = gate_up.chunk(2, dim=-1)
    return (functional.silu(gate) * up,)


class RMSNorm(nn.Module):
    """A norm over the last dimension, whose size the table of weights gives."""

    def __init__(self, ops: Ops, module: str) -> None:
        super().__init__()
        self.normalize = ops.rms_norm
        self.eps = ops.partition.shape.rms_norm_eps
        self.weight = nn.Parameter(torch.empty(ops.partition.local_shape(f"{module}.weight")))

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        return self.normalize(hidden, self.weight, self.eps)


class Attention(nn.Module):
    """Grouped-query attention. It returns this rank's term of the result, without `o_proj_bias`."""

    def __init__(self, ops: Ops, module: str, has_rope: bool) -> None:
        super().__init__()
        shape = ops.partition.shape
        self.attend = ops.attend
        self.elementwise = ops.elementwise
        self.head_dim = shape.head_dim
        self.has_rope = has_rope
        # The kernels always scale the scores by head_dim ** -0.5, so the queries make up the difference.
        multiplier = shape.options.attention_multiplier
        self.query_factor = 1.0 if multiplier is None else multiplier * shape.head_dim**0.5
        self.qkv_proj = ops.qkv()
        self.o_proj = linear_layer(ops, f"{module}.o_proj")
        self.qkv_proj_bias = _bias(ops, f"{module}.qkv_proj")
        self.o_proj_bias = _bias(ops, f"{module}.o_proj")
        self.q_norm = RMSNorm(ops, f"{module}.q_norm") if shape.options.qk_norm else None
        self.k_norm = RMSNorm(ops, f"{module}.k_norm") if shape.options.qk_norm else None
        self.qkv_proj_lora = adapters_for(ops, f"{module}.qkv_proj")
        self.o_proj_lora = adapters_for(ops, f"{module}.o_proj")
        self.is_padding: torch.Tensor | None = None  # For each query head, if there is padding. `Llama` sets it.

    def forward(self, hidden: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, mask: Any) -> torch.Tensor:
        parts = self._project(hidden)
        if self.has_rope:
            queries, keys, values = self.elementwise(_rotated_heads, [*parts, cos, sin], self.head_dim)
        else:
            queries, keys, values = self.elementwise(_plain_heads, parts, self.head_dim)
        queries = scaled(queries, self.query_factor)
        attended = self.attend(queries, keys, values, mask)
        if self.is_padding is not None:
            # A head of padding has a query of zero, and so gives the mean of the values. o_proj would learn from that.
            attended = attended.masked_fill(self.is_padding, 0)
        [joined] = self.elementwise(_joined_heads, [attended])
        return _adapted(self.o_proj, self.o_proj_lora, joined)

    def _project(self, hidden: torch.Tensor) -> list[torch.Tensor]:
        """Returns the queries, keys and values before RoPE, each as [seq, batch, features]."""
        parts = self.qkv_proj(hidden)
        if self.qkv_proj_bias is not None:
            biases = self.qkv_proj_bias.split([part.shape[-1] for part in parts])
            parts = [part + bias for part, bias in zip(parts, biases, strict=True)]
        if self.qkv_proj_lora:
            parts = self.qkv_proj_lora(hidden, parts)
        queries, keys, values = parts
        return [self._normalized(queries, self.q_norm), self._normalized(keys, self.k_norm), values]

    def _normalized(self, features: torch.Tensor, norm: RMSNorm | None) -> torch.Tensor:
        """Applies a norm to each head alone."""
        if norm is None:
            return features
        heads = features.unflatten(-1, (-1, self.head_dim))
        return norm(heads).flatten(-2)


class SwiGLU(nn.Module):
    """The gated feed-forward layer. It returns this rank's term of the result, without `down_proj_bias`."""

    def __init__(self, ops: Ops, module: str) -> None:
        super().__init__()
        self.recompute_activation = ops.recompute_activation
        self.elementwise = ops.elementwise
        self.gate_up_proj = linear_layer(ops, f"{module}.gate_up_proj")
        self.down_proj = linear_layer(ops, f"{module}.down_proj")
        self.gate_up_proj_bias = _bias(ops, f"{module}.gate_up_proj")
        self.down_proj_bias = _bias(ops, f"{module}.down_proj")
        self.gate_up_proj_lora = adapters_for(ops, f"{module}.gate_up_proj")
        self.down_proj_lora = adapters_for(ops, f"{module}.down_proj")

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        gate_up = _adapted(self.gate_up_proj, self.gate_up_proj_lora, hidden)
        gate_up = _with_bias(gate_up, self.gate_up_proj_bias)
        return self.recompute_activation(self._gate_and_project, gate_up)

    def _gate_and_project(self, gate_up: torch.Tensor) -> torch.Tensor:
        [gated] = self.elementwise(_gated, [gate_up])
        return _adapted(self.down_proj, self.down_proj_lora, gated)


class Block(nn.Module):
    """One transformer layer. Its two halves, attention and feed-forward, each add to the hidden states."""

    def __init__(self, ops: Ops, index: int, recompute: str) -> None:
        super().__init__()
        module = f"layers.{index}"
        has_rope = index not in ops.partition.shape.options.layers_without_rope
        self.recompute = ops.recompute
        self.sum_and_scatter = ops.sum_and_scatter
        self.recompute_mode = recompute
        self.residual_multiplier = ops.partition.shape.options.residual_multiplier
        self.input_layernorm = RMSNorm(ops, f"{module}.input_layernorm")
        self.self_attn = Attention(ops, f"{module}.self_attn", has_rope)
        self.post_attention_layernorm = RMSNorm(ops, f"{module}.post_attention_layernorm")
        self.mlp = SwiGLU(ops, f"{module}.mlp")

    def forward(self, hidden: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, mask: Any) -> torch.Tensor:
        recomputes_attention = self.recompute_mode == "full"
        recomputes_feed_forward = self.recompute_mode != "none"
        # The last bias of each half is added after the ranks' terms are summed, so that it counts once.
        attended = self._half(self._attention, recomputes_attention, hidden, cos, sin, mask)
        hidden = hidden + scaled(_with_bias(attended, self.self_attn.o_proj_bias), self.residual_multiplier)
        del attended  # Or it would take memory throughout the second half.
        fed_forward = self._half(self._feed_forward, recomputes_feed_forward, hidden)
        return hidden + scaled(_with_bias(fed_forward, self.mlp.down_proj_bias), self.residual_multiplier)

    def _half(self, function: Callable[..., torch.Tensor], recompute: bool, *inputs: Any) -> torch.Tensor:
        """Runs one half of the block, and adds up the ranks' terms of its result.

        The sum stays outside of the recompute, which then repeats neither the sum nor the product that feeds it.
        """
        if recompute and torch.is_grad_enabled():
            return self.sum_and_scatter(self.recompute(function, *inputs))
        return self.sum_and_scatter(function(*inputs))

    def _attention(self, hidden: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, mask: Any) -> torch.Tensor:
        return self.self_attn(self.input_layernorm(hidden), cos, sin, mask)

    def _feed_forward(self, hidden: torch.Tensor) -> torch.Tensor:
        return self.mlp(self.post_attention_layernorm(hidden))
