"""Lets a restart wait for the data in S3, as the training before it would have."""

import time
from collections.abc import Callable
from typing import TypeVar

from trainer.errors import StoppedError
from trainer.job import Job
from trainer.loop.rank_state import Rank
from trainer.storage.s3_errors import UnavailableError
from trainer.util import console

T = TypeVar("T")

_PAUSE_S = 1


def waiting_out_an_outage(work: Callable[[], T], job: Job, rank: Rank) -> T:
    """Repeats work on the data until S3 answers. The work must fail on all ranks or on none.

    Before the job has trained, a wrong address is the likelier cause, and only its restarts try again.
    """
    while True:
        try:
            return work()
        except UnavailableError as error:
            if not job.attempts.has_trained:
                raise
            console.warn(f"{error}. The run goes on when S3 answers, and can be stopped meanwhile.")
        rank.link.beat()
        if rank.any_has_a_stop_signal():
            raise StoppedError
        time.sleep(_PAUSE_S)
