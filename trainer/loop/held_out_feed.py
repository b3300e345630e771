"""Held-out samples for a job's ranks, from a disk or through the feed from S3."""

import functools
import itertools
from collections.abc import Iterator, Sequence

from trainer.batches import MicroBatch
from trainer.data.samples import Sample, Samples
from trainer.evaluation.micro_batches import Share, held_out_micro_batch, held_out_micro_batches
from trainer.loop.s3_feed import S3Feed, samples_in
from trainer.util.batched import batched

_TOKENS_IN_A_PARCEL = 2**19
_MOST_SAMPLES_IN_A_PARCEL = 256


def held_out_parcels(samples: Samples, share: Share, feed: S3Feed | None) -> Iterator[Iterator[MicroBatch]]:
    """Yields this rank's micro-batches, some at a time. Between those, the ranks may wait for each other on the host.

    After a stop signal, it may raise a StoppedError, and then does so on all ranks.
    """
    if not feed:
        yield held_out_micro_batches(samples, share)
        return
    micro_batches_in_a_parcel = max(1, _parcel_size(samples) // share.micro_batch_size)
    parcels = list(batched(share.indices(len(samples)), micro_batches_in_a_parcel))
    flat_parcels = [list(itertools.chain.from_iterable(parcel)) for parcel in parcels]
    for parcel, read in zip(parcels, _read(samples, flat_parcels, feed), strict=True):
        yield _micro_batches(samples, parcel, iter(read), share.micro_batch_size)


def all_samples(samples: Samples, feed: S3Feed | None) -> Iterator[Sample]:
    """Yields a source's samples on every rank. It may raise a StoppedError as `held_out_parcels` does."""
    indices = range(len(samples))
    if not feed:
        return samples.read_all(indices)
    parcels = list(batched(indices, _parcel_size(samples)))
    return itertools.chain.from_iterable(_read(samples, parcels, feed))


def _parcel_size(samples: Samples) -> int:
    return min(max(1, _TOKENS_IN_A_PARCEL // samples.seq_len), _MOST_SAMPLES_IN_A_PARCEL)


def _read(samples: Samples, parcels: Sequence[Sequence[int]], feed: S3Feed) -> Iterator[list[Sample]]:
    reads = ([functools.partial(samples.read, index) for index in parcel] for parcel in parcels)
    return map(samples_in, feed.read(reads, len(parcels), samples.seq_len))


def _micro_batches(samples: Samples, parcel: list[range], read: Iterator[Sample], rows: int) -> Iterator[MicroBatch]:
    for indices in parcel:
        yield held_out_micro_batch(samples, indices, read, rows)
