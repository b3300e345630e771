"""Causal attention, within documents and over a shared sequence too. Tensors are [batch, heads, seq, head_dim].

This form runs on any device that does not compile each shape. Each document's queries go to PyTorch's fused kernel with
that document's keys alone. So no mask is built, and no work is spent between documents. Under a sliding window, a long
document's queries go there in blocks, each with the keys that it can reach.
"""

import bisect
import itertools
from collections.abc import Iterator, Sequence

import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right

from trainer.backends.native.context import Context
from trainer.backends.native.cpu_attention import attend_in_blocks, is_faster_in_blocks

# Not cuDNN's, which PyTorch prefers on an H100. It builds a plan for each new length, and keeps them all.
_KERNELS_FOR_ANY_LENGTH = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
_QUERIES_UNDER_A_WINDOW = 1024  # In one block. Larger blocks compute more scores that the window hides.


class DocumentList:
    """Where each sample's documents begin. It stays on the host, and neither FSDP nor torch.compile looks inside."""

    def __init__(
        self, starts: torch.Tensor, device: torch.device, context: Context | None, window: int | None = None
    ) -> None:
        self.by_sample: list[list[int]] = [row.unique_consecutive().tolist() for row in starts]
        self.window = window

    def attend(
        self, queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, context: Context | None
    ) -> torch.Tensor:
        return attention_in_pieces(queries, keys, values, self, context)


def causal_attention(queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    """Attends within one document. With more keys than queries, the queries are those of the last positions."""
    if queries.dtype == torch.float32:
        keys, values = ungrouped_on_accelerators(queries, keys, values)
    grouped = queries.shape[1] != keys.shape[1]
    count = queries.shape[2]
    length = keys.shape[2]
    if count == length and is_faster_in_blocks(queries):
        return attend_in_blocks(queries, keys, values)
    if count == length:
        return functional.scaled_dot_product_attention(queries, keys, values, is_causal=True, enable_gqa=grouped)
    if queries.is_cuda:
        bias = causal_lower_right(1, 1)  # Given the real sizes, it would reserve an array of them on the host.
        bias.seq_len_q = count
        bias.seq_len_kv = length
        return functional.scaled_dot_product_attention(queries, keys, values, bias, enable_gqa=grouped)
    return _attend_in_band(queries, keys, values, window=length)  # Other kernels need a mask.


def _windowed_attention(
    queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, window: int | None
) -> torch.Tensor:
    """Does what `causal_attention` does, but each query sees only its last `window` keys."""
    if window is None or keys.shape[2] <= window:
        return causal_attention(queries, keys, values)
    keys, values = ungrouped_on_accelerators(queries, keys, values)
    results = []
    first_query = keys.shape[2] - queries.shape[2]
    for block in queries.split(_QUERIES_UNDER_A_WINDOW, 2):
        stop = first_query + block.shape[2]
        reached = slice(max(0, first_query - window + 1), stop)
        results.append(_attend_in_band(block, keys[:, :, reached], values[:, :, reached], window))
        first_query = stop
    return torch.cat(results, 2)


def _attend_in_band(queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, window: int) -> torch.Tensor:
    """Attends through a mask, for the queries of the last positions. Each sees its last `window` keys."""
    count = queries.shape[2]
    length = keys.shape[2]
    # With the queries reversed, each row of the mask is the first one shifted. So the mask is a view of one long row.
    row = queries.new_full([length + count - 1], -torch.inf)
    row[max(0, length - window) : length] = 0
    mask = row.as_strided((count, length), (1, 1))
    grouped = queries.shape[1] != keys.shape[1]
    return functional.scaled_dot_product_attention(queries.flip(2), keys, values, mask, enable_gqa=grouped).flip(2)


def ungrouped_on_accelerators(
    queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """Repeats each KV head for its query heads, except on a CPU.

    In torch 2.13, CUDA's one fused kernel for fp32 and for masks takes no grouped heads. The fallback keeps all scores.
    """
    copies = queries.shape[1] // keys.shape[1]
    if copies == 1 or queries.is_cpu:
        return keys, values
    return keys.repeat_interleave(copies, dim=1), values.repeat_interleave(copies, dim=1)


@torch.compiler.disable  # The pieces have new sizes in each micro-batch.
def attention_in_pieces(
    queries: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    documents: DocumentList | None,
    context: Context | None,
) -> torch.Tensor:
    """Attends within each document, and within each of this rank's spans where ranks share the sequence."""
    spans: Sequence[range] = [range(queries.shape[2])]
    if context:
        spans = context.spans()
        keys, values = context.gather_heads(keys, values)
    if documents is None:
        return _attend_by_document(queries, keys, values, [0], spans, window=None)
    samples = zip(queries.split(1), keys.split(1), values.split(1), documents.by_sample, strict=True)
    with sdpa_kernel(_KERNELS_FOR_ANY_LENGTH):
        results = [_attend_by_document(*sample, spans, documents.window) for sample in samples]
    return results[0] if len(results) == 1 else torch.cat(results)


def _attend_by_document(
    queries: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    starts: list[int],
    spans: Sequence[range],
    window: int | None,
) -> torch.Tensor:
    """`queries` are those at the positions of `spans`. `keys` and `values` are the whole sequence's."""
    results = []
    for span, of_span in zip(spans, queries.chunk(len(spans), 2), strict=True):
        for piece in _pieces(of_span, keys, values, starts, span):
            results.append(_windowed_attention(*piece, window).permute(2, 0, 1, 3))
    return torch.cat(results).permute(1, 2, 0, 3)  # In the order of memory that the model goes on with.


def _pieces(
    queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, starts: list[int], span: range
) -> Iterator[tuple[torch.Tensor, torch.Tensor, torch.Tensor]]:
    """Cuts the queries of one span at the documents, and gives each piece its document's keys and values so far."""
    first_document = bisect.bisect_right(starts, span.start) - 1
    stop_document = bisect.bisect_left(starts, span.stop)
    first_key, *cuts = starts[first_document:stop_document]
    query_pieces = _split(queries, [span.start, *cuts, span.stop])
    # No query sees the keys before the first document or after the span, so those two pieces are dropped.
    key_bounds = [0, first_key, *cuts, span.stop, keys.shape[2]]
    key_pieces = _split(keys, key_bounds)[1:-1]
    value_pieces = _split(values, key_bounds)[1:-1]
    return zip(query_pieces, key_pieces, value_pieces, strict=True)


def _split(whole: torch.Tensor, bounds: list[int]) -> Sequence[torch.Tensor]:
    """Cuts the sequence in one operation. The backward pass of each slice would fill a gradient of the whole length."""
    return whole.split([stop - start for start, stop in itertools.pairwise(bounds)], 2)
