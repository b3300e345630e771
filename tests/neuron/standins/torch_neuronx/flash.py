"""The flash kernels of `neuronxcc.nki.kernels.attention`, in plain PyTorch that XLA can trace.

They have the signatures, layouts and results of AWS's source, to which tests/neuron/kernel_source holds them.
They differ in two ways. They refuse what the trainer does not use, and they do not round float32 inputs to bfloat16.
"""

import functools
import inspect
from dataclasses import dataclass

import torch

_PARTITIONS = 128
_BIAS_ARGUMENTS = ("logit_bias", "logit_bias_ref")


@dataclass(frozen=True)
class FlashConfig:
    seq_tile_size: int = 2048
    attn_core_tile_size: int = 256
    training: bool = True
    should_transpose_v: bool = False
    lse_dtype: str = ""


class Kernel:
    """Launched as `kernel[batch, heads](...)`. Without `takes_bias` it is like a release that has no such argument."""

    def __init__(self, function, takes_bias=True):
        parameters = inspect.signature(function).parameters.values()
        kept = [parameter for parameter in parameters if takes_bias or parameter.name not in _BIAS_ARGUMENTS]
        self.__signature__ = inspect.Signature(kept)
        self._function = function

    def __getitem__(self, grid):
        return functools.partial(self._launch, grid)

    def __call__(self, *arguments, **options):
        return self._launch((), *arguments, **options)

    def _launch(self, grid, *arguments, **options):
        given = self.__signature__.bind(*arguments, **options)
        queries = given.args[0]
        assert grid == tuple(queries.shape[:2]), f"a grid of {grid} does not cover {queries.shape}"
        return self._function(**given.arguments)


def flash_fwd(
    q,
    k,
    v,
    seed,
    logit_bias=None,
    softmax_scale=None,
    use_causal_mask=True,
    sliding_window=-1,
    mixed_precision=True,
    dropout_p=0.0,
    config=None,
):
    """Returns the output, as [batch, heads, seq, head_dim], and each query's log-sum-exp of its scores."""
    config = config or FlashConfig()
    assert use_causal_mask and mixed_precision and config.training and sliding_window == -1 and not dropout_p
    values = v if config.should_transpose_v else v.transpose(2, 3)
    _check_layout([q, k, values], logit_bias)

    scores = _scores(q, k, logit_bias, softmax_scale or q.shape[2] ** -0.5)
    lse = scores.logsumexp(dim=-1, keepdim=True)
    weights = (scores - lse).exp().to(q.dtype)
    output = weights @ values.transpose(2, 3)
    lse_dtype = getattr(torch, config.lse_dtype or "float32")
    return output, _by_partition(lse).to(lse_dtype)


def flash_attn_bwd(
    q_ref,
    k_ref,
    v_ref,
    o_ref,
    dy_ref,
    lse_ref,
    seed_ref,
    logit_bias_ref=None,
    use_causal_mask=False,
    mixed_precision=False,
    dropout_p=0.0,
    softmax_scale=None,
    sliding_window=-1,
    sinks=None,
):
    """Returns the gradients of Q, K and V. They are [batch, heads, head_dim, seq], as `o_ref` and `dy_ref` are."""
    assert use_causal_mask and mixed_precision and sliding_window == -1 and sinks is None and not dropout_p
    _check_layout([q_ref, k_ref, v_ref, o_ref, dy_ref], logit_bias_ref)
    batch, heads, head_dim, length = q_ref.shape
    assert lse_ref.shape == (batch, heads, _PARTITIONS, length // _PARTITIONS), f"lse is {lse_ref.shape}"

    scale = softmax_scale or head_dim**-0.5
    scores = _scores(q_ref, k_ref, logit_bias_ref, scale)
    weights = (scores - _by_query(lse_ref)).exp().to(q_ref.dtype)
    weights_grad = dy_ref.transpose(2, 3) @ v_ref
    mean_weights_grad = (dy_ref * o_ref).sum(2).unsqueeze(-1)
    scores_grad = weights * (weights_grad - mean_weights_grad) * scale
    return k_ref @ scores_grad.transpose(2, 3), q_ref @ scores_grad, dy_ref @ weights


def opaque(function):
    """Returns a kernel's function for tracing alone: its results have the right shapes, and meaningless values.

    On a device a kernel is one operation of the graph. So this one holds no [seq, seq] scores, and each result depends
    on every tensor that goes in.
    """

    @functools.wraps(function)
    def traced(**arguments):
        tensors = {name: value for name, value in arguments.items() if isinstance(value, torch.Tensor)}
        device = next(iter(tensors.values())).device
        without_values = {
            name: torch.empty(tensor.shape, dtype=tensor.dtype, device="meta") for name, tensor in tensors.items()
        }
        results = function(**(arguments | without_values))
        of_all_inputs = sum(tensor.max().float() for tensor in tensors.values())
        return tuple(
            torch.full(result.shape, number, dtype=result.dtype, device=device) + of_all_inputs.to(result.dtype)
            for number, result in enumerate(results)
        )

    return traced


def _check_layout(tensors, bias):
    first = tensors[0]
    _, _, head_dim, length = first.shape
    assert head_dim <= 128 and length % 2048 == 0, f"{first.shape} is not [batch, heads, head_dim, seq]"
    # AWS's backward kernel has taken grouped heads only since November 2025, and the image's may be older.
    assert all(tensor.shape == first.shape for tensor in tensors), "K and V need as many heads as Q"
    assert all(tensor.dtype == first.dtype for tensor in tensors), "the inputs need one dtype"
    assert bias is None or bias.shape == (1, 1, length, length), f"a bias of {bias.shape} is not [1, 1, seq, seq]"


def _scores(queries, keys, bias, scale):
    scores = (queries.transpose(2, 3) @ keys).float() * scale
    if bias is not None:
        scores = scores + bias.float()
    future = torch.ones(scores.shape[2:], dtype=torch.bool, device=scores.device).triu(1)
    return scores.masked_fill(future, -1e30)


def _by_partition(lse):
    """Turns [batch, heads, seq, 1] into [batch, heads, 128, seq / 128], where query 128 * t + p is at [p, t]."""
    batch, heads, length, _ = lse.shape
    return lse.reshape(batch, heads, length // _PARTITIONS, _PARTITIONS).transpose(2, 3)


def _by_query(lse):
    """Undoes `_by_partition`."""
    batch, heads, _, _ = lse.shape
    return lse.transpose(2, 3).reshape(batch, heads, -1, 1)
