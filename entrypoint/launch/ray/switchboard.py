"""The actor through which Ray's driver and its workers talk."""

import secrets
from dataclasses import dataclass

import ray

from entrypoint.launch.restarts import fullest
from trainer.distributed.control import Outcome
from trainer.job import Attempts
from trainer.metric_table import Record


@dataclass(frozen=True)
class NodeEnding:
    """How one worker's part of the job has ended."""

    outcome: Outcome
    draining: bool  # Whether the node is leaving the cluster while the job is meant to go on.


@dataclass(frozen=True)
class Announcement:
    """The record that all workers are to report next."""

    number: int
    record: Record | None  # None says that no more will come.


@ray.remote(num_cpus=0)
class Switchboard:
    """Carries the job's token, a stop request and the metrics to the workers, and their outcomes to the driver.

    Ray Train has no way to ask workers to stop, and it would retry every exception.
    """

    def __init__(self) -> None:
        self._stop_reason: str | None = None
        self._endings: list[NodeEnding] = []
        self._attempts_by_node: dict[int, Attempts] = {}
        self._announcement: Announcement | None = None
        self._token = secrets.token_hex(32)  # Not in the workers' config, which Ray Train records.

    def token(self) -> str:
        return self._token

    def note_attempts(self, node: int, attempts: Attempts) -> None:
        self._attempts_by_node[node] = attempts

    def attempts(self) -> Attempts | None:
        if not self._attempts_by_node:
            return None
        return fullest(self._attempts_by_node.values())

    def stop(self, reason: str) -> None:
        self._stop_reason = reason

    def stop_reason(self) -> str | None:
        return self._stop_reason

    def announce(self, announcement: Announcement) -> None:
        self._announcement = announcement

    def announcement(self) -> Announcement | None:
        return self._announcement

    def note_ending(self, ending: NodeEnding) -> None:
        self._endings.append(ending)

    def endings(self) -> list[NodeEnding]:
        return self._endings
