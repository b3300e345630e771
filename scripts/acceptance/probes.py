"""What the acceptance script plants in the ranks. None of it changes a graph."""

import json
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from trainer.distributed.control import NodeFolder
from trainer.loop.train_step import TrainStep

Original = Callable[[], Any]
Wrapper = Callable[[TrainStep, Original], Any]


def nan_at(step: int) -> None:
    """Swaps the last rank's rotary table, an input of the graph, for NaN. That reaches every gradient."""

    def poison(train_step: TrainStep, train: Original) -> Any:
        sound = train_step.backend.model_part.cos
        if train_step.groups.cpu_group.rank == train_step.groups.cpu_group.size - 1:
            train_step.backend.model_part.cos = torch.full(sound.shape, torch.nan).to(sound.device)
        outputs = train()
        train_step.backend.model_part.cos = sound
        return outputs

    _around_step(step, poison)


def hold_inside(step: int, mark: str) -> None:
    """Keeps the ranks after the step's first micro-batch, until their entrypoint has passed on a stop."""

    def hold(_train_step: TrainStep, end: Original) -> None:
        end()
        Path(mark).touch()
        while not NodeFolder(Path(sys.argv[-1])).stop_requested:
            time.sleep(0.01)

    _around_step(step, _around_micro_batch_ends(hold))


def time_tracing(step: int, out: str) -> None:
    """Waits for the XLA device after each micro-batch of the step, so that its time and the host's lie apart."""
    idle_since = None

    def measure(train_step: TrainStep, end: Original) -> None:
        nonlocal idle_since
        end()
        handed_over = time.perf_counter()
        # The runtime queues graphs, so only reading one of the graph's results shows when it has run.
        train_step.backend.read([min(train_step.backend.gradient_sums, key=torch.numel)])
        if idle_since and os.environ["RANK"] == "0":
            with Path(out).open("a") as stream:
                times = {"host_s": handed_over - idle_since, "device_s": time.perf_counter() - handed_over}
                print(json.dumps(times), file=stream)
        idle_since = time.perf_counter()

    _around_step(step, _around_micro_batch_ends(measure))


def _around_step(step: int, wrapper: Wrapper) -> None:
    run = TrainStep.run

    def wrapped(train_step: TrainStep, batch: Any, number: int, *others: Any) -> Any:
        if number != step:
            return run(train_step, batch, number, *others)
        return wrapper(train_step, lambda: run(train_step, batch, number, *others))

    TrainStep.run = wrapped


def _around_micro_batch_ends(wrapper: Wrapper) -> Wrapper:
    """Returns a wrapper for a step that puts `wrapper` around the end of each of its micro-batches."""

    def during_step(train_step: TrainStep, train: Original) -> Any:
        end = train_step.backend.end_micro_batch
        train_step.backend.end_micro_batch = lambda: wrapper(train_step, end)
        outputs = train()
        del train_step.backend.end_micro_batch
        return outputs

    return during_step
