"""One run, or several, as an HTML page that needs no script and no network."""

from html import escape

from entrypoint.report.curves import Chart, charts_by_section
from entrypoint.report.facts import WORSE_LABEL, Rows, side_by_side
from entrypoint.report.plot import COLOURS, Frame, plot
from entrypoint.report.summary import Summary
from trainer.tracking.lines import format_score

_MOST_PLOTS = 60  # Under one heading.
_STYLE = """
:root { color-scheme: light dark; font: 15px/1.4 system-ui, sans-serif }
body { max-width: 1500px; margin: 1.5rem auto; padding: 0 1rem }
.plots { display: grid; grid-template-columns: repeat(auto-fill, minmax(min(340px, 100%), 1fr)); gap: 1.2rem 2rem }
h1, h3, p, td { overflow-wrap: anywhere } h1 { font-size: 1.4rem } h2 { font-size: 1.15rem; margin: 2rem 0 .6rem }
h3 { font-size: 1rem; margin: 0 } p { margin: .2rem 0; font-size: .9rem } span { margin-right: 1rem }
table { border-collapse: collapse } td, th { padding: .2rem 1rem .2rem 0; vertical-align: top; min-width: 5.5rem }
th { text-align: left; font-weight: normal; opacity: .7 } tr + tr { border-top: 1px solid #8882 }
.wide { overflow-x: auto } .worse { color: #e03131; font-weight: 600 } text { fill: currentColor; font-size: 12px }
.grid { stroke: #8883 } .restart { stroke: #d9822b; color: #d9822b; stroke-dasharray: 4 3 }
.stage { stroke: #888; color: #888; stroke-width: 1.5 } .spike { stroke: #e03131; color: #e03131; stroke-width: 1.5 }
.rollback { stroke: #9c4dcc; color: #9c4dcc; stroke-width: 1.5; stroke-dasharray: 2 2 }
polyline { fill: none; stroke: currentColor; stroke-width: 1.5; stroke-linejoin: round } circle { fill: currentColor }
polygon { fill: currentColor; opacity: .15 }
.c0 { color: #2f7ed8 } .c1 { color: #2f9e44 } .c2 { color: #c99700 } .c3 { color: #d6559d }
.c4 { color: #15aabf } .c5 { color: #a0672e } .c6 { color: #748ffc } .c7 { color: #82a01e }
"""


def render(summary: Summary, *others: Summary, per_byte: bool = False) -> str:
    """Returns the page: the answer, then the plots, and then the other facts."""
    runs = [summary, *others]
    name = escape(", ".join(run.name for run in runs))
    table = side_by_side(runs, per_byte)
    header = table.answer[:1] if others else []  # The runs' names.
    parts = [f"<h1>{name}</h1>", _table(header + table.answer[1:])]
    if table.settings:
        parts += ["<h2>Settings that differ</h2>", _table(header + table.settings)]
    parts += _sections(runs, per_byte)
    parts += ["<h2>Newest values</h2>", _table(header + table.scores), "<h2>Health</h2>", _table(header + table.health)]
    return (
        '<!doctype html><html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">'
        f"<title>{name}</title><style>{_STYLE}</style>{''.join(parts)}</html>\n"
    )


def is_ours(content: bytes) -> bool:
    """Whether a file is such a page, or what a full disk has left of one."""
    return not content or b".restart { stroke:" in content


def _table(rows: Rows) -> str:
    lines = []
    for label, *values in rows:
        opening = '<tr class="worse">' if label == WORSE_LABEL else "<tr>"
        lines.append(f"{opening}<th>{escape(label)}" + "".join(f"<td>{escape(value)}" for value in values))
    return f'<div class="wide"><table>{"".join(lines)}</table></div>'


def _sections(runs: list[Summary], per_byte: bool) -> list[str]:
    marks = {kind: [step for run in runs for step in run.marks[kind]] for kind in runs[0].marks}
    last_step = max(1, *(run.step for run in runs))
    legend = "".join(f'<span class="{kind}">&#9474; {kind}</span>' for kind, steps in marks.items() if steps)

    parts = []
    if per_byte:
        parts.append("<p>The tokenizers differ, so the plots show bits per byte, and no loss for a token.</p>")
    for heading, charts in charts_by_section(runs, per_byte).items():
        if not charts:
            continue
        figures = [_figure(chart, runs, last_step, marks) for chart in charts[:_MOST_PLOTS]]
        parts.append(f"<h2>{heading}</h2>")
        if heading == "Tasks":
            parts.append("<p>A band shows one standard error on each side.</p>")
        parts.append(f'<p>{legend}</p><div class="plots">{"".join(figures)}</div>')
        if len(charts) > _MOST_PLOTS:
            parts.append(f"<p>{len(charts) - _MOST_PLOTS:,} more plots are left out. TensorBoard has them all.</p>")
    return parts


def _figure(chart: Chart, runs: list[Summary], last_step: int, marks: dict[str, list[int]]) -> str:
    frame = Frame(chart.title, chart.metric.unit, last_step, chart.ceiling)
    captions = "".join(_caption(chart, number, runs) for number in chart.curves)
    return f"<section><h3>{escape(chart.title)}</h3>{plot(chart.curves, frame, marks)}{captions}</section>"


def _caption(chart: Chart, number: int, runs: list[Summary]) -> str:
    """Names a curve's run if there are several, and gives its newest score."""
    words = []
    if len(runs) > 1:
        words.append(f'<span class="c{number % COLOURS}">&#9679; {escape(runs[number].name)}</span>')
    reading = chart.newest.get(number)
    if reading:
        words.append(f"<span>{format_score(reading)}</span>")
    if reading and reading.change and (reading.is_worse or reading.is_better):
        than = reading.change.than
        words.append(f'<span class="worse">worse {than}</span>' if reading.is_worse else f"<span>better {than}</span>")
    return f"<p>{' '.join(words)}</p>" if words else ""
