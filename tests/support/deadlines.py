"""Lets a test decide when a deadline is near, however slowly its machine runs."""

import json
import threading
from datetime import UTC, datetime
from types import SimpleNamespace

import pytorch_lightning as pl

from tests.support.command import wait_until
from trainer.job import deadline

STOP_AT = "run.stop_at=2100-01-31T11:00Z"
END = datetime(2100, 1, 31, 11, tzinfo=UTC).timestamp()


def clock_jumps(rank, step):
    entry = {"class_path": "tests.support.deadlines.ClockJumps", "init_args": {"rank": rank, "step": step}}
    return f"train.callbacks={json.dumps([entry])}"


class ClockJumps(pl.Callback):
    """After a step, one rank's clock jumps to 10 s before the deadline."""

    def __init__(self, rank, step):
        self.rank = rank
        self.step = step

    def on_train_batch_end(self, trainer, *_):
        if trainer.global_rank == self.rank and trainer.global_step == self.step:
            deadline.time = SimpleNamespace(time=lambda: END - 10)
            # The watch ends once it has asked for the stop.
            wait_until(lambda: all(thread.name != "deadline watch" for thread in threading.enumerate()))
