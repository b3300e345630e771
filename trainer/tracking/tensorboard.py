"""Copies the logged steps to TensorBoard's event files."""

import contextlib
import fnmatch
import time
from collections.abc import Iterable
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from trainer.metric_table import scalars
from trainer.storage.folder import LocalFolder
from trainer.util import console


class TensorBoard(contextlib.AbstractContextManager):
    """One start's event file. It holds the whole curve anew, so steps that were run twice do not show twice."""

    def __init__(self, *, files: LocalFolder, run_id: str, earlier_metrics: Iterable[dict[str, Any]]) -> None:
        """`files` is TensorBoard's folder, as the run's lease guards it."""
        self._files = files
        self._writer: RecordWriter | None = None
        try:
            self._files.delete_all(fnmatch.filter(self._files.files(), f"events.out.tfevents.*.{run_id}"))
            self._writer = RecordWriter(self._files.open_new(f"events.out.tfevents.{time.time_ns()}.{run_id}"))
            self._write(file_version="brain.Event:2")
            self._write(session_log=SessionLog(status=SessionLog.START))  # An open TensorBoard drops what it has.
        except OSError as error:
            reason = error.strerror or error
            console.warn(f"Cannot write to {files.url}: {reason}. The next start writes the curve again.")
        for record in earlier_metrics:
            self.log(record)

    def __exit__(self, *_: object) -> None:
        with contextlib.suppress(OSError):
            if self._writer:
                self._writer.close()

    def log(self, record: dict[str, Any]) -> None:
        values = [Summary.Value(tag=name, simple_value=value) for name, value in scalars(record).items()]
        with contextlib.suppress(OSError):  # A full disk must not end the run. The next start writes it all again.
            self._write(step=record["step"], summary=Summary(value=values))

    def _write(self, **fields: Any) -> None:
        if self._writer:
            self._files.require_writable()
            self._writer.write(Event(wall_time=time.time(), **fields).SerializeToString())
            self._writer.flush()
