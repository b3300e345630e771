"""The backward kernel."""

import torch

from .scores import PARTITIONS, masked_scores


def attention_bwd(
    q_ref,
    k_ref,
    v_ref,
    o_ref,
    dy_ref,
    lse_ref,
    sinks_ref=None,
    bound_min=None,
    bound_max=None,
    use_causal_mask=False,
    mixed_precision=False,
    softmax_scale=None,
    sliding_window=None,
):
    """Returns the gradients of Q, K and V. They are [batch, heads, head_dim, seq], as the first five arguments are."""
    assert use_causal_mask and mixed_precision and sinks_ref is None and sliding_window is None
    _check_layout(q_ref, k_ref, v_ref, o_ref, dy_ref, lse_ref)
    batch, heads, head_dim, length = q_ref.shape
    kv_heads = k_ref.shape[1]

    assert (bound_min is None) == (bound_max is None), "the bounds come as a pair"
    if bound_min is not None:
        assert bound_min.shape == bound_max.shape == (length,), f"bounds of {bound_min.shape} are not [seq]"
        assert bound_min.dtype == bound_max.dtype == torch.float32, "the bounds have to be float32"

    def grouped(tensor):
        """Returns [batch, KV heads, heads in the group, seq, head_dim]. K and V have one head in each group."""
        return tensor.float().transpose(2, 3).unflatten(1, (kv_heads, -1))

    def ungrouped(gradient):
        return gradient.flatten(1, 2).transpose(2, 3).to(q_ref.dtype).contiguous()

    queries = grouped(q_ref)
    keys = grouped(k_ref)
    output_grad = grouped(dy_ref)
    lse = lse_ref.transpose(2, 3).reshape(batch, kv_heads, heads // kv_heads, length, 1)
    scale = softmax_scale or head_dim**-0.5

    scores = masked_scores(queries, keys, scale, bound_min, bound_max)
    weights = (scores - lse).exp()
    weights_grad = output_grad @ grouped(v_ref).mT
    mean_weights_grad = (output_grad * grouped(o_ref)).sum(dim=-1, keepdim=True)
    scores_grad = weights * (weights_grad - mean_weights_grad) * scale

    queries_grad = scores_grad @ keys
    keys_grad = (scores_grad.mT @ queries).sum(dim=2, keepdim=True)
    values_grad = (weights.mT @ output_grad).sum(dim=2, keepdim=True)
    return ungrouped(queries_grad), ungrouped(keys_grad), ungrouped(values_grad)


def _check_layout(queries, keys, values, output, output_grad, lse):
    batch, heads, head_dim, length = queries.shape
    kv_heads = keys.shape[1]
    assert heads % kv_heads == 0, f"{heads} heads do not share {kv_heads} KV heads evenly"
    assert keys.shape == values.shape == (batch, kv_heads, head_dim, length), f"K or V does not fit {queries.shape}"
    assert output.shape == output_grad.shape == queries.shape, f"the output or its gradient is not {queries.shape}"
    assert lse.shape == (batch, heads, PARTITIONS, length // PARTITIONS), f"lse is {lse.shape}"
    assert queries.dtype == keys.dtype == values.dtype == output.dtype == output_grad.dtype, "the inputs need one dtype"
    assert length in (128, 256) or length % 512 == 0, f"a length of {length} does not fill the kernel's tiles"
