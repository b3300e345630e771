"""Decides which checkpoint is best by a score, such as `val_loss`.

A checkpoint's manifest has the scores of its own step. So the best follows from the checkpoints that a run has now,
and a restart or a rollback has no record to keep true.
"""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from trainer.checkpoint.manifest import Manifest
from trainer.metric_table import score_named


class Candidate(NamedTuple):
    """An evaluated step."""

    step: int
    value: float
    data: str  # What the score was measured on. A stage or a later start may change that.

    @classmethod
    def of(cls, manifest: Manifest, score_name: str) -> "Candidate | None":
        score = manifest.scores.get(score_name)
        return cls(manifest.step, score["value"], score["data"]) if score else None


def best_first(candidates: Sequence[Candidate], score_name: str) -> list[Candidate]:
    """Ranks the candidates that were measured on the same data as the newest. A tie goes to the earlier step."""
    if not candidates:
        return []
    metric = score_named(score_name)
    assert metric
    newest = max(candidates, key=lambda candidate: candidate.step)
    comparable = [candidate for candidate in candidates if candidate.data == newest.data]
    return sorted(comparable, key=lambda candidate: (-metric.gain(candidate.value), candidate.step))


def steps_to_spare(candidates: Sequence[Candidate], score_name: str, kept_steps: Collection[int]) -> set[int]:
    """Returns the best step on each set of data, as of each step that is kept, since the run may roll back to that."""
    spared = set()
    for kept_step in kept_steps:
        earlier = [candidate for candidate in candidates if candidate.step <= kept_step]
        for data in {candidate.data for candidate in earlier}:
            on_this_data = [candidate for candidate in earlier if candidate.data == data]
            spared.add(best_first(on_this_data, score_name)[0].step)
    return spared
