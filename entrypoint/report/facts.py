"""The table that `trainer status` prints: a label and a short text for each fact about a run."""

import itertools
import math
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

from entrypoint.report.summary import SavedStep, Summary

_CHECKPOINT = "Checkpoint "


def side_by_side(summaries: Sequence[Summary]) -> list[list[str]]:
    """Returns a row for each fact: its label, and each run's value."""
    columns = [_facts(summary) for summary in summaries]
    if len(summaries) > 1:
        columns = [{"Run": summary.name} | facts for summary, facts in zip(summaries, columns, strict=True)]
    labels = list(dict.fromkeys(itertools.chain.from_iterable(columns)))
    labels.sort(key=lambda label: label.startswith(_CHECKPOINT))  # The checkpoints come last.
    return [[label, *(facts.get(label, "-") for facts in columns)] for label in labels]


def _facts(summary: Summary) -> dict[str, str]:
    figures = summary.to_json()
    checkpoints = {f"{_CHECKPOINT}{saved.step}": _describe_checkpoint(saved) for saved in summary.saved}
    return _progress(figures) | _speed(figures) | _health(summary, figures) | checkpoints


def _progress(figures: dict[str, Any]) -> dict[str, str]:
    facts = {"State": figures["state"], "Step": f"{figures['step']:,} of {figures['max_steps']:,}"}
    if figures["tokens"] is not None:
        facts["Tokens"] = f"{figures['tokens']:,}"
    for label, key in (("Loss", "loss"), ("Validation loss", "val_loss"), ("Bits per byte", "val_bits_per_byte")):
        if figures[key] is not None:
            facts[label] = f"{figures[key]:.4f}"
    for source, loss in figures["val_loss_by_source"].items():
        text = f"{math.nan if loss is None else loss:.4f}"
        bits = figures["val_bits_per_byte_by_source"].get(source)
        if bits:
            text += f", {bits:.4f} bits per byte"
        facts[f"Loss on {source}"] = text
    return facts


def _speed(figures: dict[str, Any]) -> dict[str, str]:
    facts = {}
    if figures["tokens_per_s"]:
        facts["Speed"] = f"{figures['tokens_per_s']:,.0f} tokens/s"
    if figures["seconds_left"]:
        facts["Time left"] = f"about {_duration(figures['seconds_left'])}"
    if figures["training_share"] is not None:
        facts["Training"] = f"{figures['training_share']:.0%} of the wall clock"
    if figures["peak_memory_bytes"]:
        facts["Peak memory"] = f"{figures['peak_memory_bytes'] / 2**30:.2f} GiB"
    if figures["slow_ranks"]:
        slow = figures["slow_ranks"][-1]
        ranks = ", ".join(map(str, slow["ranks"]))
        facts["Slow ranks"] = f"{ranks} on node {slow['node']} ({slow['host']}), at step {slow['step']}"
    return facts


def _health(summary: Summary, figures: dict[str, Any]) -> dict[str, str]:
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


def _describe_checkpoint(saved: SavedStep) -> str:
    losses = {"loss": saved.loss, "validation": saved.val_loss}
    parts = [f"{name} {value:.4f}" for name, value in losses.items() if value is not None]
    if not saved.good:
        parts.append("in a spike")
    return ", ".join(parts) or "no loss was logged"


def _duration(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))
