"""One rank's batches for the steps of a start, through all their phases."""

import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass

from trainer.batches import Batch, TrainingBatches
from trainer.loop.rank_state import Rank
from trainer.plan.run_plan import RunPlan


@dataclass(frozen=True)
class RankBatches:
    plan: RunPlan
    steps: range
    rank: Rank

    def __len__(self) -> int:
        """Without a length, Lightning would read a step ahead."""
        return len(self.steps)

    def __iter__(self) -> Iterator[Batch]:
        by_phase = (phase.steps_between(self.steps.start - 1, self.steps.stop - 1) for phase in self.plan.phases)
        batches = itertools.chain.from_iterable(self._batches_of(steps) for steps in by_phase if steps)
        for _ in self.steps:
            with self.rank.clock.timing("data"):
                batch = next(batches)
            yield batch

    def _batches_of(self, steps: range) -> TrainingBatches:
        """Returns the batches for steps that lie in one phase."""
        config = self.plan.phase_at(steps[0]).config
        corpus, segment, positions = self.plan.samples_at(steps[0])
        order = segment.order
        starts = functools.partial(corpus.document_starts, order=order)
        counted = functools.partial(corpus.counted, order=order)
        return TrainingBatches(
            read=functools.partial(corpus.read, order=order),
            position=positions.start,
            steps=len(steps),
            global_batch_size=len(positions),
            micro_batch_size=config.train.micro_batch_size,
            dp_rank=self.rank.groups.dp_rank,
            dp=self.rank.groups.layout.dp,
            seq_len=config.data.seq_len,
            starts=starts if config.data.document_mask else None,
            counted=counted if corpus.has_masks else None,
            sources=functools.partial(corpus.source_indices, order=order) if len(corpus.training) > 1 else None,
            has_examples=bool(corpus.packed),
            pinned=self.rank.groups.layout.kind.has_pinned_memory,
        )
