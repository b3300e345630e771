"""Ranks the finished runs of a sweep, and names the best where their scores can be compared."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field

from entrypoint.report.comparison import tokenizers_differ
from entrypoint.sweep.definition import TRAIN_LOSS, Sweep
from entrypoint.sweep.keys import SEED
from entrypoint.sweep.result import Result
from entrypoint.sweep.rows import Row
from entrypoint.sweep.run_record import State
from trainer.metric_table import LEAST_NOISE, score_named

HOLD_DATA_OUT = "Set data.val_path, or data.val_fraction=0.01, in a new run.dir."
_UNDECIDED = (State.WAITING, State.RUNNING, State.STOPPED, State.FAILED)
_KEYS_OF_THE_DATA = ("data.", "stages", "checkpoint.resume")
_KEYS_OF_THE_MODEL = ("model.", *_KEYS_OF_THE_DATA)  # The data's tokenizer may grow the vocabulary.
_ERRORS_IN_A_CLEAR_LEAD = 2
_LIKE_BUDGETS = 1.05  # Batches of other sizes round one budget of tokens to other totals.


@dataclass(frozen=True)
class Setup:
    """The runs that differ only in their seeds. They count together, since a lucky seed is no better setting."""

    rows: list[Row]  # The best first.
    value: float  # The mean of their scores.

    @property
    def results(self) -> list[Result]:
        return [row.result for row in self.rows if row.result]


@dataclass(frozen=True, kw_only=True)
class Ranking:
    is_complete: bool  # Whether every run has come to an end.
    ranked: list[Row] = field(default_factory=list)  # The finished runs, the best first, if they can be compared.
    setups: list[Setup] = field(default_factory=list)  # The best first. There are none until a best can be named.
    notes: list[str] = field(default_factory=list)  # Why there is no best, or what to bear in mind about it.

    @property
    def best(self) -> Setup | None:
        return self.setups[0] if self.setups else None


def rank(sweep: Sweep, rows: Sequence[Row]) -> Ranking:
    is_complete = not any(row.state in _UNDECIDED for row in rows)
    finished = [row for row in rows if row.state == State.FINISHED]
    obstacle = _why_not_comparable(sweep, finished) if finished else None
    if obstacle:
        return Ranking(is_complete=is_complete, notes=[f"No run is named the best. {obstacle}"])

    # The first order breaks the ties of the second, which are common in the accuracy on a small task.
    by_val_loss = sorted(finished, key=lambda row: row.value_of("val_loss") or math.inf)
    ranked = sorted(by_val_loss, key=lambda row: _badness(sweep, _score(sweep, row)))
    if not is_complete:
        note = "No run is named the best until all have come to their end. The sweep's command continues them."
        return Ranking(is_complete=False, ranked=ranked, notes=[note])
    for row in rows:
        if row.state == State.CHANGED:
            note = f"No run is named the best, because {row.member.name} has no result. Delete it to train it anew."
            return Ranking(is_complete=True, ranked=ranked, notes=[note])
    setups = _setups(sweep, ranked, rows)
    if not setups:
        notes = ["No run is named the best, because no setting has finished with every seed."] if finished else []
        return Ranking(is_complete=True, ranked=ranked, notes=notes)
    if sweep.metric == TRAIN_LOSS and _lead_may_come_from_the_samples(setups):
        note = (
            "No run is named the best. The runs' last steps read different samples, which may explain "
            f"the gap between their training losses. {HOLD_DATA_OUT}"
        )
        return Ranking(is_complete=True, ranked=ranked, notes=[note])
    return Ranking(is_complete=True, ranked=ranked, setups=setups, notes=_reservations(sweep, setups, finished))


def has_more_tokens(row: Row, other: Row) -> bool:
    return row.tokens > _LIKE_BUDGETS * other.tokens


def _score(sweep: Sweep, row: Row) -> float:
    value = row.value_of(sweep.metric)
    assert value is not None
    return value


def _badness(sweep: Sweep, value: float) -> float:
    metric = score_named(sweep.metric)
    return -metric.gain(value) if metric else value


def _why_not_comparable(sweep: Sweep, finished: Sequence[Row]) -> str | None:
    for row in finished:
        if row.awaits(sweep.metric):
            return f"A stop has dropped the last evaluation of {row.member.name}. The same command makes up for it."
        if row.value_of(sweep.metric) is None:
            return f"{row.member.name} has no final {sweep.metric}."

    if len({row.scores[sweep.metric].data for row in finished}) > 1:
        if tokenizers_differ([row.summary for row in finished if row.summary]):
            return "The runs have different tokenizers. If they held out the same text, compare their bits per byte."
        if sweep.metric == TRAIN_LOSS:
            return f"The runs trained on different data, so their training losses cannot be compared. {HOLD_DATA_OUT}"
        return (
            f"The runs measured {sweep.metric} on different held-out data, or with another data.seq_len or mask. "
            "trainer eval can score them all in one way."
        )
    results = [row.result for row in finished if row.result]
    if sweep.metric == TRAIN_LOSS and any(result.has_repeated_data for result in results):
        return f"The training data repeats, so a low training loss may come from learning it by heart. {HOLD_DATA_OUT}"

    training_data = [result.training_data for result in results]
    if _differ(training_data) and not _varies(sweep, _KEYS_OF_THE_DATA):
        return "The files of the training data have changed between the runs."
    models = [result.model for result in results]
    if _differ(models) and not _varies(sweep, _KEYS_OF_THE_MODEL):
        return "The model's config has changed between the runs."
    return None


def _differ(values: Sequence[object]) -> bool:
    return any(value != values[0] for value in values)


def _varies(sweep: Sweep, prefixes: tuple[str, ...]) -> bool:
    return any(axis.key.startswith(prefixes) for axis in sweep.axes)


def _setups(sweep: Sweep, ranked: Sequence[Row], rows: Sequence[Row]) -> list[Setup]:
    """Returns those in which every run has finished, the best first."""

    def without_seed(row: Row) -> str:
        has_other_keys = len(sweep.axes) > 1
        return repr(row.member.values | {SEED: None} if has_other_keys else row.member.values)

    unfinished = {without_seed(row) for row in rows if row.state != State.FINISHED}
    groups: dict[str, list[Row]] = {}
    for row in ranked:
        if without_seed(row) not in unfinished:
            groups.setdefault(without_seed(row), []).append(row)
    setups = [Setup(group, statistics.fmean(_score(sweep, row) for row in group)) for group in groups.values()]
    return sorted(setups, key=lambda setup: _badness(sweep, setup.value))


def _lead_may_come_from_the_samples(setups: Sequence[Setup]) -> bool:
    """Some samples are easier than others. That cancels out only between runs whose last steps read the same ones."""
    best, *others = setups
    for other in others:
        if _samples_read(other) == _samples_read(best):
            continue
        error_of_the_lead = math.hypot(_train_loss_error(best), _train_loss_error(other))
        if other.value - best.value < _ERRORS_IN_A_CLEAR_LEAD * error_of_the_lead:
            return True
    return False


def _samples_read(setup: Setup) -> set[tuple[int, int, int]]:
    """Returns what decides the samples of each run's last steps, given the same data."""
    return {(result.seed, result.steps, result.tokens) for result in setup.results}


def _train_loss_error(setup: Setup) -> float:
    """Returns the standard error of the setup's mean. One that is not known counts as infinite."""
    errors = [result.train_loss_error for result in setup.results]
    known_or_infinite = [math.inf if error is None else error for error in errors]
    return math.hypot(*known_or_infinite) / len(errors)


def _reservations(sweep: Sweep, setups: Sequence[Setup], finished: Sequence[Row]) -> list[str]:
    best, *others = setups
    notes = []
    if sweep.metric == TRAIN_LOSS:
        notes.append(
            "Nothing was held out, so this is the mean training loss over the last tenth of the steps. "
            "No run has read a sample twice."
        )
    if others and abs(others[0].value - best.value) <= LEAST_NOISE * abs(best.value):
        notes.append(f"The next best is within {LEAST_NOISE:.1%} of it, which may be chance.")
    result = best.results[0]
    loss_name = "val_loss" if "val_loss" in result.scores else TRAIN_LOSS
    if not result.beats_a_blind_guess(loss_name):
        notes.append(f"Its {loss_name} is no better than that of a blind guess. Try other values, or longer runs.")
    shortest = min(finished, key=lambda row: row.tokens)
    if has_more_tokens(best.rows[0], shortest):
        notes.append("It has trained on more tokens than some other runs. One train.max_tokens gives all the same.")
    return notes
