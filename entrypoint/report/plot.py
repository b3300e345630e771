"""Curves against the step, as an SVG picture that stays small however long the run is."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from html import escape

Point = tuple[int, float]
COLOURS = 8  # The page's style has as many.
_WIDTH = 480
_HEIGHT = 240
# The edges of the area for the curves.
_LEFT = 58
_RIGHT = 462
_TOP = 12
_BOTTOM = 214
_CUT_OFF_HEIGHT = 1.03  # Values that are too high run just above the top line.
_MOST_DOTS = 40  # A curve with more points is only a line.


@dataclass(frozen=True)
class _Axes:
    """Maps steps and values to pixels."""

    last_step: int
    levels: list[float]  # The values at the horizontal lines, from the lowest.

    def x(self, step: float) -> float:
        share = min(step / self.last_step, 1)
        return round(_LEFT + (_RIGHT - _LEFT) * share, 1)

    def y(self, value: float) -> float:
        share = min((value - self.levels[0]) / (self.levels[-1] - self.levels[0]), _CUT_OFF_HEIGHT)
        return round(_BOTTOM - (_BOTTOM - _TOP) * share, 1)


def plot(
    curves: Sequence[Sequence[Point]], last_step: int, marks: Mapping[str, Sequence[int]], title: str, ceiling: float
) -> str:
    """Draws a vertical line for each of the `marks`, by their kinds. Values above the `ceiling` run along the top."""
    values = [value for curve in curves for _, value in curve]
    lowest = min(values)
    highest = max(values)
    highest_shown = max(lowest, min(highest, ceiling))
    axes = _Axes(last_step, _ticks(lowest, highest_shown))

    parts = [_grid(axes)]
    parts += [_vertical_lines(axes, kind, steps) for kind, steps in marks.items() if steps]
    parts += [_curve(axes, curve, colour=index % COLOURS) for index, curve in enumerate(curves)]
    picture = f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="{escape(title)}">{"".join(parts)}</svg>'
    if highest > axes.levels[-1]:
        picture += f"<p>Cut off above {axes.levels[-1]:.4g}. The highest is {highest:.4g}.</p>"
    return picture


def _grid(axes: _Axes) -> str:
    """Draws the horizontal lines, and the numbers along both axes."""
    parts = []
    for level in axes.levels:
        y = axes.y(level)
        parts.append(f'<path class="grid" d="M{_LEFT} {y}H{_RIGHT}"/>')
        parts.append(f'<text x="{_LEFT - 6}" y="{y + 4}" text-anchor="end">{level:,.7g}</text>')
    for step in _ticks(0, axes.last_step):
        if step <= axes.last_step and step == int(step):
            parts.append(f'<text x="{axes.x(step)}" y="{_BOTTOM + 18}" text-anchor="middle">{step:,.0f}</text>')
    return "".join(parts)


def _vertical_lines(axes: _Axes, kind: str, steps: Sequence[int]) -> str:
    columns = sorted({round(axes.x(step)) for step in steps})
    lines = "".join(f"M{x} {_TOP}V{_BOTTOM}" for x in columns)
    return f'<path class="{kind}" d="{lines}"/>'


def _curve(axes: _Axes, curve: Sequence[Point], colour: int) -> str:
    pixels = [(axes.x(step), axes.y(value)) for step, value in _thinned(axes, curve)]
    corners = " ".join(f"{x},{y}" for x, y in pixels)
    dots = ""
    if len(pixels) <= _MOST_DOTS:
        dots = "".join(f'<circle cx="{x}" cy="{y}" r="2.5"/>' for x, y in pixels)
    return f'<g class="c{colour}"><polyline points="{corners}"/>{dots}</g>'


def _thinned(axes: _Axes, curve: Sequence[Point]) -> list[Point]:
    """Keeps the lowest and highest point of each column of pixels, so a long run stays small and keeps its spikes."""
    kept = set()
    for _, group in itertools.groupby(curve, lambda point: int(axes.x(point[0]))):
        column = list(group)
        kept.add(min(column, key=lambda point: point[1]))
        kept.add(max(column, key=lambda point: point[1]))
    return sorted(kept)


def _ticks(low: float, high: float) -> list[float]:
    """Returns a few round numbers that enclose the range."""
    span = (high - low) or abs(high) or 1
    unit = 10 ** math.floor(math.log10(span / 5))
    size = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor * 5 >= span)
    first = math.floor(low / size)
    last = max(math.ceil(high / size), first + 1)
    return [index * size for index in range(first, last + 1)]
