"""What a rank keeps for as long as its process lives, through phases and rollbacks."""

from dataclasses import dataclass

from trainer.backends.groups import RankGroups
from trainer.checkpoint.parent import ParentCheckpoint
from trainer.distributed.control import RankLink
from trainer.distributed.cpu_group import CpuGroup
from trainer.runs.lease import Lease
from trainer.util.stopwatch import Stopwatch


@dataclass(frozen=True, kw_only=True)
class Rank:
    groups: RankGroups
    saver_group: CpuGroup  # For the thread that writes checkpoints, which cannot share the main thread's group.
    link: RankLink  # To this node's entrypoint.
    lease: Lease  # On the run's folders.
    parent: ParentCheckpoint
    clock: Stopwatch  # Where this rank's time has gone. `trainer.loop.timing` lists the names.

    @property
    def cpu_group(self) -> CpuGroup:
        return self.groups.cpu_group

    @property
    def is_first(self) -> bool:
        """Rank 0 alone writes the run's own files."""
        return self.cpu_group.rank == 0

    def any_has_a_stop_signal(self) -> bool:
        """All ranks call it."""
        [signalled] = self.cpu_group.sum([self.link.stop_requested])
        return bool(signalled)
