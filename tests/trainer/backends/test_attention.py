"""Attention in pieces, against one product under a dense mask."""

import types

import pytest
import torch
from torch.nn import functional

from tests.support import faults
from tests.support.peak_memory import PeakMemory
from trainer.backends.native import attention
from trainer.backends.native.attention import DocumentList, attention_in_pieces
from trainer.backends.native.context import Context


def heads(batch, length):
    return [torch.randn(batch, count, length, 8, requires_grad=True) for count in (4, 2, 2)]


def as_rank(rank, ranks, inputs, documents):
    """Attends as one rank of a context-parallel group, with no real gather. Returns its positions too."""
    queries, keys, values = inputs
    if ranks == 1:
        return attention_in_pieces(*inputs, documents, None), torch.arange(queries.shape[2])

    class Gathered(Context):
        def gather(self, _part):
            return torch.stack([keys, values]).permute(3, 0, 1, 2, 4)

    context = Gathered(types.SimpleNamespace(rank=lambda: rank, size=lambda: ranks), queries.shape[2])
    own = [context.own_part(part, 2) for part in inputs]
    return attention_in_pieces(*own, documents, context), context.own_part(torch.arange(context.seq_len), 0)


@pytest.mark.parametrize("ranks", [1, 2, 3])
@pytest.mark.parametrize("chance", [0, 0.05, 0.3, 1])
def test_results_and_gradients_equal_those_under_a_dense_mask(ranks, chance):
    torch.manual_seed(ranks)
    inputs, places = heads(3, 48), torch.arange(48)
    starts = ((torch.rand(3, 48) < chance) * places).cummax(1).values
    mask = (places >= starts[:, None, :, None]) & (places <= places[:, None])
    expected = functional.scaled_dot_product_attention(*inputs, mask, enable_gqa=True)
    result = torch.zeros_like(expected)
    for rank in range(ranks):
        part, positions = as_rank(rank, ranks, inputs, DocumentList(starts, "cpu", None) if chance else None)
        result = result.index_add(2, positions, part)
    weights = torch.randn_like(result)
    found, wanted = ([each, *torch.autograd.grad(each, inputs, weights)] for each in (result, expected))
    torch.testing.assert_close(found, wanted, rtol=0, atol=1e-5)


@pytest.mark.parametrize(("ranks", "document"), [(1, 256), (1, 2048), (2, 2048), (4, 700)])
def test_no_array_is_larger_than_the_inputs(ranks, document):
    inputs, starts = heads(1, 2048), torch.arange(2048)[None] // document * document
    with PeakMemory() as memory:
        as_rank(ranks - 1, ranks, inputs, DocumentList(starts, "cpu", None))[0].sum().backward()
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
    assert work(0, 1, DocumentList(torch.arange(64)[None] // 8 * 8, "cpu", None)) == 8 * (8 * 9 // 2)
