"""Causal attention on Trainium. Inputs and results are [batch, heads, seq, head_dim]."""

from typing import Any

import torch
from neuronx_distributed.kernels import flash_attn
from torch.nn import functional

from trainer.backends.neuron import subgraphs
from trainer.model.kernels import kernel_takes

_HIDDEN_BIAS = -30000.0  # Far below any score, and finite, so that a tile with no visible key gives no NaN.
_KERNEL_OPTIONS = {"use_causal_mask": True, "mixed_precision": True, "dropout_p": 0.0}


def flash_takes_bias() -> bool:
    """Whether the installed kernels have the argument through which a mask goes in."""
    forward, backward, _ = flash_attn.get_flash_attn_kernels()
    return kernel_takes(forward, "logit_bias") and kernel_takes(backward, "logit_bias_ref")


class DocumentBias:
    """What the flash kernels add to each sample's scores, to hide the keys before a token's document or window.

    It is made on the device, once for a micro-batch, and all heads and layers share it.
    """

    def __init__(self, first_keys: torch.Tensor, dtype: torch.dtype) -> None:
        """`first_keys` has the position of the first key that each [batch, seq] token sees."""
        positions = torch.arange(first_keys.shape[1], dtype=first_keys.dtype, device=first_keys.device)
        self.by_sample = []
        for row in first_keys:
            is_hidden = positions < row[None, None, :, None]
            self.by_sample.append(is_hidden.to(dtype) * _HIDDEN_BIAS)


def flash_attention(
    queries: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    bias: DocumentBias | None,
    lnc: int,
    call: subgraphs.Call,
) -> torch.Tensor:
    """Attends through NxD's flash kernel. `bias` is the mask, if there is one."""
    # With lnc=2 each physical core gets heads // 2, which would drop an odd head without an error.
    cores = 1 if queries.shape[1] % lnc else lnc
    queries, keys, values = call(_for_the_kernel, [queries, keys, values])
    if bias is None:
        return flash_attn.nki_flash_attn_func(queries, keys, values, lnc=cores)
    if len(queries) == 1:
        return _BiasedFlash.apply(queries, keys, values, bias.by_sample[0], cores)
    # A kernel takes one bias for its whole batch, so each sample has a call of its own.
    samples = zip(queries.split(1), keys.split(1), values.split(1), bias.by_sample, strict=True)
    return torch.cat([_BiasedFlash.apply(*sample, cores) for sample in samples])


def _for_the_kernel(queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """Whatever its docstring says, NxD 2.28 takes [batch, heads, head_dim, seq], and knows no grouped heads."""
    heads = queries.shape[1]
    return tuple(part.transpose(2, 3) for part in (queries, _repeat(keys, heads), _repeat(values, heads)))


class _BiasedFlash(torch.autograd.Function):
    """The two kernels behind NxD's wrapper, which does not pass a bias on. It takes [1, heads, head_dim, seq]."""

    @staticmethod
    def forward(
        ctx: Any, queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, bias: torch.Tensor, cores: int
    ) -> torch.Tensor:
        kernel, _, language = flash_attn.get_flash_attn_kernels(use_sharded=True)
        _, heads, head_dim, _ = queries.shape
        ctx.grid = (1, heads) if cores == 1 else (1, language.nc(cores) * (heads // cores))
        ctx.options = _KERNEL_OPTIONS | {"softmax_scale": head_dim**-0.5}
        config = flash_attn.FlashConfig(should_transpose_v=True)
        seed = None  # It is for dropout.
        attended, log_normalizer = kernel[ctx.grid](
            queries, keys, values, seed, logit_bias=bias, config=config, **ctx.options
        )
        ctx.save_for_backward(queries, keys, values, attended, log_normalizer, bias)
        return attended

    @staticmethod
    def backward(ctx: Any, incoming: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        _, kernel, _ = flash_attn.get_flash_attn_kernels()
        queries, keys, values, attended, log_normalizer, bias = ctx.saved_tensors
        attended = attended.transpose(2, 3)
        incoming = incoming.transpose(2, 3)
        seed = None
        gradients = kernel[ctx.grid](
            queries, keys, values, attended, incoming, log_normalizer, seed, logit_bias_ref=bias, **ctx.options
        )
        return *gradients, None, None


def plain_attention(
    queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, first_keys: torch.Tensor | None
) -> torch.Tensor:
    """`first_keys` has the position of the first key that each [batch, seq] token sees. One graph serves any."""
    _, heads, length, head_dim = queries.shape
    scores = (queries @ _repeat(keys, heads).transpose(2, 3)).float() * head_dim**-0.5
    hidden = torch.ones(length, length, dtype=torch.bool, device=queries.device).triu(1)
    if first_keys is not None:
        positions = torch.arange(length, dtype=first_keys.dtype, device=first_keys.device)
        hidden = hidden | (positions < first_keys[:, None, :, None])
    # NEURON_FUSE_SOFTMAX replaces this function, and not the tensor's method.
    weights = functional.softmax(scores.masked_fill(hidden, torch.finfo(torch.bfloat16).min), dim=-1)
    return weights.to(values.dtype) @ _repeat(values, heads)


def _repeat(grouped: torch.Tensor, heads: int) -> torch.Tensor:
    """Repeats each KV head for its query heads. With repeat_interleave, XLA would read the size on the host."""
    return grouped.unsqueeze(2).expand(-1, -1, heads // grouped.shape[1], -1, -1).flatten(1, 2)
