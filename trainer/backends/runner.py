"""The loop over a step's micro-batches: one after the other, or through a pipeline."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from trainer.backends.loss_tally import tally_of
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


class Evaluated(NamedTuple):
    """A micro-batch, and the loss of each token at this rank's positions, still on the device."""

    micro_batch: MicroBatch
    losses: torch.Tensor


class MicroBatchRunner:
    """Runs each micro-batch through the whole model before the next begins."""

    def __init__(self, backend: "Backend", workload: Workload) -> None:
        self.backend = backend
        self.workload = workload

    def train(self, work: StepWork) -> torch.Tensor:
        """Adds up the gradients of the admitted micro-batches. Returns this rank's tally of their losses."""
        tally = self.backend.empty_tally()
        for number in range(len(work)):
            if not work.admits(number):
                break
            self.backend.before_backward(is_last=number + 1 == len(work))
            tally = tally + self._accumulate(work.batch[number], work.scale)
            self.backend.end_micro_batch()
            work.on_progress()
        if self.workload.config.parallel.keep_gathered:
            self.backend.release_weights()
        return tally

    def evaluate(self, micro_batches: Iterable[MicroBatch], on_progress: Callable[[], None]) -> Iterator[Evaluated]:
        """Runs the forward pass alone. Yields the micro-batches whose losses this rank has computed."""
        for micro_batch in micro_batches:
            evaluated = self._evaluated(micro_batch)
            self.backend.end_micro_batch()
            on_progress()
            yield evaluated

    def _accumulate(self, micro_batch: MicroBatch, scale: float) -> torch.Tensor:
        """Adds one micro-batch to the gradients, and returns its tally.

        Its temporaries die here, before a lazy device cuts the graph.
        """
        loss, tally = self._loss_and_tally(micro_batch, scale)
        loss.backward()
        return tally

    def _loss_and_tally(
        self,
        micro_batch: MicroBatch,
        scale: float,
        stage: PipelineStage | None = None,
        hidden: torch.Tensor | None = None,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Runs the whole model, or its last stage, for training. The loss is scaled."""
        assert micro_batch.sources is not None
        labels = self.backend.place(micro_batch.labels)
        losses = self._forward(micro_batch, labels, stage, hidden)
        loss = losses.total * scale
        return loss, tally_of(loss, losses.by_token, labels, self.backend.to_device(micro_batch.sources))

    def _evaluated(
        self, micro_batch: MicroBatch, stage: PipelineStage | None = None, hidden: torch.Tensor | None = None
    ) -> Evaluated:
        """Runs the whole model, or its last stage, for each token's loss."""
        losses = self._forward(micro_batch, self.backend.place(micro_batch.labels), stage, hidden)
        return Evaluated(micro_batch, losses.by_token)

    def _forward(
        self,
        micro_batch: MicroBatch,
        labels: torch.Tensor | None,
        stage: PipelineStage | None,
        hidden: torch.Tensor | None,
    ) -> Any:
        """Runs the whole model, or a stage on the `hidden` states from the one before.

        With labels, which are on the device, it returns `Losses`. With none, it returns the stage's hidden states.
        """
        inputs = self.backend.place(micro_batch.tokens) if hidden is None else hidden
        return self.backend.model_part(inputs, labels, micro_batch.starts, stage, per_token=True)
