"""What `trainer tune` prints at its end: a table of the trials, and the fastest settings."""

from collections.abc import Sequence

from entrypoint.planning.search import KEYS, Search, Settings, Trial, fastest, ranked
from trainer.errors import TrainerError
from trainer.util import console


def as_arguments(settings: Settings) -> str:
    """Returns the settings as they are written on a command line."""
    return " ".join(f"{key}={str(value).lower()}" for key, value in settings.items())


def report(search: Search, trials: Sequence[Trial], stopped: bool) -> None:
    """Prints the results. Unless the search was stopped, it raises an error if no trial has given one."""
    config = search.job.workload_at(1).config
    trials = search.allowed(trials)
    lines = _table(trials, tokens_per_step=config.train.global_batch_size * config.data.seq_len)
    has_more = bool(search.next_after(trials))
    if has_more:
        why = "Stopped" if stopped else "The time budget is spent"
        lines.append(f"{why}. The same command tries the rest.")
    console.say("\n".join(["", *lines, ""]))

    best = fastest(trials)
    if best:
        own_step_s = next((trial.step_s for trial in ranked(trials) if trial.settings == search.own), None)
        gain = ""
        if own_step_s and best.step_s:
            gain = f", at {own_step_s / best.step_s:.2f}x the speed of the config's own"
        console.say(f"The fastest settings{gain}:\n{as_arguments(best.settings)}")
    elif not stopped:
        advice = " Raise --minutes." if has_more else ""
        raise TrainerError(f"No trial has run to its end.{advice}")


def _table(trials: Sequence[Trial], tokens_per_step: int) -> list[str]:
    """Returns a line for each trial, under a header. All columns but the last, the failure, are aligned right."""
    short_keys = [key.partition(".")[2] for key in KEYS]
    rows = [[*short_keys, "step s", "tokens/s", "peak GiB", ""]]
    rows += [_row(trial, tokens_per_step) for trial in ranked(trials)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = []
    for *cells, failure in rows:
        aligned = [cell.rjust(width) for cell, width in zip(cells, widths[:-1], strict=True)]
        lines.append("  ".join([*aligned, failure]).rstrip())
    return lines


def _row(trial: Trial, tokens_per_step: int) -> list[str]:
    settings = [str(trial.settings[key]).lower() for key in KEYS]
    speed = ["-", "-"]
    if trial.step_s:
        speed = [f"{trial.step_s:.4g}", f"{tokens_per_step / trial.step_s:,.0f}"]
    peak = f"{trial.peak_memory_bytes / 2**30:.2f}" if trial.peak_memory_bytes else "-"
    return [*settings, *speed, peak, trial.failure or ""]
