"""Llama: a sequence of blocks between an embedding and a head. Shapes are described in `ops`."""

from collections.abc import Callable
from typing import Any, cast

import torch
from torch import nn
from torch.nn import functional

from trainer.model.ops import Ops
from trainer.model.rope import rotate, rotation_tables
from trainer.model.spec import ROWS


def _linear(ops: Ops, module: str) -> nn.Module:
    """Builds a linear layer as the table of weights describes it. All blocks are alike, so block 0 stands for each."""
    partition = ops.partition
    outputs, inputs = partition.local_shape(module)
    split = partition.shape.weights_by_module[module][0].split
    assert split, f"{module} is not split, so it cannot be a parallel layer."
    return ops.column(inputs, outputs * partition.tp) if split.dim == ROWS else ops.row(inputs * partition.tp, outputs)


class RMSNorm(nn.Module):
    def __init__(self, ops: Ops) -> None:
        super().__init__()
        self.normalize = ops.rms_norm
        self.eps = ops.partition.shape.rms_norm_eps
        self.weight = nn.Parameter(torch.empty(ops.partition.local_shape("norm")))

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        return self.normalize(hidden, self.weight, self.eps)


class Attention(nn.Module):
    def __init__(self, ops: Ops) -> None:
        super().__init__()
        self.attend = ops.attend
        self.head_dim = ops.partition.shape.head_dim
        self.qkv_proj = ops.qkv()
        self.o_proj = _linear(ops, "layers.0.self_attn.o_proj")

    def forward(self, hidden: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
        queries, keys, values = (part.unflatten(-1, (-1, self.head_dim)) for part in self.qkv_proj(hidden))
        heads = rotate(queries, cos, sin), rotate(keys, cos, sin), values
        attended = self.attend(*(part.permute(1, 2, 0, 3) for part in heads))
        return self.o_proj(attended.permute(2, 0, 1, 3).flatten(2))


class SwiGLU(nn.Module):
    def __init__(self, ops: Ops) -> None:
        super().__init__()
        # Ops that were written against release 0.1.0 have the second name.
        self.recompute_activation = getattr(ops, "recompute_activation", None) or cast(Any, ops).call_cheap
        self.gate_up_proj = _linear(ops, "layers.0.mlp.gate_up_proj")
        self.down_proj = _linear(ops, "layers.0.mlp.down_proj")

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        return self.recompute_activation(self._gate_and_project, self.gate_up_proj(hidden))

    def _gate_and_project(self, gate_up: torch.Tensor) -> torch.Tensor:
        gate, up = gate_up.chunk(2, dim=-1)
        return self.down_proj(functional.silu(gate) * up)


class Block(nn.Module):
    def __init__(self, ops: Ops, recompute: str) -> None:
        super().__init__()
        self.recompute, self.sum_and_scatter = ops.recompute, ops.sum_and_scatter
        self.recompute_mode = recompute
        self.input_layernorm = RMSNorm(ops)
        self.self_attn = Attention(ops)
        self.post_attention_layernorm = RMSNorm(ops)
        self.mlp = SwiGLU(ops)

    def forward(self, hidden: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
        hidden = hidden + self._half(self._attention, self.recompute_mode == "full", hidden, cos, sin)
        return hidden + self._half(self._feed_forward, self.recompute_mode != "none", hidden)

    def _half(self, function: Callable[..., torch.Tensor], recompute: bool, *inputs: torch.Tensor) -> torch.Tensor:
        # The sum stays outside, so that recompute repeats neither it nor the product that feeds it.
        term = self.recompute(function, *inputs) if recompute and torch.is_grad_enabled() else function(*inputs)
        return self.sum_and_scatter(term)

    def _attention(self, hidden: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
        return self.self_attn(self.input_layernorm(hidden), cos, sin)

    def _feed_forward(self, hidden: torch.Tensor) -> torch.Tensor:
        return self.mlp(self.post_attention_layernorm(hidden))


class Llama(nn.Module):
    """The whole model. It is built on the meta device, with no values: the backend allocates and fills its part."""

    cos: torch.Tensor
    sin: torch.Tensor

    def __init__(self, ops: Ops, recompute: str = "none") -> None:
        super().__init__()
        self.loss = ops.loss
        self.shape = shape = ops.partition.shape
        with torch.device("meta"):
            self.embed_tokens = ops.embedding()
            self.layers = nn.ModuleList(Block(ops, recompute) for _ in range(shape.num_hidden_layers))
            self.norm = RMSNorm(ops)
            self.lm_head = None if shape.tie_word_embeddings else _linear(ops, "lm_head")

    def set_positions(self, seq_len: int, device: torch.device) -> None:
        self.cos, self.sin = (table.to(device) for table in rotation_tables(self.shape, seq_len))

    @property
    def head(self) -> torch.Tensor:
        return cast(torch.Tensor, (self.lm_head or self.embed_tokens).weight)

    def hidden_states(self, tokens: torch.Tensor) -> torch.Tensor:
        """Turns [batch, seq] ids into what the head reads."""
        hidden = self.embed_tokens(tokens)
        cos, sin = self.cos[: tokens.shape[1]], self.sin[: tokens.shape[1]]
        for block in self.layers:
            hidden = block(hidden, cos, sin)
        return self.norm(hidden)

    def forward(self, tokens: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        """Returns the summed loss of the counted [batch, seq] labels."""
        return self.loss(self.hidden_states(tokens), self.head, labels.t().contiguous())
