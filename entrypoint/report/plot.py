"""Curves against the step, as an SVG picture that stays small however long the run is."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from html import escape
from typing import NamedTuple

COLOURS = 8  # The page's style has as many.
_WIDTH = 400
_HEIGHT = 240
# The edges of the area for the curves.
_LEFT = 84
_RIGHT = 376
_TOP = 12
_BOTTOM = 198
_CUT_OFF_HEIGHT = 1.03  # Values that are too high run just above the top line.
_MOST_DOTS = 40  # A curve with more points is only a line.


class Point(NamedTuple):
    step: int
    value: float
    stderr: float = 0.0


Curve = Sequence[Point]


@dataclass(frozen=True)
class Frame:
    """What a plot is about, and how far its axes go."""

    title: str
    unit: str
    last_step: int
    ceiling: float  # Higher values run along the top.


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


def plot(curves: Mapping[int, Curve], frame: Frame, marks: Mapping[str, Sequence[int]]) -> str:
    """Draws each curve in the colour with its number, and a vertical line for each of the `marks`, by their kinds."""
    points = [point for curve in curves.values() for point in curve]
    lowest = min(point.value - point.stderr for point in points)
    highest = max(point.value + point.stderr for point in points)
    highest_shown = max(lowest, min(highest, frame.ceiling))
    axes = _Axes(frame.last_step, _ticks(lowest, highest_shown))

    parts = [_grid(axes), _labels(frame.unit)]
    parts += [_vertical_lines(axes, kind, steps) for kind, steps in marks.items() if steps]
    parts += [_curve(axes, curve, colour=number % COLOURS) for number, curve in curves.items()]
    opening = f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="{escape(frame.title)}">'
    picture = f"{opening}{''.join(parts)}</svg>"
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


def _labels(unit: str) -> str:
    upright = f"translate(12 {(_TOP + _BOTTOM) // 2}) rotate(-90)"
    below = f'<text x="{(_LEFT + _RIGHT) // 2}" y="{_HEIGHT - 5}" text-anchor="middle">step</text>'
    return f'{below}<text transform="{upright}" text-anchor="middle">{unit}</text>'


def _vertical_lines(axes: _Axes, kind: str, steps: Sequence[int]) -> str:
    columns = sorted({round(axes.x(step)) for step in steps})
    lines = "".join(f"M{x} {_TOP}V{_BOTTOM}" for x in columns)
    return f'<path class="{kind}" d="{lines}"/>'


def _curve(axes: _Axes, curve: Curve, colour: int) -> str:
    points = _thinned(axes, curve)

    def corners(stderrs: int) -> list[str]:
        return [f"{axes.x(point.step)},{axes.y(point.value + stderrs * point.stderr)}" for point in points]

    shapes = [f'<polyline points="{" ".join(corners(0))}"/>']
    if any(point.stderr for point in points):
        outline = [*corners(1), *reversed(corners(-1))]
        shapes.append(f'<polygon points="{" ".join(outline)}"/>')
    if len(points) <= _MOST_DOTS:
        shapes += [f'<circle cx="{axes.x(point.step)}" cy="{axes.y(point.value)}" r="2.5"/>' for point in points]
    return f'<g class="c{colour}">{"".join(shapes)}</g>'


def _thinned(axes: _Axes, curve: Curve) -> list[Point]:
    """Keeps the lowest and highest point of each column of pixels, so a long run stays small and keeps its spikes."""
    kept = set()
    for _, group in itertools.groupby(curve, lambda point: int(axes.x(point.step))):
        column = list(group)
        kept.add(min(column, key=lambda point: point.value))
        kept.add(max(column, key=lambda point: point.value))
    return sorted(kept)


def _ticks(low: float, high: float) -> list[float]:
    """Returns a few round numbers that enclose the range."""
    span = (high - low) or abs(high) or 1
    unit = 10 ** math.floor(math.log10(span / 5))
    size = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor * 5 >= span)
    first = math.floor(low / size)
    last = max(math.ceil(high / size), first + 1)
    return [index * size for index in range(first, last + 1)]
