"""Gives PyTorch's FlashAttention operators a CPU kernel, so that its real `varlen_attn` runs with no GPU.

It follows FlashAttention 2's rules for sequences of any length: the causal mask is aligned with a sequence's last key,
a window counts the keys before a query's own, a query head uses the KV head of its group, and nothing is computed
beyond the longest length that the caller names.
"""

import contextlib
import itertools
from unittest import mock

import pytest
import torch

from trainer.backends.native import varlen

needs_varlen = pytest.mark.skipif(not varlen.IS_INSTALLED, reason="torch 2.11 brought causal varlen_attn")


@contextlib.contextmanager
def varlen_on_the_cpu():
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_flash_attention_forward", _forward, "CPU")
        library.impl("_flash_attention_backward", _backward, "CPU")
        with mock.patch.object(varlen, "can_run", return_value=True):
            yield


def _sequences(queries, keys, query_offsets, key_offsets, max_q, max_k):
    """Yields the rows of each sequence's queries and keys."""
    assert query_offsets.dtype == key_offsets.dtype == torch.int32
    # The real kernel leaves the results and gradients of any other rows undefined.
    assert (query_offsets[0], query_offsets[-1]) == (0, len(queries))
    assert (key_offsets[0], key_offsets[-1]) == (0, len(keys))
    bounds = (itertools.pairwise(offsets.tolist()) for offsets in (query_offsets, key_offsets))
    for (query_start, query_stop), (key_start, key_stop) in zip(*bounds, strict=True):
        assert 0 < query_stop - query_start <= max_q
        assert 0 < key_stop - key_start <= max_k
        yield slice(query_start, query_stop), slice(key_start, key_stop)


def _by_head(rows, heads):
    """Turns [tokens, some heads, head_dim] into fp32 [heads, tokens, head_dim]."""
    return rows.float().transpose(0, 1).repeat_interleave(heads // rows.shape[1], dim=0)


def _weights(queries, keys, window_size_left):
    scores = queries @ keys.mT * queries.shape[2] ** -0.5
    count, length = scores.shape[1:]
    is_later = torch.ones(count, length, dtype=torch.bool).triu(length - count + 1)
    scores = scores.masked_fill(is_later, -torch.inf)
    if window_size_left is not None and window_size_left >= 0:
        is_too_early = torch.ones(count, length, dtype=torch.bool).tril(length - count - window_size_left - 1)
        scores = scores.masked_fill(is_too_early, -torch.inf)
    return scores.softmax(-1)


def _forward(queries, keys, values, query_offsets, key_offsets, max_q, max_k, dropout, is_causal, *_, **options):
    assert (is_causal or options["window_size_right"] == 0) and not dropout
    heads = queries.shape[1]
    output = torch.empty_like(queries)
    for own, seen in _sequences(queries, keys, query_offsets, key_offsets, max_q, max_k):
        weights = _weights(_by_head(queries[own], heads), _by_head(keys[seen], heads), options.get("window_size_left"))
        output[own] = (weights @ _by_head(values[seen], heads)).transpose(0, 1)
    unused = [torch.zeros(heads, len(queries)), torch.zeros(2, dtype=torch.uint64), torch.empty(0), torch.empty(0)]
    return output, *unused


def _backward(incoming, queries, keys, values, _output, _lse, query_offsets, key_offsets, max_q, max_k, *_, **options):
    heads = queries.shape[1]
    queries_grad, keys_grad, values_grad = (torch.empty_like(part) for part in (queries, keys, values))

    def summed_by_group(gradient):
        return gradient.unflatten(0, (keys.shape[1], -1)).sum(1).transpose(0, 1)

    for own, seen in _sequences(queries, keys, query_offsets, key_offsets, max_q, max_k):
        own_queries, own_incoming = (_by_head(part[own], heads) for part in (queries, incoming))
        seen_keys, seen_values = (_by_head(part[seen], heads) for part in (keys, values))
        weights = _weights(own_queries, seen_keys, options.get("window_size_left"))
        weights_grad = own_incoming @ seen_values.mT
        mean_grad = (weights * weights_grad).sum(-1, keepdim=True)
        scores_grad = weights * (weights_grad - mean_grad) * queries.shape[2] ** -0.5
        queries_grad[own] = (scores_grad @ seen_keys).transpose(0, 1)
        keys_grad[seen] = summed_by_group(scores_grad.mT @ own_queries)
        values_grad[seen] = summed_by_group(weights.mT @ own_incoming)
    return queries_grad, keys_grad, values_grad
