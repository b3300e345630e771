"""The table that `trainer status` prints: a label and a short text for each fact about a run."""

import itertools
from collections.abc import Sequence
from datetime import timedelta
from typing import Any, NamedTuple

from entrypoint.report.comparison import different_settings
from entrypoint.report.standing import short_names
from entrypoint.report.summary import SavedStep, Summary
from trainer.metric_table import Reading
from trainer.tracking.lines import earliest_change, format_score

Facts = dict[str, str]
Rows = list[list[str]]  # Each has a label, and then each run's value.
WORSE_LABEL = "Worse"
_SOURCES_SHOWN = 6


class Table(NamedTuple):
    """The parts of the table, in their order."""

    answer: Rows  # What the run is, how far it has come, and whether it is better than where it began.
    settings: Rows  # Those in which several runs differ.
    scores: Rows
    health: Rows


def side_by_side(summaries: Sequence[Summary], per_byte: bool) -> Table:
    """With `per_byte`, as for runs with different tokenizers, bits per byte replace all losses for a token."""
    runs = [(summary, summary.to_json()) for summary in summaries]
    health = _rows([_speed(figures) | _health(summary, figures) for summary, figures in runs])
    checkpoints = _rows([_checkpoints(summary, shows_losses=not per_byte) for summary in summaries])
    answer = _rows([_what_it_is(summary) | _progress(figures) for summary, figures in runs])
    answer += _rows([_verdict(summary) for summary in summaries])
    answer += _rows([_best_checkpoint(summary) for summary in summaries])
    return Table(
        answer=answer,
        settings=_rows(different_settings(summaries)),
        scores=_rows([_scores(summary, per_byte) for summary in summaries]),
        health=health + checkpoints,
    )


def _rows(columns: Sequence[Facts]) -> Rows:
    labels = dict.fromkeys(itertools.chain.from_iterable(columns))
    return [[label, *(facts.get(label, "-") for facts in columns)] for label in labels]


def _what_it_is(summary: Summary) -> Facts:
    settings = summary.settings
    if summary.began_after:
        model = f"a branch from step {summary.began_after:,} of another run"
    elif settings.get("model.init_from"):
        model = f"continued from {settings['model.init_from']}"
    else:
        model = f"{settings.get('model.config')}, from scratch"
    if settings.get("lora.rank", "0") != "0":
        model += f", with LoRA of rank {settings['lora.rank']}"
    facts = {"Run": summary.name, "Model": model}
    if summary.checkpoint:
        facts["Parameters"] = f"{summary.checkpoint.manifest.shape.parameter_count:,}"

    sources = list(short_names(settings.get("data.names") or settings.get("data.path") or ()).values())
    data = ", ".join(sources[:_SOURCES_SHOWN])
    if len(sources) > _SOURCES_SHOWN:
        data += f", and {len(sources) - _SOURCES_SHOWN:,} more"
    return facts | {"Data": data or "-"}


def _progress(figures: dict[str, Any]) -> Facts:
    facts = {"State": figures["state"], "Step": f"{figures['step']:,} of {figures['max_steps']:,}"}
    if figures["tokens"] is not None:
        budget = f" of {figures['max_tokens']:,}" if figures["max_tokens"] else ""
        facts["Tokens"] = f"{figures['tokens']:,}{budget}"
    if figures["seconds_left"]:
        facts["Time left"] = f"about {_duration(figures['seconds_left'])}"
    return facts


def _verdict(summary: Summary) -> Facts:
    standing = summary.standing
    short = short_names(reading.subject for reading in standing.scores if reading.subject)
    facts = {"Since the start": standing.verdict}
    for label, names in ((WORSE_LABEL, standing.worse), ("Better", standing.better)):
        if names:
            facts[label] = ", ".join(short.get(name, name) for name in names)
    return facts


def _best_checkpoint(summary: Summary) -> Facts:
    if not summary.best:
        return {}
    score_name = summary.settings["checkpoint.keep_best"]
    return {"Best checkpoint": f"step {summary.best.step:,}, with {score_name} {summary.best.value:.4f}"}


def _scores(summary: Summary, per_byte: bool) -> Facts:
    """Returns the training loss and the newest scores. With `per_byte`, it leaves out all losses for a token."""
    facts = {"Losses in": "bits per byte, as the tokenizers differ"} if per_byte else _training_loss(summary)
    scores = [each for each in summary.standing.scores if not (per_byte and each.metric.key == "val_loss")]
    short = short_names(reading.subject for reading in scores if reading.subject)
    by_label: dict[str, list[Reading]] = {}
    for reading in scores:
        if reading.subject is None:
            label = reading.metric.title
        elif reading.metric.per == "source":
            label = f"Loss on {short[reading.subject]}"
        else:
            label = f"{reading.subject}: {reading.metric.key}"
        by_label.setdefault(label, []).append(reading)

    of_all = earliest_change(scores)
    for label, of_label in sorted(by_label.items(), key=lambda item: _place(item[1][0], list(short))):
        facts[label] = ", ".join(map(_describe_score, of_label))
        own = earliest_change(of_label)
        if own and of_all and own.origin != of_all.origin:  # A stage has brought this source.
            facts[label] += f" since {own.origin}"
    return facts


def _place(reading: Reading, subjects: list[str]) -> int:
    """The totals come first, and the scores of one task stay together."""
    return subjects.index(reading.subject) if reading.subject else -1


def _describe_score(reading: Reading) -> str:
    needs_unit = reading.subject and reading.metric.key == "val_bits_per_byte"
    return format_score(reading) + (f" {reading.metric.unit}" if needs_unit else "")


def _training_loss(summary: Summary) -> Facts:
    loss = summary.newest("loss")
    return {} if loss is None else {"Loss": f"{loss:.4f}"}


def _speed(figures: dict[str, Any]) -> Facts:
    facts = {}
    if figures["tokens_per_s"]:
        facts["Speed"] = f"{figures['tokens_per_s']:,.0f} tokens/s"
    if figures["training_share"] is not None:
        facts["Training"] = f"{figures['training_share']:.0%} of the wall clock"
    if figures["peak_memory_bytes"]:
        facts["Peak memory"] = f"{figures['peak_memory_bytes'] / 2**30:.2f} GiB"
    if figures["slow_ranks"]:
        slow = figures["slow_ranks"][-1]
        ranks = ", ".join(map(str, slow["ranks"]))
        facts["Slow ranks"] = f"{ranks} on node {slow['node']} ({slow['host']}), at step {slow['step']}"
    return facts


def _health(summary: Summary, figures: dict[str, Any]) -> Facts:
    skipped = summary.skipped
    facts = {
        "Last good checkpoint": figures["last_good_checkpoint"] or "none",
        "Restarts": str(figures["restarts"]),
        "Time lost": _duration(figures["seconds_lost"]),
        "Skipped steps": f"{len(skipped)}, the last at step {skipped[-1]}" if skipped else "0",
    }
    if figures["stages"]:
        facts["Stage"] = f"began after step {figures['stages'][-1]}"
    if summary.spikes:
        spike = summary.spikes[-1]
        facts["Spikes"] = f"{len(summary.spikes)}, the last at step {spike.step}: {spike.outcome}"
    if summary.rollbacks:
        rollback = summary.rollbacks[-1]
        facts["Rollbacks"] = f"{len(summary.rollbacks)}, the last from step {rollback.from_step} to {rollback.to_step}"
    return facts


def _checkpoints(summary: Summary, shows_losses: bool) -> Facts:
    return {f"Checkpoint {saved.step}": _describe_checkpoint(saved, shows_losses) for saved in summary.saved}


def _describe_checkpoint(saved: SavedStep, shows_losses: bool) -> str:
    losses = {"loss": saved.loss, "validation": saved.val_loss} if shows_losses else {}
    parts = [f"{name} {value:.4f}" for name, value in losses.items() if value is not None]
    if not saved.good:
        parts.append("in a spike")
    return ", ".join(parts) or "saved"


def _duration(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))
