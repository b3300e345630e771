"""Keeps a run between two attempts, so that no second job takes it while a node is being replaced."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass

from entrypoint.launch.stopping import StopRequest
from entrypoint.platforms.base import Platform
from trainer.config.schema import Config
from trainer.errors import OutageError
from trainer.job import Attempts, Job
from trainer.runs.lease import Lease
from trainer.runs.standby import Standby
from trainer.storage.folder import open_folder


def standing_by(job: Job, platform: Platform, job_id: Callable[[], str]) -> contextlib.AbstractContextManager:
    """Has this node keep the run if node 0 is lost. Ray ends all its workers with any one, so there the driver does."""
    if not platform.node_rank or job.precompiling or job.is_timed or platform.name == "Ray":
        return contextlib.nullcontext()
    return Standby(open_folder(job.config.checkpoint.dir), job_id)


@dataclass
class LeaseKeeper(contextlib.AbstractContextManager):
    """Holds the run's lease from the end of one attempt until the next attempt's rank 0 takes it over.

    Only node 0's keeper is `active`, since only node 0 knows that the last rank 0 is gone.
    """

    config: Config
    stop: StopRequest
    active: bool
    _lease: Lease | None = None

    def hold(self, attempts: Attempts) -> None:
        """Takes the lease that an attempt has left. Raises an error if another job has had the run since."""
        self._let_go()
        if self.active and attempts.owns_run:
            folders = [open_folder(self.config.run.dir), open_folder(self.config.checkpoint.dir)]
            lease = Lease(folders, attempts.job_id, restores=False)
            self._lease = lease
            with contextlib.suppress(OSError, OutageError):  # The next attempt meets that too, and reports it.
                self.stop.run_unless_stopped(lambda: lease.acquire(restarting=True))

    def __exit__(self, *_: object) -> None:
        self._let_go()

    def _let_go(self) -> None:
        if self._lease:
            self._lease.release(for_restart=True)  # Ray's driver may yet start the job again.
        self._lease = None
