"""`trainer status`: prints how one run, several or a sweep are doing, and writes their page of plots."""

import argparse
import itertools
import json
import os
from dataclasses import replace
from pathlib import Path

from entrypoint.report import page
from entrypoint.report.comparison import different_settings, tokenizers_differ
from entrypoint.report.facts import side_by_side
from entrypoint.report.standing import short_names
from entrypoint.report.summary import Summary, read_summary
from entrypoint.sweep.definition import Sweep, read_sweep
from entrypoint.sweep.report import Report
from trainer.config.load import absolute
from trainer.errors import InputError, Status
from trainer.runs.folder import CONFIG, SWEEP
from trainer.util import console

_LEAST_COLUMN_WIDTH = 20


def run(options: argparse.Namespace) -> int:
    urls = [absolute(name) for name in (options.run, *options.others)]
    for url in urls:
        sweep = read_sweep(url)
        if sweep and options.others:
            raise InputError(f"{url} holds a sweep. Name it alone, or name the folders of its runs.")
        if sweep:
            return _show_sweep(sweep, url, options)

    summaries = [read_summary(url) for url in urls]
    if len({summary.name for summary in summaries}) < len(summaries):  # Their paths then tell them apart.
        short = short_names(urls)
        summaries = [replace(summary, name=short[url]) for summary, url in zip(summaries, urls, strict=True)]
    per_byte = tokenizers_differ(summaries)
    if options.json:
        if options.out:
            _write_page(summaries, per_byte, urls[0], options.out)
        runs = zip(summaries, different_settings(summaries), strict=True)
        figures = [summary.to_json() | {"different_settings": settings} for summary, settings in runs]
        console.say(json.dumps(figures, indent=2))
        return Status.DONE

    report = _write_page(summaries, per_byte, urls[0], options.out)
    rows = list(itertools.chain.from_iterable(side_by_side(summaries, per_byte)))
    widths = [max(_LEAST_COLUMN_WIDTH, *map(len, column)) for column in zip(*rows, strict=True)]
    for row in [*rows, ["Report", str(report)]]:
        cells = [cell.ljust(width) for cell, width in zip(row, widths, strict=False)]
        console.say("  ".join(cells).rstrip())
    return Status.DONE


def _show_sweep(sweep: Sweep, url: str, options: argparse.Namespace) -> Status:
    report = Report.read(sweep)
    console.say(json.dumps(report.to_json(), indent=2) if options.json else report.as_text())
    summaries = [row.summary for row in report.rows if row.summary]
    if summaries and (options.out or not options.json):
        written = _write_page(summaries, tokenizers_differ(summaries), url, options.out)
        if not options.json:
            console.say(f"\nReport: {written}")
    return Status.DONE


def _write_page(summaries: list[Summary], per_byte: bool, url: str, out: str | None) -> Path:
    report = Path(out) if out else _default_page(summaries, url)
    if not out and report.exists() and not page.is_ours(report.read_bytes()):
        raise InputError(f"{report} was not written by the trainer. Name another file with --out.")
    report.write_text(page.render(*summaries, per_byte=per_byte), encoding="utf-8")
    return report


def _default_page(summaries: list[Summary], url: str) -> Path:
    """The page of a run or a sweep goes into its own folder, if that can be written, and any other into this one."""
    if Path(url, SWEEP).exists() and os.access(url, os.W_OK):
        return Path(url, "status.html")
    if len(summaries) > 1:
        return Path("comparison-status.html")
    is_checkpoint = Path(url, ".metadata").exists()
    if Path(url, CONFIG).exists() and not is_checkpoint and os.access(url, os.W_OK):
        return Path(url, "status.html")
    return Path(f"{summaries[0].name}-status.html")
