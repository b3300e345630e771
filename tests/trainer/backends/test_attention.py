"""Attention within documents and over a shared sequence, against one product under a dense mask."""

import types

import pytest
import torch
from torch.nn import functional

from tests.support import faults
from tests.support.flash_on_cpu import needs_varlen, varlen_on_the_cpu
from tests.support.peak_memory import PeakMemory
from trainer.backends.native import attention
from trainer.backends.native.attention import DocumentList
from trainer.backends.native.context import Context
from trainer.backends.native.cpu_attention import attend_in_blocks
from trainer.backends.native.document_mask import DenseMask
from trainer.backends.native.ops import NativeOps
from trainer.backends.native.varlen import DocumentOffsets


def heads(batch, length):
    return [torch.randn(batch, count, length, 8, requires_grad=True) for count in (4, 2, 2)]


def as_rank(rank, ranks, inputs, starts, make_mask=DocumentList):
    """Attends as one rank of a context-parallel group, with no real gather. Returns its positions too."""
    queries, keys, values = inputs
    positions = torch.arange(queries.shape[2])

    class Gathered(Context):
        def gather(self, _part):
            return torch.stack([keys, values]).permute(3, 0, 1, 2, 4)

    context = None
    if ranks > 1:
        context = Gathered(types.SimpleNamespace(rank=lambda: rank, size=lambda: ranks), len(positions))
        inputs = [context.own_part(part, 2) for part in inputs]
        positions = context.own_part(positions, 0)
    mask = None if starts is None else make_mask(starts, torch.device("cpu"), context)
    return NativeOps(None, context=context).attend(*inputs, mask), positions


@pytest.mark.parametrize("make_mask", [DocumentList, DenseMask, pytest.param(DocumentOffsets, marks=needs_varlen)])
@pytest.mark.parametrize("ranks", [1, 2, 3])
@pytest.mark.parametrize("chance", [0, 0.05, 0.3, 1])
def test_results_and_gradients_equal_those_under_a_dense_mask(make_mask, ranks, chance):
    torch.manual_seed(ranks)
    inputs, places = heads(3, 48), torch.arange(48)
    starts = ((torch.rand(3, 48) < chance) * places).cummax(1).values
    mask = (places >= starts[:, None, :, None]) & (places <= places[:, None])
    expected = functional.scaled_dot_product_attention(*inputs, mask, enable_gqa=True)
    result = torch.zeros_like(expected)
    with varlen_on_the_cpu():
        for rank in range(ranks):
            part, positions = as_rank(rank, ranks, inputs, starts if chance else None, make_mask)
            result = result.index_add(2, positions, part)
        weights = torch.randn_like(result)
        found, wanted = ([each, *torch.autograd.grad(each, inputs, weights)] for each in (result, expected))
    torch.testing.assert_close(found, wanted, rtol=0, atol=1e-5)


@pytest.mark.parametrize("length", [5, 128, 300])
def test_attention_in_blocks_equals_pytorchs(length):
    inputs = heads(2, length)
    expected = functional.scaled_dot_product_attention(*inputs, is_causal=True, enable_gqa=True)
    result = attend_in_blocks(*inputs)
    weights = torch.randn_like(result)
    found, wanted = ([each, *torch.autograd.grad(each, inputs, weights)] for each in (result, expected))
    torch.testing.assert_close(found, wanted, rtol=0, atol=1e-5)


def test_attention_in_blocks_stays_within_a_percent_of_fp32_in_bf16():
    torch.manual_seed(0)
    inputs = [each.bfloat16() for each in heads(2, 300)]
    exact = [each.float() for each in inputs]
    expected = functional.scaled_dot_product_attention(*exact, is_causal=True, enable_gqa=True)
    error = attend_in_blocks(*inputs).float() - expected
    assert error.norm() < 0.01 * expected.norm()


@pytest.mark.parametrize(("ranks", "document"), [(1, 256), (1, 2048), (2, 2048), (4, 700)])
def test_no_array_is_larger_than_the_inputs(ranks, document):
    inputs, starts = heads(1, 2048), torch.arange(2048)[None] // document * document
    with PeakMemory() as memory:
        as_rank(ranks - 1, ranks, inputs, starts)[0].sum().backward()
    assert 0 < memory.largest <= inputs[0].nbytes


def test_ranks_have_the_same_work_and_none_lies_between_documents(monkeypatch):
    pairs = []

    def count(queries, keys, _values):
        pairs.append(queries.shape[2] * keys.shape[2] - queries.shape[2] * (queries.shape[2] - 1) // 2)

    def work(rank, ranks, documents):
        pairs.clear()
        as_rank(rank, ranks, heads(1, 64), documents)
        return sum(pairs)

    faults.before(attention, "causal_attention", count, monkeypatch.setattr)
    assert [work(rank, 4, None) for rank in range(4)] == [64 * 65 // 2 // 4] * 4
    assert work(0, 1, torch.arange(64)[None] // 8 * 8) == 8 * (8 * 9 // 2)
