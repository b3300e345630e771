"""Tells from a checkpoint's manifest that a run has reached its length, and says so."""

import contextlib
from dataclasses import dataclass

from trainer.checkpoint.locate import newest_start_point
from trainer.checkpoint.manifest import Manifest
from trainer.config.schema import Config, TrainConfig
from trainer.errors import InputError
from trainer.plan.defaults import with_stored_values


@dataclass(frozen=True)
class Finished:
    """A length that a checkpoint has reached. The fields are text for messages."""

    key: str
    value: str
    reached: str

    @classmethod
    def of(cls, train: TrainConfig, step: int, tokens: int) -> "Finished":
        if train.max_tokens:
            return cls("train.max_tokens", f"{train.max_tokens:,}", f"step {step}, with {tokens:,} tokens")
        if train.epochs:
            return cls("train.epochs", f"{train.epochs:g}", f"step {step}")
        return cls("train.max_steps", str(train.max_steps), f"step {step}")

    def describe(self) -> str:
        return f"The run has already finished, at {self.reached}. To go on, raise {self.key} from {self.value}."

    def error_for_a_branch(self) -> InputError:
        return InputError(f"{self.key} is {self.value}, but the branch begins after {self.reached}. Raise it.")


def find_finished(config: Config) -> Finished | None:
    """Returns the length that the run has reached, if this config leaves it no step. It opens no data and no weights.

    A run whose checkpoints are out of reach counts as unfinished.
    """
    if config.mode == "precompile" or config.checkpoint.resume == "never":  # Neither goes on from a checkpoint.
        return None
    with contextlib.suppress(OSError, InputError):
        point = newest_start_point(config)
        if point.saved and point.is_resume:
            train = with_stored_values(config, point, only_examples=False).train
            if _has_reached(point.saved, train):
                return Finished.of(train, point.step, point.saved.tokens)
    return None


def _has_reached(saved: Manifest, train: TrainConfig) -> bool:
    if train.max_tokens:
        return saved.tokens >= train.max_tokens
    if train.epochs:  # Only the data can turn epochs into steps, so this goes by the last job's result.
        stored = saved.run_config.train
        asks_for_no_more = train.epochs <= (stored.epochs or 0)
        return asks_for_no_more and saved.step >= stored.max_steps
    return saved.step >= train.max_steps
