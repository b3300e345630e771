"""Decides whether a job that has failed is started again. torchrun and Ray mode share this policy."""

from dataclasses import dataclass, replace

from trainer.config.schema import Config
from trainer.distributed.control import Outcome
from trainer.util import console


@dataclass
class RestartPolicy:
    max_restarts: int
    restarts: int = 0
    _last_cause: str = ""

    def after_failure(self, outcome: Outcome, stopping: bool) -> Outcome | None:
        """Announces a restart and returns None, or returns the outcome with which the job gives up."""
        cause = outcome.message.splitlines()[-1]
        if cause == self._last_cause:  # One copy of a traceback is enough.
            outcome = replace(outcome, message=f"The same failure again: {cause}")
        if stopping or not outcome.retry or self.restarts == self.max_restarts:
            if outcome.retry and self.restarts:
                return replace(outcome, message=f"Giving up after {self.restarts} restarts. {outcome.message}")
            return outcome
        self.restarts, self._last_cause = self.restarts + 1, cause
        console.warn(outcome.message)
        console.warn(f"Restarting from the last checkpoint ({self.restarts} of {self.max_restarts}).")
        return None


def resuming(config: Config) -> Config:
    """Returns the config for a restart. `checkpoint.resume=never` would refuse the run that this job has begun."""
    return config.updated({"checkpoint.resume": "auto"}) if config.checkpoint.resume == "never" else config
