"""What a start goes on from."""

from collections.abc import Sequence
from dataclasses import dataclass

from trainer.checkpoint.manifest import Manifest
from trainer.checkpoint.rollbacks import Rollback


@dataclass(frozen=True)
class StartPoint:
    """All that planning needs to know of a start's checkpoint. It holds no folder and no tensors."""

    saved: Manifest | None = None  # A new run has none.
    is_branch: bool = False  # Whether the checkpoint is another run's.
    pending_rollbacks: Sequence[Rollback] = ()  # Those that were decided after it was saved.

    @property
    def step(self) -> int:
        return self.saved.step if self.saved else 0

    @property
    def is_resume(self) -> bool:
        return self.saved is not None and not self.is_branch

    @property
    def cuts(self) -> dict[str, int]:
        """By fingerprint: where the held-out part begins in each source that the run has read."""
        segments = self.saved.history if self.saved else []
        for rollback in self.pending_rollbacks:
            segments += rollback.history
        streams = (stream for segment in segments for stream in segment.streams)
        return {stream.fingerprint: stream.cut for stream in streams if stream.cut is not None}
