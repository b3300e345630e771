"""Reads samples from S3 before they are needed, and goes on trying through an outage."""

import collections
import contextlib
import functools
import threading
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, wait

from trainer.data.samples import READER_THREADS, Sample
from trainer.storage.s3_errors import UnavailableError
from trainer.util.background import BackgroundPool

Read = Callable[[], Sample]

_TOKENS_AHEAD = 2**21  # At 250,000 tokens a second, they last 8 s.
_MOST_SAMPLES_AHEAD = 1024
_FEWEST_PARCELS_AHEAD = 2
_PAUSE_S = 0.5  # After a request has used up its own attempts.


class ReadAhead(contextlib.AbstractContextManager):
    """Reads parcels in their order. A parcel is the samples that are needed at once, such as a rank's share of a step.

    Leaving its `with` block waits for no request.
    """

    def __init__(self, parcels: Iterable[Sequence[Read]], seq_len: int) -> None:
        self.outage = ""  # Why the last read has failed. It is empty while reads succeed.
        self._parcels = iter(parcels)
        self._samples_ahead = min(_TOKENS_AHEAD // seq_len, _MOST_SAMPLES_AHEAD)
        self._pool = BackgroundPool(READER_THREADS)
        self._begun: collections.deque[list[Future[Sample]]] = collections.deque()
        self._closed = threading.Event()
        self._begin_more()

    def __exit__(self, *_: object) -> None:
        self._closed.set()
        self._pool.close()

    def is_ready(self, within_s: float = 0) -> bool:
        """Whether `take` would return at once."""
        _, unfinished = wait(self._begun[0], within_s)
        return not unfinished

    def take(self) -> list[Sample]:
        """Returns the next parcel, or raises the error of one of its samples."""
        parcel = self._begun.popleft()
        self._begin_more()
        return [sample.result() for sample in parcel]

    def _begin_more(self) -> None:
        samples_begun = sum(map(len, self._begun))
        while len(self._begun) < _FEWEST_PARCELS_AHEAD or samples_begun < self._samples_ahead:
            parcel = next(self._parcels, None)
            if parcel is None:
                return
            self._begun.append([self._pool.submit(functools.partial(self._persist, read)) for read in parcel])
            samples_begun += len(parcel)

    def _persist(self, read: Read) -> Sample:
        while True:
            try:
                sample = read()
            except UnavailableError as error:
                self.outage = str(error)
                if self._closed.wait(_PAUSE_S):
                    raise
            else:
                self.outage = ""
                return sample
