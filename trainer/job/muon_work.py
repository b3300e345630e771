"""How the ranks of a pipeline stage share out Muon's work. The update follows this plan, and `plan` counts by it.

Muon needs each matrix whole, but a rank holds only a part of each. So the data-parallel ranks share out the blocks, and
then each tensor-parallel group shares out the matrices of the blocks that it has taken.

All ranks do work of the same shapes, so that one compiled graph serves them all. A rank that is left over works on
zeros.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from trainer.job.layout import Layout
from trainer.model.partition import Partition
from trainer.model.shape import ModelShape
from trainer.model.spec import WeightSpec
from trainer.model.stages import PipelineStage
from trainer.util.batched import batched

NEWTON_SCHULZ_STEPS = 5
GATHERED_VALUES = 2**27  # The most that a device with no all-to-all gathers at a time.


@dataclass(frozen=True)
class Matrix:
    """One matrix of the blocks that a tensor-parallel group has taken."""

    block: int  # Its block's number among those.
    weight: WeightSpec  # Block 0's weight of the same kind.


@dataclass(frozen=True)
class Round:
    """Matrices on which a tensor-parallel group works side by side. Its n-th rank gets the n-th.

    A matrix is turned so that tensor parallelism splits its rows. Its columns are then the model's hidden size.
    """

    matrices: tuple[Matrix, ...]
    rows: int  # Those of the largest matrix. Rows of zeros fill up the others, and change no value of their updates.
    part_rows: int  # The most rows that one rank holds of any of the matrices.


@dataclass(frozen=True)
class BlockBatch:
    """Blocks that are shared out together. Batches follow one another, which bounds the memory."""

    layers: tuple[int, ...]
    takers: int  # How many data-parallel ranks take blocks.
    blocks_each: int
    rounds: tuple[Round, ...]


def block_batches(shape: ModelShape, layout: Layout, stages: Sequence[PipelineStage]) -> list[BlockBatch]:
    """Plans the work on the blocks of a rank's stages.

    A taker gets up to `tp` blocks at a time. They fill every round, and its part of them is as large as one block.
    """
    data_parallel_ranks = layout.shards * layout.replicas
    all_layers = [layer for stage in stages for layer in stage.layers]
    batches = []
    for layers in batched(all_layers, data_parallel_ranks * layout.tp):
        blocks_each = math.ceil(len(layers) / data_parallel_ranks)
        takers = math.ceil(len(layers) / blocks_each)
        batches.append(BlockBatch(tuple(layers), takers, blocks_each, _rounds(shape, layout.tp, blocks_each)))
    return batches


def matrix_parameters(shape: ModelShape) -> list[str]:
    """Names the parameters of block 0 that hold its matrices."""
    return [parameter for parameter in shape.block_parameters if shape.weights_in(parameter)[0].is_block_matrix]


def _rounds(shape: ModelShape, tp: int, blocks: int) -> tuple[Round, ...]:
    """Matrices of like size share a round, since each rank works as long as the one with the largest."""
    weights = [weight for parameter in matrix_parameters(shape) for weight in shape.weights_in(parameter)]
    weights.sort(key=lambda weight: weight.split_size, reverse=True)
    all_matrices = [Matrix(block, weight) for weight in weights for block in range(blocks)]

    partition = Partition(shape, tp)
    rounds = []
    for matrices in batched(all_matrices, tp):
        rows = max(matrix.weight.split_size for matrix in matrices)
        part_rows = max(partition.stretch(matrix.weight).size for matrix in matrices)
        rounds.append(Round(tuple(matrices), rows, part_rows))
    return tuple(rounds)
