"""What a sweep knows of one run beyond the run's own files.

The record lies in the run's checkpoint.dir, the one place that all nodes see and that outlasts a job. So whoever
deletes a run deletes its record too, and the sweep begins that run anew.
"""

import json
from dataclasses import asdict, dataclass
from enum import StrEnum
from typing import Any

from entrypoint.sweep.result import Result
from trainer.errors import InputError
from trainer.metric_table import Record
from trainer.storage.folder import open_folder

RECORD_FILE = "sweep-run.json"


class State(StrEnum):
    WAITING = "waiting"
    RUNNING = "running"
    STOPPED = "stopped"
    FAILED = "failed"  # For a reason that does not lie in its settings.
    FINISHED = "finished"
    DIVERGED = "diverged"
    OUT_OF_MEMORY = "out of memory"
    CHANGED = "changed"  # `trainer train` has continued it with other settings, before it had a result.


@dataclass(frozen=True, kw_only=True)
class RunRecord:
    given: dict[str, Any]  # The deciding settings as the sweep gave them, some of them `auto`.
    initial_checkpoint: str | None = None  # Such as step-00000012, if model.init_from names a run.
    seconds: float = 0.0  # From the launch to the end, over all jobs that have ended in good order.
    # The rest is from the end of the last job. A job that is under way, or was killed, has left none of it.
    ending: State | None = None
    message: str = ""
    settled: dict[str, Any] | None = None  # The deciding settings as the run has saved them.
    late_evaluation: Record | None = None  # From `trainer eval`, if a stop has dropped the run's own last one.
    result: Result | None = None  # It outlasts the run's checkpoints, and any further training of the run.

    @classmethod
    def read(cls, checkpoint_dir: str) -> "RunRecord | None":
        folder = open_folder(checkpoint_dir)
        content = folder.read(RECORD_FILE)
        if content is None:
            return None
        try:
            fields = json.loads(content)
            ending = State(fields["ending"]) if fields["ending"] else None
            result = Result.from_json(fields["result"]) if fields.get("result") else None
            return cls(**fields | {"ending": ending, "result": result})
        except (ValueError, KeyError, TypeError) as error:
            raise InputError(f"{folder.path_of(RECORD_FILE)} is damaged. Delete that run's folders.") from error

    def write(self, checkpoint_dir: str) -> None:
        open_folder(checkpoint_dir).write(RECORD_FILE, json.dumps(asdict(self), indent=2).encode() + b"\n")
