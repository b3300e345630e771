"""Follows which evaluated step is best by `checkpoint.keep_best`, so that the loop can save a step that beats it."""

from collections.abc import Sequence
from dataclasses import dataclass

from trainer.checkpoint.best import Candidate, best_first
from trainer.checkpoint.saver import Saver
from trainer.evaluation.scores import Score


@dataclass
class BestStep:
    """All ranks make the same calls, and get the same answers."""

    score_name: str
    saver: Saver
    earlier: list[Candidate]  # The checkpoints that this start has found.

    def __post_init__(self) -> None:
        self._evaluated: list[Candidate] = []

    def after(self, step: int, scores: Sequence[Score]) -> int | None:
        """Takes a step's scores. Returns that step if it is the best so far, or else the best that has a checkpoint."""
        self._forget_unsaved_best()
        for score in scores:
            if score.name == self.score_name and score.value is not None:
                self._evaluated.append(Candidate(step, score.value, score.data))
        ranked = self._ranked()
        return ranked[0].step if ranked else None

    def _ranked(self) -> list[Candidate]:
        return best_first([*self.earlier, *self._evaluated], self.score_name)

    def _forget_unsaved_best(self) -> None:
        """A save can fail, as on a full disk. The next best step then needs a checkpoint."""
        saved_steps = self.saver.committed_steps
        ranked = self._ranked()
        if ranked and ranked[0] in self._evaluated and ranked[0].step not in saved_steps:
            self.saver.wait()
            if ranked[0].step not in saved_steps:
                self._evaluated = [candidate for candidate in self._evaluated if candidate.step in saved_steps]
