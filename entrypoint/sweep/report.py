"""The comparison of a sweep's runs: as a table for people, and as JSON for scripts."""

import json
import shlex
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from datetime import timedelta
from typing import Any

from entrypoint.sweep.definition import TRAIN_LOSS, Sweep
from entrypoint.sweep.edges import Edge, find_edges
from entrypoint.sweep.keys import SEED
from entrypoint.sweep.ranking import Ranking, Setup, rank
from entrypoint.sweep.rows import Row, read_row
from trainer.config.interpolation import escape
from trainer.runs.folder import SWEEP, SWEEP_FORMAT
from trainer.storage.folder import open_folder

_SHOWN_SCORES = ("val_loss", "val_bits_per_byte", TRAIN_LOSS)  # Beside the one that ranks the runs.


@dataclass(frozen=True)
class Report:
    sweep: Sweep
    rows: list[Row]  # In the order of the grid.
    ranking: Ranking
    edges: list[Edge]

    @classmethod
    def of(cls, sweep: Sweep, rows: Sequence[Row]) -> "Report":
        ranking = rank(sweep, rows)
        edges = find_edges(sweep, ranking.setups, rows)
        return cls(sweep, list(rows), ranking, edges)

    @classmethod
    def read(cls, sweep: Sweep) -> "Report":
        """Reads the runs anew, since they may have come further than the sweep's file says."""
        return cls.of(sweep, [read_row(member) for member in sweep.members])

    @property
    def best(self) -> Row | None:
        return self.ranking.best.rows[0] if self.ranking.best else None

    @property
    def notes(self) -> list[str]:
        left_out = self.sweep.describe_runs_left_out()
        return [*self.ranking.notes, left_out] if left_out else self.ranking.notes

    @property
    def wider_command(self) -> str | None:
        """The sweep's command, with one more value beyond each edge.

        It names the sweep's present folder in full. From another working folder, it would otherwise train all anew.
        """
        if not self.edges:
            return None
        arguments = [argument for argument in self.sweep.arguments if not argument.startswith("run.dir=")]
        words = ["trainer", "sweep", *arguments, f"run.dir={escape(self.sweep.folder)}"]
        for axis in self.sweep.axes:
            wider = axis
            for edge in self.edges:
                if edge.key == axis.key:
                    wider = edge.widen(wider)
            words += ["--vary", wider.as_argument()]
        return shlex.join(words)

    def to_json(self) -> dict[str, Any]:
        sweep = self.sweep
        return {
            "format": SWEEP_FORMAT,  # It comes first, since the file is known by its beginning.
            "folder": sweep.folder,
            "checkpoint_dir": sweep.checkpoint_dir,
            "arguments": sweep.arguments,
            "varied": [asdict(axis) for axis in sweep.axes],
            "metric": sweep.metric,
            "complete": self.ranking.is_complete,
            "best": self.best.member.name if self.best else None,
            "edges": [asdict(edge) for edge in self.edges],
            "wider_command": self.wider_command,
            "notes": self.notes,
            "runs": [self._run_as_json(row) for row in self.rows],
        }

    def save(self) -> None:
        """Writes the sweep's file."""
        content = json.dumps(self.to_json(), indent=2).encode() + b"\n"
        for url in self.sweep.places:
            open_folder(url).write(SWEEP, content)

    def as_text(self) -> str:
        reasons = [f"{row.member.name}: {row.message.splitlines()[0]}" for row in self.rows if row.message]
        verdict = self._describe_best(self.ranking.best) if self.ranking.best else []
        paragraphs = [self._table(), reasons, [*verdict, *self.notes], self._describe_edges()]
        return "\n\n".join("\n".join(lines) for lines in paragraphs if lines)

    def _rank_of(self, row: Row) -> int | None:
        return next((place for place, ranked in enumerate(self.ranking.ranked, 1) if ranked is row), None)

    def _run_as_json(self, row: Row) -> dict[str, Any]:
        recorded_s = row.record.seconds if row.record else 0.0
        return asdict(row.member) | {
            "state": row.state,
            "message": row.message,
            "rank": self._rank_of(row),
            "score": row.value_of(self.sweep.metric),
            "val_loss": row.value_of("val_loss"),
            "train_loss": row.value_of(TRAIN_LOSS),
            "scores": {name: score.value for name, score in row.scores.items()},
            "step": row.step,
            "max_steps": row.summary.max_steps if row.summary else None,
            "tokens": row.tokens,
            "seconds": max(recorded_s, row.training_s),  # A job that was killed has recorded none.
            "training_seconds": row.training_s,
        }

    def _table(self) -> list[str]:
        """Returns a line for each run under a header, with the ranked runs first."""
        metric = self.sweep.metric
        others = [name for name in _SHOWN_SCORES if name != metric and any(name in row.scores for row in self.rows)]
        scores = [metric, *others]
        header = ["rank", *(axis.key for axis in self.sweep.axes), "state", *scores, "steps", "tokens", "time"]
        unranked = [row for row in self.rows if self._rank_of(row) is None]
        lines = [header, *(self._cells(row, scores) for row in [*self.ranking.ranked, *unranked])]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        return ["  ".join(map(str.ljust, cells, widths)).rstrip() for cells in lines]

    def _cells(self, row: Row, scores: Sequence[str]) -> list[str]:
        values = [row.value_of(name) for name in scores]
        progress = ["-", "-", "-"]
        if row.summary or row.result:
            progress = [f"{row.step:,}", f"{row.tokens:,}", str(timedelta(seconds=round(row.training_s)))]
        return [
            str(self._rank_of(row) or "-"),
            *self._as_typed(row.member.values).values(),
            row.state,
            *("-" if value is None else f"{value:.4f}" for value in values),
            *progress,
        ]

    def _as_typed(self, values: dict[str, Any]) -> dict[str, str]:
        """Returns the values of varied keys as the command line gave them."""
        return {
            axis.key: next(choice.text for choice in axis.choices if choice.value == values[axis.key])
            for axis in self.sweep.axes
            if axis.key in values
        }

    def _describe_best(self, best: Setup) -> list[str]:
        texts = self._as_typed(best.rows[0].member.values)
        result = f"{self.sweep.metric} {best.value:.4f}"
        if len(best.rows) > 1:
            del texts[SEED]
            result += f" as the mean of {len(best.rows)} seeds"
        return [f"The best is {_as_settings(texts)}, with {result}.", f"Its run is in {best.rows[0].member.folder}"]

    def _describe_edges(self) -> list[str]:
        if not self.wider_command:
            return []
        lines = [self._describe_edge(edge) for edge in self.edges]
        return [*lines, "This command widens the sweep, and trains only the new runs:", self.wider_command]

    def _describe_edge(self, edge: Edge) -> str:
        subject = f"The best {edge.key}"
        if edge.among:
            subject += f" with {_as_settings(self._as_typed(edge.among))}"
        return f"{subject} lies at the edge: it is the {edge.side} of those tried. A better one may lie beyond."


def _as_settings(texts: dict[str, str]) -> str:
    return shlex.join(f"{key}={text}" for key, text in texts.items())
