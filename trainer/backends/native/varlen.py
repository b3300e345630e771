"""The document mask on CUDA: one call of FlashAttention for all documents of a micro-batch.

Unlike a loop over the documents, that is one operation to torch.compile, so a block stays one graph.
"""

import bisect
import importlib
import importlib.util
import inspect
import itertools
from collections.abc import Sequence

import torch

from trainer.backends.native.context import Context

_MODULE = "torch.nn.attention.varlen"  # It came in torch 2.10.
_varlen_attn = importlib.import_module(_MODULE).varlen_attn if importlib.util.find_spec(_MODULE) else None
_ARGUMENTS = inspect.signature(_varlen_attn).parameters if _varlen_attn else {}
IS_INSTALLED = "window_size" in _ARGUMENTS  # From torch 2.11.
# torch 2.11 takes grouped heads without being asked.
_GROUPED_HEADS = {"enable_gqa": True} if "enable_gqa" in _ARGUMENTS else {}
_ALL_KEYS = -1


def can_run(device: torch.device, dtype: torch.dtype, head_dim: int) -> bool:
    """Whether this PyTorch has the call, and FlashAttention takes this GPU, type and head size."""
    if not IS_INSTALLED or device.type != "cuda" or torch.version.hip:
        return False
    # Some GPUs take a head size only for inference, so the example needs a gradient.
    heads = torch.empty(1, 1, 8, head_dim, device=device, dtype=dtype, requires_grad=True)
    example = torch.backends.cuda.SDPAParams(heads, heads, heads, None, 0.0, True, False)
    return torch.backends.cuda.can_use_flash_attention(example)


class DocumentOffsets:
    """A micro-batch as one row of sequences. Each is a document, or its part within one of this rank's spans."""

    def __init__(
        self, starts: torch.Tensor, device: torch.device, context: Context | None, window: int | None = None
    ) -> None:
        # How many keys a query sees before its own, and after it. A sequence's queries are those of its last keys.
        self.window_size = (window - 1 if window else _ALL_KEYS, 0)
        length = starts.shape[1]
        spans = context.spans() if context else [range(length)]
        query_counts: list[int] = []
        key_rows: list[range] = []  # Among the tokens of all samples, in a row.
        for number, row in enumerate(starts):
            sample_start = number * length
            for queries, keys in _sequences(row.unique_consecutive().tolist(), spans):
                query_counts.append(len(queries))
                key_rows.append(range(sample_start + keys.start, sample_start + keys.stop))
        key_counts = [len(rows) for rows in key_rows]

        self.query_offsets = _of_any_length(_offsets(query_counts), device)
        self.key_offsets = _of_any_length(_offsets(key_counts), device)
        # The kernel's grid covers the longest sequence. As an array's length, that may change with no new graph.
        self.longest = _of_any_length(torch.zeros(max(2, *key_counts), dtype=torch.bool), device)
        # Where ranks share the sequence, a key may serve both of this rank's spans, or neither.
        self.key_rows = None
        if context:
            rows = torch.cat([torch.arange(rows.start, rows.stop) for rows in key_rows])
            self.key_rows = _of_any_length(rows, device)

    def attend(
        self, queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, context: Context | None
    ) -> torch.Tensor:
        assert _varlen_attn
        if context:
            keys, values = context.gather_heads(keys, values)
        samples = len(queries)
        queries, keys, values = (part.transpose(1, 2).flatten(0, 1) for part in (queries, keys, values))
        if self.key_rows is not None:
            keys = keys.index_select(0, self.key_rows)
            values = values.index_select(0, self.key_rows)
        longest = self.longest.shape[0]
        attended = _varlen_attn(
            queries,
            keys,
            values,
            cu_seq_q=self.query_offsets,
            cu_seq_k=self.key_offsets,
            max_q=longest,
            max_k=longest,
            window_size=self.window_size,
            **_GROUPED_HEADS,
        )
        return attended.unflatten(0, (samples, -1)).transpose(1, 2)


def _sequences(starts: list[int], spans: Sequence[range]) -> list[tuple[range, range]]:
    """Cuts the spans at the documents. Returns the positions of each piece's queries, and of the keys that they see."""
    sequences = []
    for span in spans:
        cuts = [start for start in starts if span.start < start < span.stop]
        for first, stop in itertools.pairwise([span.start, *cuts, span.stop]):
            document_start = starts[bisect.bisect_right(starts, first) - 1]
            sequences.append((range(first, stop), range(document_start, stop)))
    return sequences


def _offsets(counts: list[int]) -> torch.Tensor:
    return torch.tensor([0, *itertools.accumulate(counts)], dtype=torch.int32)


def _of_any_length(values: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Moves an array to the device, and tells torch.compile that its length differs between micro-batches.

    Padding to one length would not do: the kernel launches work and reserves memory for each empty sequence.
    """
    if device.type == "cuda":
        values = values.pin_memory()  # The host then need not wait for the copy.
    moved = values.to(device, non_blocking=True)
    torch._dynamo.maybe_mark_dynamic(moved, 0)
    return moved
