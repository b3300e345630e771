"""Llama: a sequence of blocks between an embedding and a head. Shapes are described in `ops`.

Each layer is given its own name within the model as `module`, such as layers.0.mlp. It finds its parameters in the
table of weights under that name.
"""

from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
from torch import nn
from torch.nn import functional

from trainer.model.lora import Adapters, adapters_for
from trainer.model.ops import Ops
from trainer.model.rope import rotate, rotation_tables
from trainer.model.shape import ModelShape
from trainer.model.spec import ROWS
from trainer.model.stages import PipelineStage, split_model


def _linear(ops: Ops, module: str) -> nn.Module:
    """Builds a linear layer as the table of weights describes it."""
    partition = ops.partition
    parameter = f"{module}.weight"
    outputs, inputs = partition.local_shape(parameter)
    split = partition.shape.weights_in(parameter)[0].split
    assert split, f"{module} is not split, so it cannot be a parallel layer."
    if split.dim == ROWS:
        return ops.column(inputs, outputs * partition.tp)
    return ops.row(inputs * partition.tp, outputs)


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
    """Grouped-query attention with RoPE. It returns this rank's term of the result."""

    def __init__(self, ops: Ops, module: str) -> None:
        super().__init__()
        self.attend = ops.attend
        self.elementwise = ops.elementwise
        self.head_dim = ops.partition.shape.head_dim
        self.qkv_proj = ops.qkv()
        self.o_proj = _linear(ops, f"{module}.o_proj")
        self.qkv_proj_lora = adapters_for(ops, f"{module}.qkv_proj")
        self.o_proj_lora = adapters_for(ops, f"{module}.o_proj")

    def forward(self, hidden: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, documents: Any) -> torch.Tensor:
        parts = self.qkv_proj(hidden)
        if self.qkv_proj_lora:
            parts = self.qkv_proj_lora(hidden, parts)
        queries, keys, values = self.elementwise(_rotated_heads, [*parts, cos, sin], self.head_dim)
        attended = self.attend(queries, keys, values, documents)
        [joined] = self.elementwise(_joined_heads, [attended])
        return _adapted(self.o_proj, self.o_proj_lora, joined)


class SwiGLU(nn.Module):
    """The gated feed-forward layer. It returns this rank's term of the result."""

    def __init__(self, ops: Ops, module: str) -> None:
        super().__init__()
        self.recompute_activation = ops.recompute_activation
        self.elementwise = ops.elementwise
        self.gate_up_proj = _linear(ops, f"{module}.gate_up_proj")
        self.down_proj = _linear(ops, f"{module}.down_proj")
        self.gate_up_proj_lora = adapters_for(ops, f"{module}.gate_up_proj")
        self.down_proj_lora = adapters_for(ops, f"{module}.down_proj")

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        gate_up = _adapted(self.gate_up_proj, self.gate_up_proj_lora, hidden)
        return self.recompute_activation(self._gate_and_project, gate_up)

    def _gate_and_project(self, gate_up: torch.Tensor) -> torch.Tensor:
        [gated] = self.elementwise(_gated, [gate_up])
        return _adapted(self.down_proj, self.down_proj_lora, gated)


class Block(nn.Module):
    """One transformer layer. Its two halves, attention and feed-forward, each add to the hidden states."""

    def __init__(self, ops: Ops, module: str, recompute: str) -> None:
        super().__init__()
        self.recompute = ops.recompute
        self.sum_and_scatter = ops.sum_and_scatter
        self.recompute_mode = recompute
        self.input_layernorm = RMSNorm(ops, f"{module}.input_layernorm")
        self.self_attn = Attention(ops, f"{module}.self_attn")
        self.post_attention_layernorm = RMSNorm(ops, f"{module}.post_attention_layernorm")
        self.mlp = SwiGLU(ops, f"{module}.mlp")

    def forward(self, hidden: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, documents: Any) -> torch.Tensor:
        recomputes_attention = self.recompute_mode == "full"
        recomputes_feed_forward = self.recompute_mode != "none"
        hidden = hidden + self._half(self._attention, recomputes_attention, hidden, cos, sin, documents)
        return hidden + self._half(self._feed_forward, recomputes_feed_forward, hidden)

    def _half(self, function: Callable[..., torch.Tensor], recompute: bool, *inputs: Any) -> torch.Tensor:
        """Runs one half of the block, and adds up the ranks' terms of its result.

        The sum stays outside of the recompute, which then repeats neither the sum nor the product that feeds it.
        """
        if recompute and torch.is_grad_enabled():
            return self.sum_and_scatter(self.recompute(function, *inputs))
        return self.sum_and_scatter(function(*inputs))

    def _attention(self, hidden: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, documents: Any) -> torch.Tensor:
        return self.self_attn(self.input_layernorm(hidden), cos, sin, documents)

    def _feed_forward(self, hidden: torch.Tensor) -> torch.Tensor:
        return self.mlp(self.post_attention_layernorm(hidden))


class Llama(nn.Module):
    """The whole model, or a pipeline rank's stages of it, under the whole model's names.

    It is built on the meta device, with no values: the backend allocates and fills its part.
    """

    cos: torch.Tensor
    sin: torch.Tensor

    def __init__(self, ops: Ops, recompute: str = "none", stages: Sequence[PipelineStage] | None = None) -> None:
        super().__init__()
        shape = ops.partition.shape
        self.shape = shape
        self.tp = ops.partition.tp
        self.loss = ops.loss
        self.token_losses = ops.token_losses
        self.stages = list(stages or split_model(shape))
        with torch.device("meta"):
            if self.stages[0].is_first:
                self.embed_tokens = ops.embedding()
            self.layers = nn.ModuleList()
            for stage in self.stages:
                for index in stage.layers:
                    self.layers.add_module(str(index), Block(ops, f"layers.{index}", recompute))
            if self.stages[-1].is_last:
                self.norm = RMSNorm(ops, "norm")
                self.lm_head = None if shape.tie_word_embeddings else _linear(ops, "lm_head")
        for name, parameter in self.named_parameters():
            parameter.requires_grad_(shape.is_trained(name))

    def reconfigure(self, shape: ModelShape, recompute: str) -> None:
        """Takes a later phase's RoPE settings and recompute. `set_positions` has to follow."""
        self.shape = shape
        for block in self.layers:
            cast(Block, block).recompute_mode = recompute

    def set_positions(self, seq_len: int, device: torch.device, own: torch.Tensor | None = None) -> None:
        """Makes RoPE's tables. Where ranks share the sequence, `own` lists the positions of this rank's tokens."""
        cos, sin = rotation_tables(self.shape, seq_len)
        if own is not None:
            cos = cos[own]
            sin = sin[own]
        self.cos = cos.to(device)
        self.sin = sin.to(device)

    @property
    def head(self) -> torch.Tensor:
        """The weight that turns hidden states into logits. In a tied model it is the embedding's."""
        return cast(torch.Tensor, (self.lm_head or self.embed_tokens).weight)

    def hidden_states(
        self, tokens: torch.Tensor, documents: Any = None, stage: PipelineStage | None = None
    ) -> torch.Tensor:
        """Turns [batch, seq] ids into what the head reads. `Ops.attend` describes `documents`.

        A `stage` that is not the first takes the hidden states of the one before, in place of ids.
        """
        stage = stage or self.stages[0]
        hidden = self.embed_tokens(tokens) if stage.is_first else tokens
        if self.shape.lora and torch.is_grad_enabled() and not hidden.requires_grad:
            # Without this, torch-xla's recompute would give the first adapters no gradient.
            hidden = hidden.detach().requires_grad_()
        length = len(hidden) * self.tp  # Attention gathers the tensor-parallel ranks' parts of the sequence.
        cos = self.cos[:length]
        sin = self.sin[:length]
        for index in stage.layers:
            hidden = self.layers.get_submodule(str(index))(hidden, cos, sin, documents)
        return self.norm(hidden) if stage.is_last else hidden

    def forward(
        self,
        tokens: torch.Tensor,
        labels: torch.Tensor | None,
        documents: Any = None,
        stage: PipelineStage | None = None,
        *,
        per_token: bool = False,
    ) -> torch.Tensor:
        """Returns the summed loss of the counted [batch, seq] labels. With no labels, returns the hidden states.

        With `per_token` it returns each label's loss instead, as [batch, seq]. See `Ops.token_losses`. Those losses
        have no gradient, so call the model under `torch.no_grad()`, where the blocks keep no activations.
        """
        hidden = self.hidden_states(tokens, documents, stage)
        if labels is None:
            return hidden
        if per_token:
            return self.token_losses(hidden, self.head, labels.t().contiguous()).t()
        return self.loss(hidden, self.head, labels.t().contiguous())
