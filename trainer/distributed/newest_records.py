"""Passes the newest logged records from rank 0 to another process of its node, which reads at its own pace."""

import contextlib
import json
import time

from trainer.metric_table import Record, is_evaluation
from trainer.storage.folder import LocalFolder

_STEP = "step.json"
_EVALUATION = "evaluation.json"


class NewestRecords:
    """A scratch folder with two records: the newest with an evaluation, and the newest without one.

    So the writer never waits, the folder does not grow, and a slow reader misses steps rather than evaluations.
    """

    def __init__(self, path: str) -> None:
        self._folder = LocalFolder(path)
        self._taken_up_to_ns = 0

    def write(self, record: Record) -> None:
        """Replaces the record of the same kind. A full disk drops it, since metrics.jsonl is the run's record."""
        name = _EVALUATION if is_evaluation(record) else _STEP
        # The time gives the order, because a rollback makes the steps go back.
        entry = {"written_ns": time.monotonic_ns(), "record": record}
        with contextlib.suppress(OSError):
            self._folder.write(name, json.dumps(entry).encode(), durable=False)

    def take(self) -> list[Record]:
        """Returns the records that are new since the last call, in the order in which they were written."""
        entries = []
        # In the other order, an evaluation and a step that came between the two reads would lose the evaluation.
        for name in (_STEP, _EVALUATION):
            with contextlib.suppress(OSError):
                content = self._folder.read(name)
                if content:
                    entries.append(json.loads(content))
        new = [entry for entry in entries if entry["written_ns"] > self._taken_up_to_ns]
        new.sort(key=lambda entry: entry["written_ns"])
        if new:
            self._taken_up_to_ns = new[-1]["written_ns"]
        return [entry["record"] for entry in new]
