"""Keeps a checkpoint from being pruned while another process reads it.

A reader writes a note into the checkpoint, and then looks for the mark of a removal. Pruning writes that mark, and then
looks for notes. So at least one of the two sees the other.
"""

import contextlib
import hashlib
import json
import threading
import time
import uuid
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from trainer.runs.lease import seems_alive, this_process
from trainer.storage.folder import Folder, open_folder

NOTE = ".reader-"
_RENEW_EVERY_S = 60
_EXPIRY_S = 600  # For a reader that was killed on another host. It allows for clocks that differ.
_BRANCH_EXPIRY_S = 24 * 3600  # For a branch that was killed. It allows for the wait until the next start.


@contextlib.contextmanager
def holding(folder: Folder) -> Iterator[None]:
    """Holds a checkpoint within the block. A reader that cannot write goes without."""
    let_go = _keep_a_note(folder, NOTE + uuid.uuid4().hex, this_process())
    try:
        yield
    finally:
        let_go()


def hold_for_a_branch(parent: Folder, branch_checkpoints: str) -> Callable[[], None]:
    """Holds a parent's checkpoint until the function that is returned is called.

    The hold outlasts the process, because a branch that crashes before its first save needs the checkpoint again. Each
    start of the branch writes the same note.
    """
    name = NOTE + hashlib.sha256(branch_checkpoints.encode()).hexdigest()[:32]
    return _keep_a_note(parent, name, {"branch": branch_checkpoints})


def _keep_a_note(folder: Folder, name: str, reader: dict[str, Any]) -> Callable[[], None]:
    """Writes a note, and renews it until the function that is returned is called."""
    notes = open_folder(folder.url)
    done = threading.Event()

    def write() -> None:
        with contextlib.suppress(OSError):
            if not done.is_set() and notes.files():
                notes.write(name, json.dumps(reader | {"renewed_at": time.time()}).encode(), durable=False)

    def keep_renewing() -> None:
        while not done.wait(_RENEW_EVERY_S):
            write()

    def let_go() -> None:
        done.set()
        with contextlib.suppress(OSError):
            notes.delete(name)

    write()
    threading.Thread(target=keep_renewing, name="checkpoint reader", daemon=True).start()
    return let_go


def is_being_read(folder: Folder, names: Iterable[str]) -> bool:
    """Whether one of these files of a checkpoint is the note of a living reader."""
    for name in names:
        with contextlib.suppress(ValueError):
            if name.startswith(NOTE) and _is_current(json.loads(folder.read(name) or b"")):
                return True
    return False


def _is_current(note: dict[str, Any]) -> bool:
    if "branch" in note:
        return time.time() - note["renewed_at"] < _BRANCH_EXPIRY_S
    return seems_alive(note, _EXPIRY_S)
