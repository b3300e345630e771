"""Decides when old checkpoints go, and removes them in the background.

Weights can be ruined and still finite. So a checkpoint pushes out an older one only once it is proven: once the run has
made a healthy step from it. A healthy step has a sane loss that is not part of a rise.
"""

import threading
from collections.abc import Callable, Collection
from dataclasses import dataclass

from trainer.checkpoint.store import CheckpointStore
from trainer.config.schema import CheckpointConfig
from trainer.errors import TrainerError
from trainer.util import console


@dataclass
class Pruner:
    """Removes old checkpoints from a thread. Only rank 0 starts it."""

    store: CheckpointStore
    settings: CheckpointConfig
    damaged: Collection[int]
    start_step: int  # The step after which this start began.
    spared: int | None = None  # The step just before a rise of the loss. No healthy step has proven its checkpoint.
    _done_for: tuple[int, int | None] | None = None
    _thread: threading.Thread | None = None
    # A stop does not wait for pruning. The thread then fails once the lease is released, which deserves no warning.
    _left_behind: bool = False

    def start(self, newest: int, proven: int | None) -> None:
        """Prunes, unless that is done or under way. Checkpoints up to step `proven` are proven; None: not known yet."""
        if proven is not None:
            proven = min(proven, newest)
        state = (newest, proven)
        if state != self._done_for and not self._busy:
            self._done_for = state
            self._thread = threading.Thread(target=self._prune, args=state, name="pruner", daemon=True)
            self._thread.start()

    def finish(self, newest: int, proven: int | None, hurry: Callable[[], bool]) -> None:
        """Prunes and waits for it, but only until `hurry` is true."""
        self.wait(hurry)
        if not hurry():
            self._done_for = None  # The last time may have failed, or spared a checkpoint that was being read.
            self.start(newest, proven)
            self.wait(hurry)
        self._left_behind = hurry()

    @property
    def _busy(self) -> bool:
        return bool(self._thread and self._thread.is_alive())

    def wait(self, hurry: Callable[[], bool] = lambda: False) -> None:
        while self._thread and self._busy and not hurry():
            self._thread.join(0.05)

    def _prune(self, newest: int, proven: int | None) -> None:
        # Until one is proven, any of the checkpoints of earlier starts may be the last good one.
        only_after = self.start_step if proven is None else -1
        try:
            self.store.prune(
                newest,
                self.settings.keep,
                self.damaged,
                proven,
                only_after=only_after,
                spared=self.spared,
                keep_best=self.settings.keep_best,
            )
        except (OSError, TrainerError) as error:
            if not self._left_behind:
                console.warn(f"Old checkpoints were not removed: {error}.")
