"""The loop over a step's micro-batches: one after the other, or through a pipeline."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import torch

from trainer.batches import Batch, MicroBatch
from trainer.job.workload import Workload
from trainer.model.stages import PipelineStage

if TYPE_CHECKING:
    from trainer.backends.base import Backend


@dataclass
class StepWork:
    """One step's micro-batches, as this rank works through them."""

    batch: Batch
    scale: float  # The factor of each micro-batch's summed loss.
    may_begin: Callable[[int], bool]  # Gets each micro-batch's number once, in order, until it has refused one.
    on_progress: Callable[[], None]
    _answers: list[bool] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.batch.tokens)

    def admits(self, number: int) -> bool:
        """Whether a micro-batch is to run. Ask before all that touches it, a send or a receive too."""
        while len(self._answers) <= number:
            none_refused = not self._answers or self._answers[-1]
            next_number = len(self._answers)
            self._answers.append(none_refused and self.may_begin(next_number))
        return self._answers[number]


class MicroBatchRunner:
    """Runs each micro-batch through the whole model before the next begins."""

    def __init__(self, backend: "Backend", workload: Workload) -> None:
        self.backend = backend
        self.workload = workload

    def train(self, work: StepWork) -> torch.Tensor:
        """Adds up the gradients of the admitted micro-batches. Returns this rank's part of their scaled loss."""
        loss = self.backend.zero_loss()
        for number in range(len(work)):
            if not work.admits(number):
                break
            self.backend.before_backward(is_last=number + 1 == len(work))
            loss = loss + self._accumulate(work.batch[number], work.scale)
            self.backend.end_micro_batch()
            work.on_progress()
        if self.workload.config.parallel.keep_gathered:
            self.backend.release_weights()
        return loss

    def evaluate(self, micro_batches: Iterable[MicroBatch], on_progress: Callable[[], None]) -> torch.Tensor:
        """Runs the forward pass alone. Returns this rank's part of the summed loss."""
        loss = self.backend.zero_loss()
        for micro_batch in micro_batches:
            loss = loss + self._forward(micro_batch)
            self.backend.end_micro_batch()
            on_progress()
        return loss

    def _accumulate(self, micro_batch: MicroBatch, scale: float) -> torch.Tensor:
        """Adds one micro-batch to the gradients. Its temporaries die here, before a lazy device cuts the graph."""
        loss = self._forward(micro_batch) * scale
        loss.backward()
        return loss.detach()

    def _forward(
        self, micro_batch: MicroBatch, stage: PipelineStage | None = None, hidden: torch.Tensor | None = None
    ) -> torch.Tensor:
        """Runs the whole model, or a stage on the `hidden` states from the one before."""
        backend = self.backend
        tokens, labels, starts = micro_batch
        inputs = backend.place(tokens) if hidden is None else hidden
        targets = backend.place(labels) if stage is None or stage.is_last else None
        return backend.model_part(inputs, targets, starts, stage)
