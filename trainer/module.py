"""The LightningModule, for every backend.

To Lightning a batch is a whole step, with all of its micro-batches, so every interval counts updates.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import pytorch_lightning as pl
import torch
from pytorch_lightning.plugins.environments import LightningEnvironment

from trainer.backends.base import Backend
from trainer.data.batches import Batch
from trainer.schedule import learning_rate


@dataclass
class Update:
    step: int
    lr: float
    report: torch.Tensor  # [loss, gradient norm], still on the device.


class StepGates:
    """The points at which a step can be given up. These ones are always open."""

    def may_begin_micro_batch(self) -> bool:
        return True

    def may_update(self, whole: bool) -> bool:
        """All ranks call it once a step. `whole` says whether this one ran all of its micro-batches."""
        return whole


class Pretraining(pl.LightningModule):
    def __init__(self, backend: Backend, steps_done: int, on_micro_batch: Callable[[], None]) -> None:
        super().__init__()
        self.automatic_optimization = False
        self.backend = backend
        self.model = backend.model_part
        self.steps_done = steps_done
        self.on_micro_batch = on_micro_batch
        self.gates = StepGates()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return self.backend.optimizer

    def training_step(self, batch: Batch, batch_idx: int) -> dict[str, Update]:
        """Returns no update where a stop has dropped the step. The weights and Adam's moments are then untouched."""
        job = self.backend.job
        step = self.steps_done + batch_idx + 1
        self.on_micro_batch()
        # Gradients are averaged over data-parallel ranks, so this gives each counted token of the step equal weight.
        scale = job.layout.world_size / self.backend.hosts.sum([batch.counted_tokens])[0]
        loss, whole = self.backend.new_total(), True
        for tokens, labels in batch.micro_batches():
            if not (whole := self.gates.may_begin_micro_batch()):
                break
            loss = loss + self._accumulate(tokens, labels, scale)
            self._end_micro_batch()
        if not self.gates.may_update(whole):
            return {}
        lr = learning_rate(job.config.optim, step, job.config.train.max_steps)
        return {"update": Update(step, lr, self.backend.update(loss, lr))}

    @torch.no_grad()
    def held_out_loss(self, batches: Iterable[Batch]) -> tuple[float, int]:
        """The summed loss and the counted tokens, over all ranks."""
        loss, counted = self.backend.new_total(), 0
        for batch in batches:
            counted += batch.counted_tokens
            for tokens, labels in batch.micro_batches():
                loss = loss + self._summed_loss(tokens, labels)
                self._end_micro_batch()
        self.backend.end_evaluation()
        total, count = self.backend.hosts.sum([self.backend.read([loss])[0][0], counted])
        tp = self.backend.job.layout.tp
        return total / tp, round(count / tp)

    def fit(self, batches: Iterable[Batch], callback: pl.Callback) -> None:
        if isinstance(callback, StepGates):
            self.gates = callback
        trainer = pl.Trainer(
            strategy=self.backend,
            accelerator="cpu",  # The backend places everything itself.
            devices=1,
            plugins=[LightningEnvironment()],  # Otherwise it would guess one from Slurm's or MPI's variables.
            callbacks=[callback],
            max_epochs=1,
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
            use_distributed_sampler=False,
        )
        # Lightning's SIGTERM handler ends the loop on each rank alone, which hangs the others. It has no switch.
        connector: Any = trainer._signal_connector
        connector.register_signal_handlers = lambda: None
        trainer.fit(self, batches)

    def _summed_loss(self, tokens: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        return self.model(tokens.to(self.backend.device), labels.to(self.backend.device))

    def _accumulate(self, tokens: torch.Tensor, labels: torch.Tensor, scale: float) -> torch.Tensor:
        """A method of its own, so that no temporary is alive when a lazy device cuts the graph."""
        loss = self._summed_loss(tokens, labels) * scale
        self.manual_backward(loss)
        return loss.detach()

    def _end_micro_batch(self) -> None:
        self.backend.end_micro_batch()
        self.on_micro_batch()
