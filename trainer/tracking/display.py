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
    "val_bits_per_byte": ".4f",
}


def format_line(record: Record) -> str:
    """Returns a step as `name=value` pairs. Step 0 has only an evaluation to show."""
    shown = [name for name in _FORMATS if name in record]
    if record.get("step") == 0:
        shown = [name for name in shown if name.startswith(("step", "val_"))]
    return " ".join(f"{name}={_number(record[name], _FORMATS[name])}" for name in shown)


def format_lines(record: Record) -> str:
    """Adds a line for each held-out source. Those never begin with `step=`, by which programs find the others."""
    lines = [format_line(record)]
    bits = record.get("val_bits_per_byte_by_source", {})
    for name, loss in record.get("val_loss_by_source", {}).items():
        per_byte = f", {_number(bits[name], '.4f')} bits per byte" if name in bits else ""
        lines.append(f"  Held-out loss on {name}: {_number(loss, '.4f')}{per_byte}")
    return "\n".join(lines)


def _number(value: float | None, spec: str) -> str:
    return "nan" if value is None else format(value, spec)


@contextlib.contextmanager
def step_display(steps_done: int, last_step: int, tokens_per_step: int) -> Iterator[Callable[[Record], None]]:
    """Gives a function that shows a logged step."""
    if not sys.stdout.isatty():
        yield lambda record: console.say(format_lines(record))
        return

    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

    bar = Progress(TextColumn("step"), MofNCompleteColumn(), BarColumn(), TextColumn("{task.description}"))
    task = bar.add_task("starting", total=last_step, completed=steps_done)

    before: Record = {}

    def show(record: Record) -> None:
        nonlocal tokens_per_step
        if "val_loss" in record:
            console.say(format_lines(record))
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
