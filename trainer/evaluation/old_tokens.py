"""Held-out data as the base model would have it: each new token is written as its old pieces."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np

from trainer.batches import MicroBatch
from trainer.data.samples import PackedSamples, Sample, Samples
from trainer.evaluation.micro_batches import BlankRows, Share, parts_of
from trainer.model.ops import IGNORED
from trainer.util.batched import batched

# The fields of one token in a stretch. `part` is its slot, and `begins` says whether it begins a document.
_TOKEN = np.dtype([("id", np.int64), ("counts", bool), ("part", np.int64), ("begins", bool)])


def old_token_micro_batches(
    samples: Samples, read: Iterable[Sample], pieces: Mapping[int, Sequence[int]], share: Share
) -> Iterator[MicroBatch]:
    """Yields the same text as `held_out_micro_batches` does, with the same text in each slot, in samples as long.

    `read` gives all of the `samples`, in order.
    """
    for of_all_ranks in batched(_windows(samples, read, pieces), share.dp * share.micro_batch_size):
        first = share.dp_rank * share.micro_batch_size
        rows = BlankRows(share.micro_batch_size, samples.seq_len)
        for row, window in enumerate(of_all_ranks[first : first + share.micro_batch_size]):
            inputs = window[:-1]
            labels = window[1:]
            length = len(inputs)
            rows.tokens[row, :length] = inputs["id"]
            rows.labels[row, :length] = np.where(labels["counts"], labels["id"], IGNORED)
            rows.slots[row, :length] = labels["part"]
            rows.starts[row, :length] = np.maximum.accumulate(inputs["begins"] * np.arange(length))
            rows.starts[row, length:] = length  # The padding is a document of its own.
        yield rows.micro_batch(masked=samples.keeps_documents_apart)


def _windows(samples: Samples, read: Iterable[Sample], pieces: Mapping[int, Sequence[int]]) -> Iterator[np.ndarray]:
    """Yields stretches of up to seq_len + 1 old tokens. Text runs on from sample to sample, and packs do not."""
    seq_len = samples.seq_len
    is_packed = isinstance(samples, PackedSamples)
    pending = np.empty(0, _TOKEN)
    for index, sample in enumerate(read):
        tokens = _tokens_of(sample, parts_of(samples, index))
        if len(pending):  # It ends with this sample's first token.
            pending["begins"][-1] |= tokens["begins"][0]
            tokens = tokens[1:]
        pending = np.concatenate([pending, _as_pieces(tokens, pieces)])
        while len(pending) > seq_len + 1:
            cut = _cut(pending, seq_len) if is_packed else seq_len
            yield pending[: cut + 1]
            pending = pending[cut:]
        if is_packed or index + 1 == len(samples):
            if pending["counts"][1:].any():
                yield pending
            pending = np.empty(0, _TOKEN)


def _cut(pack: np.ndarray, seq_len: int) -> int:
    """Returns where the next window begins: with the example that does not fit, unless that is too long for any."""
    starts = np.flatnonzero(pack["begins"][1 : seq_len + 1]) + 1
    return int(starts[-1]) if len(starts) else seq_len


def _tokens_of(sample: Sample, slots: np.ndarray) -> np.ndarray:
    """Returns a sample's seq_len + 1 tokens. The first is no label."""
    tokens = np.zeros(len(sample.ids), _TOKEN)
    tokens["id"] = sample.ids
    tokens["counts"][1:] = sample.counted[1:]
    tokens["part"][1:] = slots
    if sample.starts is not None:
        tokens["begins"][:-1] = np.diff(sample.starts, prepend=0) > 0
    return tokens


def _as_pieces(tokens: np.ndarray, pieces: Mapping[int, Sequence[int]]) -> np.ndarray:
    of_each = [pieces.get(index, [index]) for index in tokens["id"].tolist()]
    lengths = np.array([len(each) for each in of_each])
    old = np.repeat(tokens, lengths)
    old["id"] = [piece for each in of_each for piece in each]
    is_first_piece = np.diff(np.repeat(np.arange(len(tokens)), lengths), prepend=-1) > 0
    old["begins"] &= is_first_piece
    return old
