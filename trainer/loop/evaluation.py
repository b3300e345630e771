"""The loss on held-out samples, during a run."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from trainer.batches import Batch, held_out_batches
from trainer.checkpoint.saver import is_multiple
from trainer.data.corpus import loss_fields
from trainer.data.samples import Samples
from trainer.distributed.control import RankLink
from trainer.distributed.stop_agreement import StopAgreement
from trainer.loop.health import CompileWatch
from trainer.loop.train_step import TrainStep
from trainer.plan.run_plan import RunPlan
from trainer.tokens.text_sizes import count_bytes


@dataclass(kw_only=True)
class Evaluator:
    plan: RunPlan
    train_step: TrainStep
    stop: StopAgreement
    link: RankLink
    compile_watch: CompileWatch
    text_sizes: np.ndarray | None  # Each token's bytes of text, if the tokenizer is known. They give bits per byte.
    _may_compile: bool = True  # Until the first evaluation of a phase has run.

    def enter_phase(self) -> None:
        self._may_compile = True

    def has_data(self, step: int) -> bool:
        return bool(self.plan.samples.data.at(step).held_out)

    def is_due(self, step: int) -> bool:
        every_steps = self.plan.phase_at(step).config.eval.every_steps
        is_time = is_multiple(step, every_steps) or step == self.plan.config.train.max_steps
        return is_time and self.has_data(step)

    def run(self, step: int, data_step: int | None = None) -> dict[str, Any]:
        """Evaluates the model as it is after `step`, on the held-out data of that step's phase or of `data_step`'s.

        All ranks call it. Returns the fields for the step's record, or none if a stop has cut it short.
        """
        self.link.begin(f"evaluating step {step}", slow=self._may_compile)
        with self.train_step.clock.timing("evaluation"):
            scores = self._scores(data_step or step)
        self.compile_watch.check(step, expected=self._may_compile)
        self._may_compile = False
        return scores

    def _scores(self, data_step: int) -> dict[str, Any]:
        groups = self.train_step.groups
        sources = self.plan.samples.data.at(data_step).held_out
        micro_batch_size = self.plan.phase_at(data_step).config.train.micro_batch_size
        own_bytes = [0] * len(sources)

        def batches_of(index: int) -> Iterator[Batch]:
            batches = held_out_batches(sources[index], micro_batch_size, groups.dp_rank, groups.layout.dp)
            # After a signal the save comes first: the platform may be counting seconds.
            for batch in itertools.takewhile(lambda _: self.stop.may_begin(), batches):
                if self.text_sizes is not None:
                    own_bytes[index] += count_bytes(self.text_sizes, batch.labels.numpy())
                yield batch

        sums = [self.train_step.held_out_loss(batches_of(index)) for index in range(len(sources))]
        was_stopped, *total_bytes = groups.cpu_group.sum([not self.stop.may_begin(), *own_bytes])
        if was_stopped:
            return {}
        # All ranks of one copy of the model have counted the same batches.
        text_bytes = [total * groups.layout.dp / groups.layout.world_size for total in total_bytes]
        return loss_fields(sources, sums, sizes=text_bytes)


def check_ids(sources: Sequence[Samples], rank: int, ranks: int) -> None:
    """Reads this rank's share of the held-out samples at the start, which refuses ids beyond the vocabulary.

    If the first evaluation were to find one, it would cost all the steps that are not yet saved.
    """
    for samples in sources:
        for index in range(rank, len(samples), ranks):
            _ = samples[index]  # Reading a sample checks its ids.
