"""Held-out samples for a job's ranks, from a disk or through the feed from S3."""

import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from trainer.batches import MicroBatch
from trainer.data.samples import Sample, Samples
from trainer.errors import InputError
from trainer.evaluation.micro_batches import Share, held_out_micro_batch
from trainer.loop.s3_feed import Parcel, S3Feed
from trainer.util.batched import batched

_TOKENS_IN_A_PARCEL = 2**19
_MOST_SAMPLES_IN_A_PARCEL = 256


@dataclass
class HeldOutFeed:
    """Gives this rank its micro-batches for an evaluation.

    Blank samples stand in for those that cannot be read, so that this rank stays in step with the others until they
    have all learnt of its `error`.
    """

    s3_feed: S3Feed | None
    error: InputError | OSError | None = None

    def parcels(self, samples: Samples, share: Share) -> Iterator[Iterator[MicroBatch]]:
        """Yields the micro-batches, some at a time. Between those, the ranks may wait for each other on the host.

        After a stop signal, it may raise a StoppedError, and then does so on all ranks.
        """
        size = share.micro_batch_size
        micro_batches = list(share.indices(len(samples)))
        if not self.s3_feed:
            read = samples.read_all(itertools.chain.from_iterable(micro_batches))
            yield self._micro_batches(samples, micro_batches, read, size)
            return
        parcels = list(batched(micro_batches, max(1, _parcel_size(samples) // size)))
        flat_parcels = [list(itertools.chain.from_iterable(parcel)) for parcel in parcels]
        for parcel, outcome in zip(parcels, _read(samples, flat_parcels, self.s3_feed), strict=True):
            yield self._micro_batches(samples, parcel, _each_in([outcome]), size)

    def _micro_batches(
        self, samples: Samples, parcel: list[range], read: Iterator[Sample], size: int
    ) -> Iterator[MicroBatch]:
        read_or_blank = self._or_blank(read, samples.seq_len)
        for indices in parcel:
            yield held_out_micro_batch(samples, indices, read_or_blank, size)

    def _or_blank(self, read: Iterator[Sample], seq_len: int) -> Iterator[Sample]:
        try:
            yield from read
        except (InputError, OSError) as error:
            self.error = self.error or error
            yield from itertools.repeat(Sample.of_zeros(seq_len, masked=False))


def all_samples(samples: Samples, feed: S3Feed | None) -> Iterator[Sample]:
    """Yields a source's samples on every rank. After a stop signal, it may raise a StoppedError on all ranks."""
    indices = range(len(samples))
    if not feed:
        return samples.read_all(indices)
    parcels = list(batched(indices, _parcel_size(samples)))
    return _each_in(_read(samples, parcels, feed))


def _parcel_size(samples: Samples) -> int:
    return min(max(1, _TOKENS_IN_A_PARCEL // samples.seq_len), _MOST_SAMPLES_IN_A_PARCEL)


def _read(samples: Samples, parcels: Sequence[Sequence[int]], feed: S3Feed) -> Iterator[Parcel]:
    reads = ([functools.partial(samples.read, index) for index in parcel] for parcel in parcels)
    return feed.read(reads, len(parcels), samples.seq_len)


def _each_in(parcels: Iterable[Parcel]) -> Iterator[Sample]:
    """Yields the samples, and raises a parcel's error when its turn comes."""
    for parcel in parcels:
        if isinstance(parcel, Exception):
            raise parcel
        yield from parcel
