"""`trainer status`: prints the progress and health of one run or of several, and writes their page of plots."""

import argparse
import json
import os
from dataclasses import replace
from pathlib import Path

from entrypoint.report import page
from entrypoint.report.summary import Summary, read_summary, side_by_side
from trainer.config.load import absolute
from trainer.errors import InputError, Status
from trainer.runs.folder import CONFIG
from trainer.util import console


def run(options: argparse.Namespace) -> int:
    urls = [absolute(name) for name in (options.run, *options.others)]
    summaries = [read_summary(url) for url in urls]
    if len({summary.name for summary in summaries}) < len(summaries):
        summaries = [replace(summary, name=url) for summary, url in zip(summaries, urls, strict=True)]
    report = _write_page(summaries, urls[0], options.out) if options.out or not options.json else None
    if options.json:
        console.say(json.dumps([summary.to_json() for summary in summaries], indent=2))
        return Status.DONE
    rows = side_by_side(summaries)
    widths = [max(20, *(len(row[column]) for row in rows)) for column in range(len(rows[0]))]
    for row in [*rows, ["Report", str(report)]]:
        console.say("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=False)).rstrip())
    return Status.DONE


def _write_page(summaries: list[Summary], url: str, out: str | None) -> Path:
    own_folder = Path(url, CONFIG).exists() and os.access(url, os.W_OK) and not Path(url, ".metadata").exists()
    of_one = Path(url, "status.html") if own_folder else Path(f"{summaries[0].name}-status.html")
    report = Path(out or (of_one if len(summaries) == 1 else "comparison-status.html"))
    if not out and report.exists() and not page.is_ours(report.read_bytes()):
        raise InputError(f"{report} was not written by the trainer. Name another file with --out.")
    report.write_text(page.render(*summaries), encoding="utf-8")
    return report
