"""Scores the base model with its own tokenizer, before a run gives it new tokens.

Step 0 would be no fair start: the new rows are untrained, so any run would look like a great success beside it.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch

from trainer.batches import MicroBatch
from trainer.data.samples import Samples
from trainer.evaluation.changes import Baselines, baselines_of_base
from trainer.evaluation.loss_sums import LossSums
from trainer.evaluation.micro_batches import Share, task_micro_batches
from trainer.evaluation.old_tokens import old_token_micro_batches
from trainer.evaluation.scores import PARTS, held_out_scores, task_digest, task_scores
from trainer.job.workload import Workload
from trainer.loop.evaluation_inputs import EvaluationInputs
from trainer.loop.held_out_feed import all_samples
from trainer.loop.s3_feed import S3Feed
from trainer.loop.train_step import TrainStep
from trainer.model.ops import IGNORED
from trainer.model_tokenizer.new_tokens import Pieces
from trainer.tasks.task import Task
from trainer.util.batched import batched

_MICRO_BATCHES_BETWEEN_STOPS = 32


@dataclass(frozen=True, kw_only=True)
class BaseScorer:
    """All ranks make the same calls. The backend must hold the base's weights, and one row in all of `extra_ids`."""

    train_step: TrainStep
    workload: Workload
    pieces: Pieces
    extra_ids: range  # Those that the grown model has, and the base has not.
    feed: S3Feed | None  # One that gives all ranks the same samples.
    is_stopped: Callable[[], bool]  # The ranks answer together. After a stop the scores are void, and nothing trains.

    def baselines(
        self, sources: list[Samples], inputs: EvaluationInputs, base_tasks: list[Task], step: int
    ) -> Baselines:
        """Returns the base's scores as the baselines of the run's own sources and tasks."""
        groups = self.train_step.groups
        config = self.workload.config
        seq_len = config.data.seq_len
        share = Share(config.train.micro_batch_size, groups.dp_rank, groups.layout.dp)

        source_sums = []
        for samples in sources:
            micro_batches = old_token_micro_batches(samples, all_samples(samples, self.feed), self.pieces, share)
            source_sums.append(self._losses(micro_batches, LossSums(PARTS, inputs.text_sizes)))
        scores = held_out_scores(sources, source_sums)

        digests = {task.name: task_digest(task, seq_len) for task in inputs.tasks}
        for task in base_tasks:
            micro_batches = task_micro_batches(task, seq_len, self.workload.packs_requests, share)
            sums = self._losses(micro_batches, LossSums(len(task.request_lengths)))
            scores += [replace(score, data=digests[task.name]) for score in task_scores(task, -sums.losses, seq_len)]
        return baselines_of_base(scores, step)

    def _losses(self, micro_batches: Iterator[MicroBatch], sums: LossSums) -> LossSums:
        """Fills the sums with the losses that the model would have without its extra ids.

        Those ids take a share of each prediction. They are alike, so a second pass that asks for one of them tells how
        much. That needs no other graph, and no other loss, than the run has anyway.
        """
        for some in batched(micro_batches, _MICRO_BATCHES_BETWEEN_STOPS):
            if self.is_stopped():
                break
            of_some = LossSums(len(sums.losses), sums.text_sizes)
            self.train_step.evaluate([some], of_some)
            sums.values += of_some.values
            if self.extra_ids:
                corrections = _Corrections(len(sums.losses), len(self.extra_ids))
                self.train_step.evaluate([map(self._asking_for_an_extra_id, some)], corrections)
                sums.losses += corrections.losses
        return sums

    def _asking_for_an_extra_id(self, micro_batch: MicroBatch) -> MicroBatch:
        labels = torch.where(micro_batch.labels == IGNORED, IGNORED, self.extra_ids[0])
        return micro_batch._replace(labels=labels)


class _Corrections(LossSums):
    """Takes the losses of one extra id, and adds up the logarithms of the probability that all of them leave."""

    def __init__(self, slots: int, extra_ids: int) -> None:
        super().__init__(slots)
        self._extra_ids = extra_ids

    def add(self, losses: np.ndarray, labels: np.ndarray, slots: np.ndarray) -> None:
        taken = np.where(labels == IGNORED, 0, self._extra_ids * np.exp(-losses.astype(np.float64)))
        super().add(np.log1p(-taken), labels, slots)
