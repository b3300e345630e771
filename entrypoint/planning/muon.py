"""What Muon's update costs in a step: its FLOPs, its traffic and its workspace. With AdamW alone, all are zero."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from entrypoint.planning.activations import FP32_BYTES, value_bytes
from trainer.job.muon_work import (
    GATHERED_VALUES,
    NEWTON_SCHULZ_STEPS,
    BlockBatch,
    block_batches,
    matrix_parameters,
)
from trainer.job.workload import Workload
from trainer.model.partition import Partition
from trainer.model.stages import PipelineStage


@dataclass(frozen=True)
class MuonTraffic:
    """The bytes that all ranks together send in a step, by the kind of group."""

    tp: int
    shards: int
    replicas: int

    @property
    def total(self) -> int:
        return self.tp + self.shards + self.replicas


def muon_flops(workload: Workload) -> int:
    """Returns what a rank of the busiest pipeline stage computes. A rank that has no matrix computes as much."""
    by_stage = []
    for stages in workload.layout.stages(workload.shape):
        rounds = [each for batch in _batches(workload, stages) for each in batch.rounds]
        by_stage.append(sum(_flops_of_matrix(each.rows, workload.shape.hidden_size) for each in rounds))
    return max(by_stage)


def flops_of_largest_matrix(workload: Workload) -> int:
    """Returns the least that the busiest rank computes, however many ranks share the work."""
    matrices = [weight for weight in workload.shape.weights.values() if weight.is_block_matrix]
    return max(_flops_of_matrix(*matrix.shape) for matrix in matrices)


def muon_traffic(workload: Workload) -> MuonTraffic:
    layout = workload.layout
    # These count the values that one rank of each stage sends.
    in_tp = 0
    among_shards = 0
    to_replicas = 0
    for stages in layout.stages(workload.shape):
        for batch in _batches(workload, stages):
            for each in batch.rounds:
                part = each.part_rows * workload.shape.hidden_size
                in_tp += _exchanged_values(workload, layout.tp, len(each.matrices), part)
            part = batch.blocks_each * sum(_shard_sizes(workload))
            takers_in_a_replica = batch.takers if layout.replicas == 1 else layout.shards
            among_shards += _exchanged_values(workload, layout.shards, takers_in_a_replica, part)
            to_replicas += (layout.replicas - 1) * batch.takers * part // layout.replicas

    bytes_in_all_ranks = value_bytes(workload) * layout.world_size // layout.pp
    return MuonTraffic(in_tp * bytes_in_all_ranks, among_shards * bytes_in_all_ranks, to_replicas * bytes_in_all_ranks)


def muon_workspace(workload: Workload, stages: Sequence[PipelineStage]) -> int:
    """Estimates the most bytes that a rank's update holds beside the state. No activation is kept by then."""
    return max((_workspace_of_batch(workload, batch) for batch in _batches(workload, stages)), default=0)


def _batches(workload: Workload, stages: Sequence[PipelineStage]) -> list[BlockBatch]:
    """While only the embeddings train, the native backend leaves Muon out. The neuron backend keeps its one graph."""
    runs = workload.uses_muon and (workload.updates_all or workload.layout.backend == "neuron")
    return block_batches(workload.shape, workload.layout, stages) if runs else []


def _flops_of_matrix(rows: int, columns: int) -> int:
    """A step multiplies the matrix with itself and with a polynomial of the result, and squares that result."""
    shorter, longer = sorted((rows, columns))
    multiply_adds = 2 * shorter * shorter * longer + shorter**3
    return 2 * NEWTON_SCHULZ_STEPS * multiply_adds


def _exchanged_values(workload: Workload, group_size: int, item_count: int, part: int) -> int:
    """Returns what a rank sends to collect items and to hand them back, if it holds `part` values of each."""
    to_each_other_rank = part if workload.layout.kind.has_all_to_all else item_count * part
    return 2 * (group_size - 1) * to_each_other_rank


def _shard_sizes(workload: Workload) -> list[int]:
    """Returns the values in the longest shard of each of a block's parameters that hold matrices."""
    layout = workload.layout
    partition = Partition(workload.shape, layout.tp)
    shapes = [partition.local_shape(parameter) for parameter in matrix_parameters(workload.shape)]
    return [math.ceil(rows / layout.shards) * columns for rows, columns in shapes]


def _workspace_of_batch(workload: Workload, batch: BlockBatch) -> int:
    """The peak comes in the first round, which has the largest matrices, or while the blocks are handed back."""
    layout = workload.layout
    hidden_size = workload.shape.hidden_size
    size = value_bytes(workload)
    taken_blocks = batch.blocks_each * layout.shards * sum(_shard_sizes(workload))
    largest = batch.rounds[0]
    matrix = largest.rows * hidden_size
    gram = min(largest.rows, hidden_size) ** 2

    inputs_and_results = 2 * size * taken_blocks
    in_the_exchange = 3 * size * layout.tp * largest.part_rows * hidden_size
    iterating = (2 * size + FP32_BYTES) * matrix + (2 * size + 3 * FP32_BYTES) * gram
    in_a_round = inputs_and_results + in_the_exchange + iterating

    # With many replicas, a rank's shards of all the batch's blocks are larger than the blocks that it takes.
    shards_of_one_parameter = len(batch.layers) * max(_shard_sizes(workload))
    among_blocks = size * (taken_blocks + 2 * shards_of_one_parameter)

    gathers = not layout.kind.has_all_to_all and layout.tp * layout.shards > 1
    gathered = 2 * size * min(GATHERED_VALUES, max(layout.tp, batch.takers) * taken_blocks) if gathers else 0
    return max(in_a_round, among_blocks) + gathered
