"""The forward kernel. Batch and heads share the first axis."""

import torch

from .scores import PARTITIONS, masked_scores


def attention_cte(
    q,
    k,
    v,
    scale=1.0,
    causal_mask=True,
    k_prior=None,
    v_prior=None,
    prior_used_len=None,
    sink=None,
    sliding_window=None,
    tp_q=True,
    tp_k=False,
    tp_out=False,
    cache_softmax=False,
    softmax_dtype="float32",
    mm_out_dtype="float32",
    cp_offset=None,
    global_cp_deg=None,
    cp_strided_q_slicing=False,
    bound_min=None,
    bound_max=None,
):
    """Returns the output. With `cache_softmax`, it adds each query's negated largest score and reciprocal sum.

    V is [heads, seq, head_dim]. So is Q with `tp_q`, K with `tp_k`, and the output *without* `tp_out`.
    """
    unused = (k_prior, v_prior, prior_used_len, sink, sliding_window, cp_offset, global_cp_deg)
    assert all(argument is None for argument in unused) and causal_mask and not cp_strided_q_slicing
    assert softmax_dtype == mm_out_dtype == "float32"
    queries = q if tp_q else q.transpose(1, 2)
    keys = k if tp_k else k.transpose(1, 2)
    _check_layout(queries, keys, v)
    heads, length, _ = queries.shape
    assert not cache_softmax or length % PARTITIONS == 0, f"cache_softmax needs a multiple of 128, not {length}"

    assert (bound_min is None) == (bound_max is None), "the bounds come as a pair"
    if bound_min is not None:
        assert bound_min.shape == bound_max.shape == (length, 1), f"bounds of {bound_min.shape} are not [seq, 1]"
        assert scale == 1.0, "with bounds the scale has to be 1"
        # Under a causal mask, 2.29 lets a query see the key at bound_max, although its documentation excludes that key.
        bound_max = bound_max + 1

    group = heads // keys.shape[0]
    scores = masked_scores(queries, keys.repeat_interleave(group, dim=0), scale, bound_min, bound_max)
    largest = scores.amax(dim=-1, keepdim=True)
    exponentials = (scores - largest).exp()
    reciprocal_sum = 1 / exponentials.sum(dim=-1, keepdim=True)
    output = exponentials @ v.repeat_interleave(group, dim=0).float() * reciprocal_sum

    output = output.transpose(1, 2) if tp_out else output
    output = output.to(q.dtype).contiguous()
    if not cache_softmax:
        return output
    return output, _by_partition(-largest), _by_partition(reciprocal_sum)


def _check_layout(queries, keys, values):
    heads, length, head_dim = queries.shape
    kv_heads = keys.shape[0]
    assert keys.shape == values.shape == (kv_heads, length, head_dim), f"K or V does not fit a Q of {queries.shape}"
    assert heads % kv_heads == 0, f"{heads} heads do not share {kv_heads} KV heads evenly"
    assert heads <= 512 and length <= 131072 and head_dim <= 128, f"{queries.shape} is beyond the kernel's limits"
    assert queries.dtype in (torch.bfloat16, torch.float16, torch.float32), f"the kernel takes no {queries.dtype}"


def _by_partition(by_query):
    """Turns [heads, seq, 1] into [heads, 128, seq / 128], where query 128 * t + p is at [p, t]."""
    heads, length, _ = by_query.shape
    return by_query.reshape(heads, length // PARTITIONS, PARTITIONS).transpose(1, 2).contiguous()
