"""Causal attention for a compiled bf16 model on a CPU, where plain products beat PyTorch's fused kernel.

Unlike that kernel, the products round the scores to bf16, as transformers' eager attention does.
"""

import torch
from torch.utils.checkpoint import checkpoint

_BLOCK_QUERIES = 128
_LONGEST = 1024  # A layer's scores exist at once, and they grow with the square of the length.


def is_faster_in_blocks(queries: torch.Tensor) -> bool:
    is_short = queries.shape[2] <= _LONGEST
    return torch.compiler.is_compiling() and queries.is_cpu and queries.dtype == torch.bfloat16 and is_short


def attend_in_blocks(queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    return checkpoint(_attend, queries, keys, values, use_reentrant=False)  # Like a flash kernel, it keeps no scores.


def _attend(queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    """Multiplies each block of queries with the keys up to its end, which skips most of the masked scores."""
    groups = queries.unflatten(1, (keys.shape[1], -1))  # The query heads of one KV head share a product.
    results = []
    for number, block in enumerate(groups.split(_BLOCK_QUERIES, dim=3)):
        start = number * _BLOCK_QUERIES
        stop = start + block.shape[3]
        scores = (block.flatten(2, 3) @ keys[:, :, :stop].mT).unflatten(2, block.shape[2:4])
        is_later = torch.arange(stop) > torch.arange(start, stop)[:, None]
        weights = (scores.float() * keys.shape[3] ** -0.5).masked_fill(is_later, -torch.inf).softmax(-1)
        attended = weights.to(values.dtype).flatten(2, 3) @ values[:, :, :stop]
        results.append(attended.unflatten(2, block.shape[2:4]))
    return torch.cat(results, dim=3).flatten(1, 2)
