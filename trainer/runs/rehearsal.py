"""What the rehearsals on a file system and on S3 share.

A rehearsal does once what a run will do to its storage, so that what cannot work is known before the start. It has a
scratch folder and a lease of its own, and so disturbs neither other nodes nor a living run.
"""

import re
import time
import uuid
from enum import Enum, auto

from trainer.storage.folder import Folder

STEP = "step-00000000"  # The fences know a checkpoint's files by their names.
_SCRATCH = re.compile(r"\.rehearsal-(\d+)-[0-9a-f]+")
_ABANDONED_AFTER_S = 3600  # A rehearsal takes seconds. The rest allows for clocks that differ.


class Harm(Enum):
    """What it means for a run that an operation fails."""

    CANNOT_SAVE = auto()
    UNSAFE = auto()  # It can save. But it cannot prune, or a second job could take its folder.
    MINOR = auto()


class RehearsalError(Exception):
    """The storage lacks an operation, and waiting will not change that. The text goes after the folder's name."""

    def __init__(self, text: str, harm: Harm) -> None:
        super().__init__(text)
        self.harm = harm


def new_scratch_name() -> str:
    return f".rehearsal-{int(time.time())}-{uuid.uuid4().hex}"


def abandoned_scratch_names(folder: Folder) -> list[str]:
    """Lists the scratch folders of rehearsals that a kill or an outage has cut off."""
    matches = filter(None, map(_SCRATCH.fullmatch, folder.folders()))
    return [match[0] for match in matches if time.time() - int(match[1]) > _ABANDONED_AFTER_S]
