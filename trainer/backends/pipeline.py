"""A pipeline rank's forward and backward passes. Each backend adds its library's order of them, and its sends.

A stop leaves out all work on the micro-batches from an agreed one on, on all ranks alike. What remains of an order
that cannot deadlock cannot deadlock either.
"""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING

import torch

from trainer.backends.runner import Evaluated, MicroBatchRunner, StepWork
from trainer.batches import MicroBatch
from trainer.job.workload import Workload
from trainer.model.stages import PipelineStage
from trainer.util.batched import batched

if TYPE_CHECKING:
    from trainer.backends.base import Backend

Place = tuple[PipelineStage, int]  # A stage, and the number of a micro-batch.


class Pipeline(MicroBatchRunner, ABC):
    """Runs this rank's stages of the model, and keeps what is under way between their passes."""

    work: StepWork

    def __init__(self, backend: "Backend", workload: Workload) -> None:
        super().__init__(backend, workload)
        config = workload.config
        layout = workload.layout
        self.stages = backend.model_part.stages
        # The shape of all that is sent: hidden states, and their gradients.
        tokens = config.data.seq_len // (layout.cp * layout.tp)
        self.shape = torch.Size([tokens, config.train.micro_batch_size, workload.shape.hidden_size])
        # Each holds only the micro-batches that are under way. Sends read `outputs` and `input_gradients`.
        self.inputs: dict[Place, torch.Tensor] = {}
        self.outputs: dict[Place, torch.Tensor] = {}
        self.output_gradients: dict[Place, torch.Tensor] = {}
        self.input_gradients: dict[Place, torch.Tensor] = {}

    @abstractmethod
    def run_schedule(self) -> None:
        """Calls `forward` and `backward` for each admitted micro-batch and stage, with the transfers between them."""

    @abstractmethod
    def receive_hidden(self) -> torch.Tensor:
        """Takes hidden states from the rank before."""

    @abstractmethod
    def send_hidden(self, hidden: torch.Tensor) -> None:
        """Gives hidden states to the next rank. It may wait until that has taken them."""

    def train(self, work: StepWork) -> torch.Tensor:
        self.work = work
        self._tally = self.backend.empty_tally()
        self.run_schedule()
        return self._tally

    def forward(self, stage: PipelineStage, number: int) -> None:
        """Runs one micro-batch through one stage. The last stage's output is the scaled loss."""
        hidden = None if stage.is_first else self.inputs[stage, number].requires_grad_()
        micro_batch = self.work.batch[number]
        if stage.is_last:
            output, tally = self._loss_and_tally(micro_batch, self.work.scale, stage, hidden)
            self._tally = self._tally + tally
        else:
            output = self._forward(micro_batch, None, stage, hidden)
        self.outputs[stage, number] = output
        self.work.on_progress()

    def backward(self, stage: PipelineStage, number: int) -> None:
        """Runs that micro-batch's backward pass, and leaves the gradient for the stage before."""
        place = stage, number
        self.outputs.pop(place).backward(None if stage.is_last else self.output_gradients.pop(place))
        if not stage.is_first:
            gradient = self.inputs.pop(place).grad
            assert gradient is not None
            self.input_gradients[place] = gradient
        self.work.on_progress()

    def evaluate(self, micro_batches: Iterable[MicroBatch], on_progress: Callable[[], None]) -> Iterator[Evaluated]:
        # Interleaved stages make a ring, which must keep one rank free to receive.
        at_once = 1 if len(self.stages) == 1 else self.workload.layout.pp - 1
        for wave in batched(micro_batches, at_once):
            for stage, micro_batch in itertools.product(self.stages, wave):
                evaluated = self._evaluate_stage(micro_batch, stage)
                on_progress()
                if evaluated:
                    yield evaluated

    def _evaluate_stage(self, micro_batch: MicroBatch, stage: PipelineStage) -> Evaluated | None:
        """Runs one micro-batch through one stage. Only the last stage has losses to return."""
        hidden = None if stage.is_first else self.receive_hidden()
        if stage.is_last:
            evaluated = self._evaluated(micro_batch, stage, hidden)
            self.backend.end_micro_batch()
            return evaluated
        output = self._forward(micro_batch, None, stage, hidden)
        self.backend.end_micro_batch()
        self.send_hidden(output)
        return None
