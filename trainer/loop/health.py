"""Notices a run that goes wrong without crashing: steps that keep being skipped, and compiles after the warm-up."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

from trainer.backends.base import Backend
from trainer.errors import DivergedError
from trainer.loop.metrics import StepResult
from trainer.util import console


@dataclass
class SkippedSteps:
    """Ends the run once `limit` steps in a row have been skipped."""

    limit: int
    way_back: Callable[[], str]  # Returns a sentence on how to go back to an older checkpoint, or nothing.
    in_a_row: int = 0

    def check(self, result: StepResult) -> None:
        self.in_a_row = self.in_a_row + 1 if result.skipped else 0
        if self.in_a_row >= self.limit:
            raise DivergedError(
                f"Steps {result.step - self.in_a_row + 1} to {result.step} all had a loss or gradient that was not "
                "finite, and none was applied. Run again from the last checkpoint with a lower optim.lr, more "
                "optim.warmup_steps or train.precision=fp32, and check the data at those steps." + self.way_back()
            )


@dataclass
class SaneLosses:
    """Tells whether a loss can come from working weights. Ruined weights can give finite losses long before a NaN."""

    vocab_size: int
    blown_up: bool = False

    def is_sane(self, result: StepResult) -> bool:
        blind_guess = math.log(self.vocab_size)
        if result.skipped or abs(result.loss - blind_guess) < 1e-5:  # An overflow has made all logits equal.
            return False
        # A loss has blown up from when it exceeds three times a blind guess's, until it is better than a guess again.
        limit = blind_guess if self.blown_up else 3 * blind_guess
        self.blown_up = result.loss > limit
        return not self.blown_up


@dataclass
class CompileWatch:
    """Warns of graphs that are compiled where none was expected, and of operations that the device has not run."""

    backend: Backend
    compiled: int = 0
    on_the_cpu: set[str] = field(default_factory=set)

    def check(self, step: int, expected: bool) -> None:
        new_graphs = self.backend.compilations() - self.compiled
        self.compiled += new_graphs
        if new_graphs > 0 and not expected:
            console.warn(
                f"Step {step} compiled {new_graphs} new graphs after the warm-up. "
                "Precompiling cannot cover them, and training waits for each."
            )
        new = self.backend.operations_on_the_cpu() - self.on_the_cpu
        if new:
            self.on_the_cpu |= new
            console.warn(f"These operations fell back to the CPU, which is slow: {', '.join(sorted(new))}.")
