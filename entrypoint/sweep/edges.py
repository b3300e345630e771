"""Finds the keys whose best value lies at the edge of those tried, and the value to try next."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from entrypoint.sweep.axes import Axis, Choice
from entrypoint.sweep.definition import Sweep
from entrypoint.sweep.keys import SEED, changes_the_result
from entrypoint.sweep.ranking import Setup, has_more_tokens
from entrypoint.sweep.rows import Row
from entrypoint.sweep.run_record import State
from trainer.config.lengths import LENGTH_KEYS
from trainer.config.schema import KEYS

_RATIO_BESIDE_ZERO = 3  # No ratio leads from 0 to the next value.
_LARGEST_RATIO = 10
_DIGITS = 2


@dataclass(frozen=True)
class Edge:
    key: str
    side: Literal["smallest", "largest"]
    value: float
    next_value: float  # It lies beyond `value`.
    among: dict[str, Any]  # The values of the keys that are not numeric. `value` is the best among the runs with these.

    def widen(self, axis: Axis) -> Axis:
        if any(choice.value == self.next_value for choice in axis.choices):  # Another edge has added it.
            return axis
        text = f"{self.next_value:.12g}" if isinstance(self.next_value, float) else str(self.next_value)
        new = Choice(text, self.next_value)
        return replace(axis, choices=[new, *axis.choices] if self.side == "smallest" else [*axis.choices, new])


def find_edges(sweep: Sweep, setups: Sequence[Setup], rows: Sequence[Row]) -> list[Edge]:
    """Returns the edges for each value of the keys that are not numeric, with those of the best run first.

    The loser's edges count too: an optimizer whose best rate was not tried has not lost a fair comparison.
    A value whose run has diverged counts as tried, since it shows that nothing better lies on that side.
    """
    varied = [axis for axis in sweep.axes if len(axis.choices) > 1]
    numeric = [axis for axis in varied if len(_numbers_of(axis)) > 1]
    other_keys = [axis.key for axis in varied if axis not in numeric]
    tunable = [axis for axis in numeric if axis.key != SEED and changes_the_result(axis.key)]

    edges = []
    groups_seen = []
    for setup in setups:  # The best come first, so the first of each group is its best.
        best = setup.rows[0]
        among = {key: best.member.values[key] for key in other_keys}
        if among in groups_seen:
            continue
        groups_seen.append(among)
        for axis in tunable:
            edge = _edge_of(axis, best.member.values[axis.key], among)
            if edge and _has_won_by_this_key(best, axis.key, rows, sweep.metric):
                edges.append(edge)
    return edges


def _numbers_of(axis: Axis) -> list[float]:
    return sorted(choice.value for choice in axis.choices if _is_number(choice.value))


def _edge_of(axis: Axis, best_value: Any, among: dict[str, Any]) -> Edge | None:
    numbers = _numbers_of(axis)
    if not _is_number(best_value) or numbers[0] < best_value < numbers[-1]:
        return None
    is_smallest = best_value == numbers[0]
    neighbour = numbers[1] if is_smallest else numbers[-2]
    exact = _one_ratio_further(best_value, neighbour)
    whole_numbers = [number for number in numbers if isinstance(number, int)]
    if len(whole_numbers) == len(numbers):
        wanted: float = _round_to_whole(axis.key, exact, best_value, unit=math.gcd(*whole_numbers))
    else:
        wanted = _round_to_digits(exact, best_value)
    next_value = _within_bounds(axis.key, best_value, wanted)
    if next_value == best_value:
        return None
    return Edge(axis.key, "smallest" if is_smallest else "largest", best_value, next_value, among)


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def _one_ratio_further(edge: float, neighbour: float) -> float:
    """Goes on by the grid's own ratio. No ratio leads away from an `edge` of 0."""
    ratio = edge / neighbour if neighbour else _RATIO_BESIDE_ZERO
    return edge * min(max(ratio, 1 / _LARGEST_RATIO), _LARGEST_RATIO)


def _round_to_whole(key: str, exact: float, edge: int, unit: int) -> int:
    """Prefers a multiple of the grid's `unit`, since a batch or a width has to be divisible as those tried were."""
    multiple = round(exact / unit) * unit
    if multiple == edge:
        multiple += unit if exact > edge else -unit
    if multiple > 0:
        return multiple
    if edge == 1 and _bounds_of(key).get("at_least") == 0:
        return 0
    return math.ceil(round(exact, 6))


def _round_to_digits(exact: float, edge: float) -> float:
    """Leaves a value unrounded if rounding would not leave it beyond the `edge`."""
    rounded = float(f"{exact:.{_DIGITS}g}")
    is_still_beyond = (rounded - edge) * (exact - edge) > 0
    return rounded if is_still_beyond else exact


def _bounds_of(key: str) -> dict[str, float]:
    return KEYS[key].metadata.get("bounds", {}) if key in KEYS else {}


def _within_bounds(key: str, edge: float, wanted: float) -> float:
    """Stops at a bound that the key may take, and halfway to one that it may not."""
    bounds = _bounds_of(key)
    for bound in (bounds.get("above"), bounds.get("below")):
        if bound is not None and min(edge, wanted) <= bound <= max(edge, wanted):
            return type(wanted)(round((edge + bound) / 2, 12))
    return min(max(wanted, bounds.get("at_least", wanted)), bounds.get("at_most", wanted))


def _has_won_by_this_key(best: Row, key: str, rows: Sequence[Row], metric: str) -> bool:
    """That a longer run is better is no news, and a tie shows that the key has had no effect."""
    rivals = [
        row
        for row in rows
        if row is not best
        and row.state == State.FINISHED
        and row.member.values | {key: None} == best.member.values | {key: None}
    ]
    if not rivals:
        return True
    is_tie = any(rival.value_of(metric) == best.value_of(metric) for rival in rivals)
    if key in LENGTH_KEYS:
        is_longest = all(best.tokens > rival.tokens for rival in rivals)
    else:
        is_longest = all(has_more_tokens(best, rival) for rival in rivals)
    return not (is_tie or is_longest)
