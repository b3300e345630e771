"""Sends the run's logged metrics to `ray.train.report`.

In Ray 2.61, `report` is a barrier over all workers, and then waits for Ray's controller, which takes one report every
2 s. So each worker reports from a thread of its own, for which neither the ranks nor their supervisor ever wait.
Only node 0 has the records. It announces each on the switchboard, and the barrier keeps it from announcing the next
before all workers have seen that one.
"""

import contextlib
import itertools
import logging
import shutil
import threading
import time
from collections.abc import Iterator
from typing import Any

import ray
import ray.train

from entrypoint.launch.ray.switchboard import Announcement
from entrypoint.launch.stopping import StopRequest, make_scratch
from trainer.distributed.newest_records import NewestRecords
from trainer.metric_table import Record
from trainer.util import console

_POLL_S = 0.5
_PAUSE_S = 2.5  # After each report. Ray ends no worker that has reports in its queue, so none must pile up there.
_LAST_REPORTS_S = 15


class MetricsReporter(contextlib.AbstractContextManager):
    """One worker's part in the reports. It reports nothing more once a stop is wanted."""

    def __init__(self, switchboard: Any, node_rank: int, stop: StopRequest) -> None:
        self.records_dir = make_scratch("trainer-records-")  # Rank 0 writes here.
        self._switchboard = switchboard
        self._node_rank = node_rank
        self._stop = stop
        self._run_is_done = threading.Event()
        self._closed = False
        _keep_reports_off_the_console(node_rank)
        self._thread = threading.Thread(target=self._report_all, name="Ray Train reports", daemon=True)
        self._thread.start()

    def __exit__(self, *_: object) -> None:
        self._closed = True
        shutil.rmtree(self.records_dir, ignore_errors=True)

    def finish(self) -> None:
        """Gives a finished run's last records a short time to reach Ray. A stop ends that wait."""
        self._run_is_done.set()
        deadline = time.monotonic() + _LAST_REPORTS_S
        while self._thread.is_alive() and not self._stop and time.monotonic() < deadline:
            self._thread.join(0.1)

    @property
    def _is_wanted(self) -> bool:
        return not self._closed and self._stop.reason is None

    def _report_all(self) -> None:
        records = self._announced_records() if self._node_rank else self._own_records()
        try:
            for record in records:
                ray.train.report(record)
        except ray.exceptions.RayError:
            pass  # A node is lost or the workers are ending, and the driver deals with both.
        except Exception as error:
            if self._is_wanted:
                console.warn(f"Ray Train is sent no more metrics, but the run goes on: {error}")

    def _own_records(self) -> Iterator[Record]:
        """Yields rank 0's newest records, each after it has been announced to the other nodes."""
        newest = NewestRecords(self.records_dir)
        numbers = itertools.count(1)
        is_last_round = False
        while self._is_wanted and not is_last_round:
            is_last_round = self._run_is_done.wait(_POLL_S)
            for record in newest.take():
                if not self._is_wanted:
                    break
                self._announce(Announcement(next(numbers), record))
                yield record
                self._run_is_done.wait(_PAUSE_S)
        self._announce(Announcement(next(numbers), None))

    def _announce(self, announcement: Announcement) -> None:
        ray.get(self._switchboard.announce.remote(announcement))

    def _announced_records(self) -> Iterator[Record]:
        """Yields each record that node 0 announces."""
        last_number = 0
        while self._is_wanted:
            announcement = ray.get(self._switchboard.announcement.remote())
            if announcement is None or announcement.number == last_number:
                time.sleep(_POLL_S)
                continue
            if announcement.record is None:
                return
            last_number = announcement.number
            yield announcement.record


def _keep_reports_off_the_console(node_rank: int) -> None:
    """Ray Train logs each report on each node. Node 0's go only into its worker's log file, and the others' nowhere."""
    for handler in logging.getLogger("ray.train").handlers:
        if node_rank or handler.name == "console":
            handler.addFilter(lambda record: not record.getMessage().startswith("Reporting training result"))
