"""The requests that a job makes to S3, for its data and for its checkpoints."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from entrypoint.planning.prices import S3_READ_DOLLARS, S3_WRITE_DOLLARS
from entrypoint.planning.timeline import Stretch, Timeline
from trainer.config.phases import sources_of
from trainer.config.schema import Config
from trainer.job import Job
from trainer.job.layout import Layout
from trainer.runs.lease import RENEW_EVERY_S
from trainer.storage.s3 import PART_BYTES

TOKENS_IN_AN_EXAMPLE = 512  # Assumed, because the data is out of reach.
_READS_FOR_PLAIN_TEXT = 1.03  # For one sample.
_READS_FOR_MASKED_TEXT = 3.3  # The index is read too, for the starts of the sample's documents.
_READS_FOR_AN_EXAMPLE = 2
# A save also writes the run's small files, lists folders and prunes. These were counted in a small run.
_OTHER_WRITES_IN_A_SAVE = 60
_OTHER_READS_IN_A_SAVE = 20


@dataclass(frozen=True)
class S3Requests:
    data_reads: int
    checkpoint_reads: int
    checkpoint_writes: int  # With listings, which cost as much.
    assumes_examples: bool  # Whether the data on S3 is taken for fine-tuning examples, and not for text.
    copies_data: bool  # Whether each node first copies data from S3. Its size is not known, so that is not counted.

    @classmethod
    def of(cls, timeline: Timeline) -> "S3Requests":
        job = timeline.job
        config = job.config
        stretches = timeline.stretches()
        has_data_on_s3 = any(map(_is_on_s3, sources_of(config, from_step=timeline.point.step + 1)))
        copies_data = has_data_on_s3 and config.data.fetch == "copy"
        reads_in_place = has_data_on_s3 and not copies_data
        assumes_examples = reads_in_place and bool(config.train.epochs or config.lora.rank)

        data_reads = 0.0
        if reads_in_place:
            for stretch in stretches:
                reads_per_sample = _reads_per_sample(stretch.workload.config, assumes_examples)
                data_reads += _samples_from_s3(stretch, timeline) * reads_per_sample
            data_reads *= _nodes_per_replica(job.layout)

        saves = 0
        renewals = 0
        if _is_on_s3(config.checkpoint.dir):
            saves = sum(stretch.saves for stretch in stretches)
            # The lease lies beside the checkpoints. Each renewal reads it and writes it.
            renewals = round(timeline.duration().total_s / RENEW_EVERY_S) if timeline.peak_flops else 0
        return cls(
            data_reads=round(data_reads),
            checkpoint_reads=saves * _reads_per_save(job) + renewals,
            checkpoint_writes=saves * _writes_per_save(job) + renewals,
            assumes_examples=assumes_examples,
            copies_data=copies_data,
        )

    @property
    def dollars(self) -> float:
        return (self.data_reads + self.checkpoint_reads) * S3_READ_DOLLARS + self.checkpoint_writes * S3_WRITE_DOLLARS


def _is_on_s3(path: str) -> bool:
    return path.startswith("s3://")


def _samples_from_s3(stretch: Stretch, timeline: Timeline) -> float:
    """Counts the samples of training, and the held-out ones, which each evaluation reads again."""
    config = stretch.workload.config
    data = config.data
    trained = len(stretch.steps) * config.train.global_batch_size
    held_out = stretch.evaluations * sum(timeline.evaluation_sizes.held_out(stretch.workload).sample_counts)
    return trained * _share_on_s3(data.path, data.weights) + held_out * _share_on_s3(data.val_path or data.path)


def _share_on_s3(paths: Sequence[str], weights: Sequence[float] = ()) -> float:
    """Sources without weights count alike, since their sizes are not known."""
    if not paths:
        return 0.0
    weights = weights or [1.0] * len(paths)
    on_s3 = [weight for path, weight in zip(paths, weights, strict=True) if _is_on_s3(path)]
    return sum(on_s3) / sum(weights)


def _reads_per_sample(config: Config, holds_examples: bool) -> float:
    if holds_examples:
        return _READS_FOR_AN_EXAMPLE * max(1, config.data.seq_len / TOKENS_IN_AN_EXAMPLE)
    return _READS_FOR_MASKED_TEXT if config.data.document_mask else _READS_FOR_PLAIN_TEXT


def _nodes_per_replica(layout: Layout) -> float:
    """Returns how many nodes read each sample: those with a rank of its data-parallel replica."""
    ranks_in_a_stage = layout.world_size // layout.pp
    readers = set()
    for rank in range(layout.world_size):
        node = rank // layout.procs_per_node
        replica = rank % ranks_in_a_stage // (layout.tp * layout.cp)
        readers.add((node, replica))
    return len(readers) / layout.dp


def _writes_per_save(job: Job) -> int:
    """Each rank begins the upload of its file, sends the parts, and completes it."""
    ranks = job.layout.world_size
    parts_per_rank = math.ceil(job.checkpoint_bytes / ranks / PART_BYTES)
    return ranks * (parts_per_rank + 2) + _OTHER_WRITES_IN_A_SAVE


def _reads_per_save(job: Job) -> int:
    """Each rank checks the lease before it uploads."""
    return job.layout.world_size + _OTHER_READS_IN_A_SAVE
