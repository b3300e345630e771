"""Lightning callbacks as users write them."""

import json
from pathlib import Path

import pytorch_lightning as pl


class Diary(pl.Callback):
    """Writes what it sees after each step to a file of its rank, with a count that it keeps across resumes."""

    def __init__(self, name: str = "diary", scale=1):
        self.name = name
        self.scale = scale
        self.steps_seen = 0

    def on_train_batch_end(self, trainer, pl_module, outputs, batch, batch_idx):
        self.steps_seen += 1
        line = {name: value.item() for name, value in trainer.callback_metrics.items()}
        line |= {"global_step": trainer.global_step, "scaled_count": self.steps_seen * self.scale}
        with Path(f"{self.name}-{trainer.global_rank}.jsonl").open("a") as stream:
            stream.write(json.dumps(line) + "\n")

    def state_dict(self):
        return {"steps_seen": self.steps_seen}

    def load_state_dict(self, state_dict):
        self.steps_seen = state_dict["steps_seen"]


class StopOnOneRank(pl.Callback):
    def __init__(self, rank, step):
        self.rank = rank
        self.step = step

    def on_train_batch_end(self, trainer, *_):
        if trainer.global_rank == self.rank and trainer.global_step == self.step:
            trainer.should_stop = True


class LogsGradients(pl.Callback):
    def on_before_optimizer_step(self, trainer, pl_module, optimizer):
        print("gradients")


class KeepsAPath(pl.Callback):
    def state_dict(self):
        return {"path": Path("here")}
