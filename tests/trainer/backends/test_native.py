"""What the native backend does for GPUs, as far as a CPU can show it."""

import pytest
import torch
from torch.nn import functional

from trainer.backends.native.ops import NativeOps


@pytest.mark.parametrize(
    ("device", "dtype", "kv_heads"),
    [("meta", torch.float32, 8), ("meta", torch.bfloat16, 2), ("cpu", torch.float32, 2)],
)
def test_an_accelerator_gets_no_grouped_heads_in_fp32(monkeypatch, device, dtype, kv_heads):
    monkeypatch.setattr(functional, "scaled_dot_product_attention", lambda *parts, **options: (parts, options))
    inputs = [torch.zeros(1, heads, 16, 4, device=device, dtype=dtype) for heads in (8, 2, 2)]
    (_, keys, values), options = NativeOps(None).attend(*inputs, None)
    assert (keys.shape[1], values.shape[1], options["enable_gqa"]) == (kv_heads, kv_heads, kv_heads == 2)


def test_repeated_heads_attend_as_grouped_ones_do():
    class OnAnAccelerator(torch.Tensor):
        is_cpu = False

    queries, keys, values = (torch.randn(2, heads, 16, 4) for heads in (8, 2, 2))
    grouped = functional.scaled_dot_product_attention(queries, keys, values, is_causal=True, enable_gqa=True)
    repeated = NativeOps(None).attend(queries.as_subclass(OnAnAccelerator), keys, values, None)
    torch.testing.assert_close(repeated.as_subclass(torch.Tensor), grouped)
