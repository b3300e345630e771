"""Finds padding that no mask covers, in a sample of an Arrow set's rows."""

import collections
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from trainer.formats.token_part import TokenPart

_SHORTEST_RUN = 4  # This many equal ids at the edge of a row look like padding.
_BATCHES_SAMPLED = 64
_TOKENS_SAMPLED = 2**21
_SMALLEST_SHARE = 0.01


@dataclass(frozen=True)
class Padding:
    """An id that fills the edges of rows, and counts in the loss there."""

    token_id: int
    share: float  # Of the ids that count in the loss.
    is_plain: bool  # Otherwise it may be text, such as indented code that was cut into rows.


def find_padding(batches: Sequence[TokenPart]) -> Padding | None:
    """Returns the id that fills the edges of the rows, if one does.

    Text that repeats an id does so anywhere in a row. So runs that keep to the edges are plainly padding.
    """
    at_edges = collections.Counter[int]()
    inside = collections.Counter[int]()
    edge_tokens = collections.Counter[int]()
    rows = 0
    counted_tokens = 0
    for ids, counted in _sampled_rows(batches):
        rows += 1
        counted_tokens += int(counted.sum())
        for start, stop in _runs(ids):
            length = int(counted[start:stop].sum())
            if length < _SHORTEST_RUN:
                continue
            if start == 0 or stop == len(ids):
                at_edges[int(ids[start])] += 1
                edge_tokens[int(ids[start])] += length
            else:
                inside[int(ids[start])] += 1
    if not edge_tokens:
        return None
    token_id, tokens = edge_tokens.most_common(1)[0]
    if at_edges[token_id] < _SMALLEST_SHARE * rows:
        return None
    share = tokens / counted_tokens
    keeps_to_edges = at_edges[token_id] > max(1, inside[token_id])  # One row may only hold what remained of the text.
    return Padding(token_id, share, is_plain=keeps_to_edges and share >= _SMALLEST_SHARE)


def _sampled_rows(batches: Sequence[TokenPart]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yields the first rows of evenly spaced batches: their ids, and whether each counts in the loss."""
    picked = batches[:: len(batches) // _BATCHES_SAMPLED + 1]
    for batch in picked:
        tokens_per_batch = _TOKENS_SAMPLED // len(picked)
        if not batch.length:
            continue
        bounds = np.unique(np.append(batch.starts(0, batch.length), batch.length))
        rows_that_fit = int(np.searchsorted(bounds, tokens_per_batch, "right")) - 1
        rows = max(1, rows_that_fit)
        stop = min(int(bounds[rows]), _TOKENS_SAMPLED)
        cuts = bounds[1:rows]
        ids = np.split(batch.read(0, stop), cuts)
        counted = np.split(batch.counted(0, stop), cuts)
        yield from zip(ids, counted, strict=True)


def _runs(ids: np.ndarray) -> Iterator[tuple[int, int]]:
    """Yields the start and the stop of each long run of one id."""
    changes = np.flatnonzero(ids[1:] != ids[:-1]) + 1
    bounds = np.concatenate([[0], changes, [len(ids)]])
    for run in np.flatnonzero(np.diff(bounds) >= _SHORTEST_RUN):
        yield int(bounds[run]), int(bounds[run + 1])
