"""Decisions to go back to an earlier checkpoint. Each is a file beside the checkpoints, so it outlives any process.

Writing that file is the whole decision. A checkpoint counts the rollbacks before it, so a start can tell which it has
yet to carry out, and which checkpoints they have retired.
"""

import json
import re
from dataclasses import asdict, dataclass
from typing import Any

from trainer.data.segments import Segment
from trainer.errors import InputError
from trainer.storage.folder import Folder

PREFIX = "rollback-"
_RECORD = re.compile(rf"{PREFIX}(\d+)\.json")


@dataclass(frozen=True)
class Rollback:
    """One decision to go back. The fields are the keys of the stored JSON."""

    number: int  # Counted from 1.
    to_step: int
    skip_steps: int  # The data of this many steps after `to_step` is passed over.
    from_step: int  # How far the run had come.
    automatic: bool = False
    ceiling: tuple[str, float] | None = None  # `SpikeWatch.ceiling`, which the checkpoint may be too early to have.
    history: tuple[Segment, ...] = ()  # What the steps up to `from_step` read, as far as that was stored.

    @classmethod
    def from_json(cls, content: dict[str, Any]) -> "Rollback":
        ceiling = content.get("ceiling")
        return cls(
            number=int(content["number"]),
            to_step=int(content["to_step"]),
            skip_steps=int(content["skip_steps"]),
            from_step=int(content["from_step"]),
            automatic=bool(content.get("automatic")),
            ceiling=(str(ceiling[0]), float(ceiling[1])) if ceiling else None,
            history=tuple(Segment.from_json(segment) for segment in content.get("history", ())),
        )

    def summary(self) -> dict[str, Any]:
        """Returns the fields that the run's events show."""
        return {name: value for name, value in vars(self).items() if name != "history"}

    @property
    def file(self) -> str:
        return f"{PREFIX}{self.number}.json"

    def write(self, root: Folder) -> None:
        root.write(self.file, json.dumps(asdict(self)).encode() + b"\n")

    def has_begun(self, root: Folder) -> bool:
        """Whether a start has acted on it. Until then, it can be taken back."""
        return f"{PREFIX}{self.number}.begun" in root.files()

    def mark_begun(self, root: Folder) -> None:
        if not self.has_begun(root):
            root.write(f"{PREFIX}{self.number}.begun", b"")


def read_rollbacks(root: Folder) -> list[Rollback]:
    """Returns the rollbacks of the run whose checkpoints lie here, oldest first."""
    rollbacks = []
    for name in filter(_RECORD.fullmatch, root.files()):
        try:
            rollbacks.append(Rollback.from_json(json.loads(root.read(name) or b"")))
        except (ValueError, TypeError, LookupError, AttributeError) as error:
            raise InputError(f"{root}/{name} is not the record of a rollback. Restore it, or move it away.") from error
    return sorted(rollbacks, key=lambda rollback: rollback.number)
