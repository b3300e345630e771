"""One run, or several, as an HTML page that needs no script and no network."""

import math
from html import escape

from entrypoint.report.facts import side_by_side
from entrypoint.report.plot import COLOURS, Point, plot
from entrypoint.report.summary import Summary

_PLOTS = {
    "loss": "Loss",
    "val_loss": "Validation loss",
    "val_bits_per_byte": "Validation, in bits per byte",
    "grad_norm": "Gradient norm",
    "lr": "Learning rate",
    "tokens_per_s": "Tokens per second",
}
_MAY_SPIKE = ("loss", "val_loss", "val_bits_per_byte", "grad_norm")
_MOST_CURVES = 24  # In one plot.
_STYLE = """
:root { color-scheme: light dark; font: 15px system-ui, sans-serif }
body { max-width: 1500px; margin: 1.5rem auto; padding: 0 1.5rem }
main { display: grid; grid-template-columns: repeat(auto-fill, minmax(min(400px, 100%), 1fr)); gap: 1rem 2rem }
h1 { font-size: 1.4rem } h2 { font-size: 1rem; margin: 0 0 .3rem } table { margin-top: 1.5rem }
th { text-align: left; font-weight: normal; opacity: .7; padding-right: 1rem; vertical-align: top }
td { overflow-wrap: anywhere; padding-right: 1.5rem } p { margin: .3rem 0; font-size: .9rem; overflow-wrap: anywhere }
text { fill: currentColor; font-size: 11px; opacity: .7 } span { margin-right: 1rem }
.grid { stroke: #8883 } .restart { stroke: #d9822b; color: #d9822b; stroke-dasharray: 4 3 }
.stage { stroke: #888; color: #888; stroke-width: 1.5 } .spike { stroke: #e03131; color: #e03131; stroke-width: 1.5 }
.rollback { stroke: #9c4dcc; color: #9c4dcc; stroke-width: 1.5; stroke-dasharray: 2 2 }
polyline { fill: none; stroke: currentColor; stroke-width: 1.5; stroke-linejoin: round } circle { fill: currentColor }
.c0 { color: #2f7ed8 } .c1 { color: #2f9e44 } .c2 { color: #c99700 } .c3 { color: #d6559d }
.c4 { color: #15aabf } .c5 { color: #a0672e } .c6 { color: #748ffc } .c7 { color: #82a01e }
"""


def render(summary: Summary, *others: Summary) -> str:
    """Returns the page: a plot for each metric, and then the table of facts."""
    runs = [summary, *others]
    name = escape(", ".join(run.name for run in runs))
    marks = {kind: [step for run in runs for step in run.marks[kind]] for kind in summary.marks}
    sections = [_section(runs, key, title, marks) for key, title in _PLOTS.items()]
    legend = "".join(f'<span class="{kind}">&#9474; {kind}</span>' for kind, steps in marks.items() if steps)
    rows = ("<tr><th>" + "<td>".join(map(escape, row)) for row in side_by_side(runs))
    return (
        f'<!doctype html><html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">'
        f"<title>{name}</title><style>{_STYLE}</style><h1>{name}</h1><main>{''.join(sections)}</main>"
        f"<p><span>Against the step.</span>{legend}</p><table>{''.join(rows)}</table></html>\n"
    )


def is_ours(content: bytes) -> bool:
    """Whether a file is such a page, or what a full disk has left of one."""
    return not content or b".restart { stroke:" in content


def _section(runs: list[Summary], key: str, title: str, marks: dict[str, list[int]]) -> str:
    """Plots one metric, with a curve for each run. A single run also gets a curve for each held-out source."""
    compares_runs = len(runs) > 1
    curves: dict[str, list[Point]] = {}
    ceiling = 0.0
    for run in runs:
        of_run = [(run.name if compares_runs else "all", _points(run, key))]
        if not compares_runs:
            of_run += _points_by_source(run, key).items()
        for name, points in of_run[:_MOST_CURVES]:
            if points:
                curves[name] = points
                ceiling = max(ceiling, _ceiling(run, points) if key in _MAY_SPIKE else math.inf)
    if not curves:
        return "" if key == "val_bits_per_byte" else f"<section><h2>{title}</h2><p>Not measured.</p></section>"

    last_step = max(1, *(run.step for run in runs))
    picture = plot(list(curves.values()), last_step, marks, title, ceiling)
    names = (f'<span class="c{index % COLOURS}">&#9679; {escape(name)}</span>' for index, name in enumerate(curves))
    legend = f"<p>{' '.join(names)}</p>" if len(curves) > 1 or compares_runs else ""
    return f"<section><h2>{title}</h2>{picture}{legend}</section>"


def _points(run: Summary, key: str) -> list[Point]:
    return [(record["step"], record[key]) for record in run.metrics if record.get(key) is not None]


def _points_by_source(run: Summary, key: str) -> dict[str, list[Point]]:
    by_source: dict[str, list[Point]] = {}
    for record in run.metrics:
        for source, value in record.get(f"{key}_by_source", {}).items():
            points = by_source.setdefault(source, [])
            if value is not None:
                points.append((record["step"], value))
    return by_source


def _ceiling(run: Summary, points: list[Point]) -> float:
    """Returns the highest value that a plot must show. A spike would press all others into a line at the bottom."""
    values = sorted(value for step, value in points if not run.is_in_spike(step))
    if not values:
        return points[0][1]
    ninth_decile = values[len(values) * 9 // 10]
    usual_range = ninth_decile - values[0]
    return min(values[-1], ninth_decile + 4 * usual_range)
