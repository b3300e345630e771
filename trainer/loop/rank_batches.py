"""One rank's batches for the steps of a start, through all their phases."""

import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace

from trainer.batches import Batch, TrainingBatches
from trainer.errors import StoppedError
from trainer.loop.rank_state import Rank
from trainer.loop.s3_feed import S3Feed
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
        feed = S3Feed.for_data(self.plan.samples.data, self.rank.groups, self.rank.link)
        by_phase = (phase.steps_between(self.steps.start - 1, self.steps.stop - 1) for phase in self.plan.phases)
        phases = (self._batches_of(steps) for steps in by_phase if steps)
        of_each_phase = (_fed(phase, feed) if feed else phase for phase in phases)
        batches = itertools.chain.from_iterable(of_each_phase)
        for _ in self.steps:
            with self.rank.clock.timing("data"):
                batch = next(batches)
            yield batch

    def _batches_of(self, steps: range) -> TrainingBatches:
        """Returns the batches for steps that lie in one phase."""
        config = self.plan.phase_at(steps[0]).config
        corpus, segment, positions = self.plan.samples_at(steps[0])
        groups = self.rank.groups
        return TrainingBatches(
            read=functools.partial(corpus.sample, order=segment.order),
            position=positions.start,
            steps=len(steps),
            global_batch_size=len(positions),
            micro_batch_size=config.train.micro_batch_size,
            dp_rank=groups.dp_rank,
            dp=groups.layout.dp,
            seq_len=config.data.seq_len,
            masked=config.data.document_mask,
            has_examples=bool(corpus.packed),
            pinned=groups.layout.kind.has_pinned_memory,
        )


def _fed(batches: TrainingBatches, feed: S3Feed) -> Iterator[Batch]:
    """Yields the same batches as `batches` itself would, but has the feed read their samples."""
    parcels = map(batches.reads_of, range(batches.steps))
    try:
        for parcel in feed.read(parcels, batches.steps, batches.seq_len):
            yield batches.batch_of(parcel)
    except StoppedError as stop:
        yield replace(batches.batch_of(stop), is_given_up=True)
