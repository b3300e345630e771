"""The checkpoint that a branch has begun from."""

from collections.abc import Callable
from dataclasses import dataclass

from trainer.checkpoint import readers
from trainer.checkpoint.manifest import MANIFEST
from trainer.storage.folder import Folder, open_folder


@dataclass
class ParentCheckpoint:
    """Rank 0 keeps it from being pruned until the branch has a checkpoint of its own to go back to.

    In a run that is no branch, and on other ranks, it holds nothing.
    """

    branch_checkpoints: str  # The branch's `checkpoint.dir`.
    _url: str | None = None
    _let_go: Callable[[], None] | None = None

    def hold(self, folder: Folder) -> None:
        if not self._let_go:
            self._url = folder.url
            self._let_go = readers.hold_for_a_branch(folder, self.branch_checkpoints)

    def release(self) -> None:
        if self._let_go:
            self._let_go()
            self._let_go = None

    def is_gone(self) -> bool:
        """Whether it has been removed all the same. A branch that cannot write to its folder cannot hold it."""
        return self._url is not None and MANIFEST not in open_folder(self._url).files()
