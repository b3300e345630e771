"""Shows the logged steps: a progress bar on a terminal, and otherwise one line each in a fixed format."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any

from trainer.util import console

Record = dict[str, Any]
_FORMATS = {
    "step": "d",
    "loss": ".4f",
    "grad_norm": ".4f",
    "lr": ".3e",
    "tokens": "d",
    "tokens_per_s": ".0f",
    "mfu": ".4f",
    "val_loss": ".4f",
}


def format_line(record: Record) -> str:
    return " ".join(
        f"{name}={'nan' if record[name] is None else format(record[name], spec)}"
        for name, spec in _FORMATS.items()
        if name in record
    )


@contextlib.contextmanager
def step_display(steps_done: int, last_step: int, tokens_per_step: int) -> Iterator[Callable[[Record], None]]:
    if not sys.stdout.isatty():
        yield lambda record: console.say(format_line(record))
        return

    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

    bar = Progress(TextColumn("step"), MofNCompleteColumn(), BarColumn(), TextColumn("{task.description}"))
    task = bar.add_task("starting", total=last_step, completed=steps_done)

    def show(record: Record) -> None:
        if "val_loss" in record:
            console.say(format_line(record))
        rate = record["tokens_per_s"]
        left = timedelta(seconds=round((last_step - record["step"]) * tokens_per_step / rate))
        loss = "skipped" if record["loss"] is None else f"loss {record['loss']:.4f}"
        bar.update(task, completed=record["step"], description=f"{loss}  {rate:,.0f} tokens/s  {left} left")

    try:
        bar.start()
        yield show
    finally:
        with contextlib.suppress(OSError):  # After SIGHUP the terminal is gone, and the run has stopped in good order.
            bar.stop()
