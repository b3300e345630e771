"""Where a run stands by its newest evaluation: its scores, and whether they are better than where it began."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from trainer.metric_table import CHANGES, LEAST_NOISE, WORSE, Change, Reading, Record, is_evaluation, readings
from trainer.tracking.lines import earliest_change
from trainer.util.prefix import common_prefix

_THE_ONLY_SOURCE = "the held-out data"


@dataclass(frozen=True)
class Standing:
    step: int | None  # That of the evaluation. A run that has had none has no scores either.
    scores: list[Reading]
    better: list[str]  # The sources and tasks that have improved by more than the noise, and in no way got worse.
    worse: list[str]

    @classmethod
    def of(cls, records: Sequence[Record], began_after: int, stage_began_after: int) -> "Standing":
        """Takes a run's records. Those up to step `began_after` belong to the parent of a branch, unless that is 0."""
        own = [record for record in records if record["step"] > began_after or not began_after]
        evaluated = list(filter(is_evaluation, own))
        if not evaluated:
            return cls(step=None, scores=[], better=[], worse=[])
        newest = evaluated[-1]
        scores = [reading for reading in readings(newest) if reading.metric.better]
        of_this_stage = [record for record in evaluated if record["step"] > stage_began_after or not stage_began_after]
        if CHANGES not in newest and len(of_this_stage) > 1:
            scores = _compared_with(of_this_stage[0], scores)

        has_sources = any(reading.subject and reading.metric.per == "source" for reading in scores)
        named = [reading for reading in scores if reading.subject or not has_sources]
        worse = _subjects(reading for reading in named if reading.is_worse)
        better = [name for name in _subjects(reading for reading in named if reading.is_better) if name not in worse]
        return cls(newest["step"], scores, better, newest.get(WORSE, worse))

    @property
    def verdict(self) -> str:
        """Answers whether the model is better than where it began."""
        if self.step is None:
            return "not known, because the run has had no evaluation"
        earliest = earliest_change(self.scores)
        if not earliest:
            return f"not known yet, because no earlier scores can be compared with those of step {self.step:,}"
        if self.better and self.worse:
            outcome = "mixed"
        elif self.better or self.worse:
            outcome = "better" if self.better else "worse"
        else:
            outcome = "no change beyond the noise"
        verdict = f"{outcome}, from {earliest.origin} to step {self.step:,}"
        changes = [reading.change for reading in self.scores if reading.change]
        later_steps = [change.since_step for change in changes if change.origin != earliest.origin]
        if later_steps:
            verdict += f". Some scores only go back to step {max(later_steps):,}"
        return verdict


def short_names(names: Iterable[str]) -> dict[str, str]:
    """Leaves out the folder that the paths among these names share. Two runs' sources then match by what is left."""
    short = {name: name for name in names}
    paths = [name for name in short if name.startswith(("/", "s3://"))]
    shared_folder = common_prefix(paths).rpartition("/")[0] if paths else ""
    return short | {path: path.removeprefix(f"{shared_folder}/") for path in paths}


def _subjects(scores: Iterable[Reading]) -> list[str]:
    return list(dict.fromkeys(reading.subject or _THE_ONLY_SOURCE for reading in scores))


def _compared_with(first: Record, scores: list[Reading]) -> list[Reading]:
    """Adds the changes to the scores of a run from release 0.2.0 or before, which logged none."""
    starts = {reading.name: reading.value for reading in readings(first)}
    compared = []
    for reading in scores:
        start = starts.get(reading.name)
        if start is None or reading.value is None:
            compared.append(reading)
        else:
            change = Change(first["step"], start, reading.value - start, noise=LEAST_NOISE * abs(start))
            compared.append(replace(reading, change=change))
    return compared
