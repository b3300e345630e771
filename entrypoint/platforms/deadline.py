"""The time by which a job has to be gone: the user's, or the end of the platform's time limit."""

from dataclasses import dataclass

from entrypoint.platforms.base import Platform
from trainer.config.moments import Moment, moment_at, unix_time_of
from trainer.config.schema import Config

_KEY = "run.stop_at"


@dataclass(frozen=True)
class Deadline:
    moment: Moment
    set_by: str  # In words, for messages.

    @property
    def is_the_users(self) -> bool:
        return self.set_by == _KEY

    @property
    def unix_time(self) -> float:
        return unix_time_of(self.moment)


def deadline_of(config: Config, platform: Platform) -> Deadline | None:
    """Returns the earlier of `run.stop_at` and the end of the platform's time limit, if the job has either."""
    deadlines = []
    if platform.time_limit:  # First, so that it keeps its name once the config holds the same time.
        limit = platform.time_limit
        deadlines.append(Deadline(moment_at(limit.ends_at), f"{limit.platform}'s time limit"))
    if config.run.stop_at:
        deadlines.append(Deadline(config.run.stop_at, _KEY))
    return min(deadlines, key=lambda deadline: deadline.unix_time, default=None)


def with_deadline(config: Config, platform: Platform) -> Config:
    """Writes the deadline into `run.stop_at`, where the ranks and Ray's workers find it."""
    deadline = deadline_of(config, platform)
    return config.updated({"run.stop_at": deadline.moment}) if deadline else config
