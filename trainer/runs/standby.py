"""Keeps a run for its job while no rank 0 renews the lease, as when node 0 is being replaced.

A process that outlives node 0 cannot take the lease itself. It cannot know that rank 0 is gone, and would shut it out.
So it rewrites a second record, which fences nobody, and another job waits for both records to stand still.
"""

import contextlib
import json
import threading
import time
from collections.abc import Callable

from trainer.errors import TrainerError
from trainer.runs import lease
from trainer.storage.folder import Folder

_LAST_REQUEST_S = 2.0  # A stop does not wait longer for storage that is out. A record that stays just expires.


class Standby(contextlib.AbstractContextManager):
    """Watches the lease on the checkpoints' folder from a thread, and stands in whenever its job's record is still."""

    def __init__(self, folder: Folder, job_id: Callable[[], str], *, outlasts_release: bool = False) -> None:
        """`job_id` is asked each time, because a node learns the job's id only when it meets the others.

        `outlasts_release` is for a launcher that starts the job again after its ranks have given the lease back.
        """
        self._folder = folder
        self._job_id = job_id
        self._outlasts_release = outlasts_release
        self._job_is_owner = False
        self._last_records: tuple[bytes | None, bytes | None] = (None, None)
        self._ended = threading.Event()
        self._thread = threading.Thread(target=self._run, name="standby", daemon=True)
        self._thread.start()

    def __exit__(self, *_: object) -> None:
        self._ended.set()
        self._thread.join(_LAST_REQUEST_S)

    def _run(self) -> None:
        while not self._ended.wait(lease.RENEW_EVERY_S):
            with contextlib.suppress(OSError, TrainerError):  # An outage shows when a save fails.
                self._stand_in()
        with contextlib.suppress(OSError, TrainerError):
            if self._is_ours(self._folder.read(lease.STANDBY)):
                self._folder.delete(lease.STANDBY)

    def _stand_in(self) -> None:
        owner = self._folder.read(lease.OWNER)
        if owner is not None or not self._outlasts_release:
            self._job_is_owner = self._is_ours(owner)
        if not self._job_is_owner:
            return
        standby = self._folder.read(lease.STANDBY)
        # The record is there from the start, so that no job slips in between rank 0's end and the first renewal here.
        # After that, of many nodes only one writes: the others find that a record has changed.
        if not self._is_ours(standby) or (owner, standby) == self._last_records:
            record = {"job": self._job_id(), "renewed_at": time.time()} | lease.this_process()
            standby = json.dumps(record).encode()
            self._folder.write(lease.STANDBY, standby, durable=False)
        self._last_records = (owner, standby)

    def _is_ours(self, record: bytes | None) -> bool:
        return lease.job_of(record) == self._job_id()
