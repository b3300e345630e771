"""Decides whether and when a job that has failed is started again. torchrun and Ray mode share this policy."""

import uuid
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace

from trainer.config.schema import Config
from trainer.distributed.control import Outcome
from trainer.job import Attempts
from trainer.util import console

_LONGEST_PAUSE_S = 300


@dataclass
class RestartPolicy:
    """The budget of restarts, and what is known of the job's attempts. `on_attempts` hears of each change to that."""

    max_restarts: int
    restarts: int = 0  # Since the last new checkpoint.
    attempts: Attempts = field(default_factory=lambda: Attempts(uuid.uuid4().hex))
    on_attempts: Callable[[Attempts], None] = lambda attempts: None
    _last_cause: str = ""

    @property
    def pause_s(self) -> float:
        """How long to wait before the restart: 1 s, 4 s, 16 s and so on, so that an outage does not use them all up."""
        if not self.restarts:
            return 0
        exponent = min(self.restarts - 1, 10)
        return min(4**exponent, _LONGEST_PAUSE_S)

    def learn(self, attempts: Attempts) -> None:
        """Takes in what the ranks or another node know. A new checkpoint refills the budget."""
        known_step = self.attempts.saved_step if self.attempts.has_trained else attempts.began_after
        if known_step is not None:
            if (attempts.saved_step or 0) > known_step:
                self.restarts = 0
                self._last_cause = ""
            else:  # A restart that falls back to an older checkpoint must pass this one again.
                attempts = replace(attempts, saved_step=known_step)
        if attempts != self.attempts:
            self.attempts = attempts
            self.on_attempts(attempts)

    def count_attempt(self) -> None:
        self.learn(replace(self.attempts, count=self.attempts.count + 1))

    def after_failure(self, outcome: Outcome, stopping: bool) -> Outcome | None:
        """Announces a restart and returns None, or returns the outcome with which the job gives up."""
        cause = outcome.message.splitlines()[-1]
        if cause == self._last_cause:  # One copy of a traceback is enough.
            outcome = replace(outcome, message=f"The same failure again: {cause}")
        if stopping or not outcome.retry or self.restarts >= self.max_restarts:
            if outcome.retry and self.restarts:
                return replace(outcome, message=f"Giving up after {self.restarts} restarts. {outcome.message}")
            return outcome
        self.restarts += 1
        self._last_cause = cause
        self.count_attempt()
        console.warn(outcome.message)
        console.warn(
            f"Restarting from the last checkpoint ({self.restarts} of {self.max_restarts}) in {self.pause_s:g} s."
        )
        return None


def fullest(known: Iterable[Attempts]) -> Attempts:
    """Returns the most recent of several nodes' accounts of the attempts."""

    def progress(attempts: Attempts) -> tuple[int, bool, int]:
        return attempts.count, attempts.has_trained, attempts.saved_step or 0

    return max(known, key=progress)


def replacement_wait_s(config: Config) -> float:
    """Returns how long a job waits for a node to replace one that it has lost."""
    return config.parallel.replace_timeout_s or 4 * config.parallel.join_timeout_s


def resuming(config: Config) -> Config:
    """Returns the config for a restart. `checkpoint.resume=never` would refuse the run that this job has begun."""
    return config.updated({"checkpoint.resume": "auto"}) if config.checkpoint.resume == "never" else config
