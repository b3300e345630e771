"""Shows the logged steps: a progress bar on a terminal, and otherwise lines in a fixed format."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from datetime import timedelta

from trainer.metric_table import Record, is_evaluation
from trainer.tracking.lines import detail_lines, step_line, warning_of
from trainer.util import console


def show_record(record: Record) -> None:
    console.say("\n".join([step_line(record), *detail_lines(record)]))
    warning = warning_of(record)
    if warning:
        console.warn(warning)


@contextlib.contextmanager
def step_display(steps_done: int, last_step: int, tokens_per_step: int) -> Iterator[Callable[[Record], None]]:
    """Gives a function that shows a logged step."""
    if not sys.stdout.isatty():
        yield show_record
        return

    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

    bar = Progress(TextColumn("step"), MofNCompleteColumn(), BarColumn(), TextColumn("{task.description}"))
    task = bar.add_task("starting", total=last_step, completed=steps_done)

    before: Record = {}

    def show(record: Record) -> None:
        nonlocal tokens_per_step
        if is_evaluation(record):
            show_record(record)
        tokens_per_s = record.get("tokens_per_s")
        if not tokens_per_s:  # Step 0 has only an evaluation.
            return
        if before:  # A new phase may have changed the size of a step.
            tokens_per_step = (record["tokens"] - before["tokens"]) // max(1, record["step"] - before["step"])
        before.update(record)
        tokens_left = (last_step - record["step"]) * tokens_per_step
        left = timedelta(seconds=round(tokens_left / tokens_per_s))
        loss = "skipped" if record["loss"] is None else f"loss {record['loss']:.4f}"
        bar.update(task, completed=record["step"], description=f"{loss}  {tokens_per_s:,.0f} tokens/s  {left} left")

    try:
        bar.start()
        yield show
    finally:
        with contextlib.suppress(OSError):  # After SIGHUP the terminal is gone, and the run has stopped in good order.
            bar.stop()
