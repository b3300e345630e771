"""Muon's update of the blocks' matrices, for both backends. It is the rule of `torch.optim.Muon`, on sharded weights.

The momentum and the weights are updated shard by shard. Only the orthogonalization in between needs whole matrices, and
`trainer.job.muon_work` says which rank does which.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import torch

from trainer.job.muon_work import BlockBatch, matrix_parameters
from trainer.model.spec import parameter_in_layer
from trainer.optim.exchange import Exchange, with_rows
from trainer.optim.whole_matrices import Blocks, TensorParallelGroup, WholeMatrices

_MOMENTUM = 0.95
_ADAMW_RMS = 0.2  # The usual root mean square of AdamW's update, in units of the learning rate.


@dataclass(frozen=True)
class DataParallelGroup:
    """The ranks that have the same partition of the same blocks."""

    shard_count: int  # Into how many shards they cut a parameter's rows.
    own_shard: int
    exchange: Exchange


@dataclass(frozen=True)
class MuonShard:
    """This rank's rows of one parameter, in fp32."""

    weight: torch.Tensor
    momentum: torch.Tensor
    gradient: torch.Tensor


@dataclass(frozen=True)
class MuonSettings:
    """One step's settings. They are scalars on the device, so the host reads nothing, and no value is compiled in."""

    lr: torch.Tensor
    kept: torch.Tensor  # The share of a weight that weight decay leaves.
    divisor: torch.Tensor  # What clipping divides the gradients by.
    applies: torch.Tensor  # If it is false, all state stays as it is.


class Muon:
    """Updates the matrices of one rank's blocks. All ranks of a pipeline stage do so together."""

    def __init__(
        self,
        batches: Sequence[BlockBatch],
        data_parallel: DataParallelGroup,
        tensor_parallel: TensorParallelGroup,
        device: torch.device,
        dtype: torch.dtype,
    ) -> None:
        """`dtype` is the type in which the matrices are sent and orthogonalized."""
        self._batches = batches
        self._data_parallel = data_parallel
        self._partition = tensor_parallel.own
        self._dtype = dtype
        self._parameters = matrix_parameters(self._partition.shape)
        rounds = [each for batch in batches for each in batch.rounds]
        self._whole_matrices = WholeMatrices(tensor_parallel, rounds, device)
        self._row_scales = {parameter: self._scale_by_row(parameter).to(device) for parameter in self._parameters}

    def step(self, shards: Mapping[str, MuonShard], settings: MuonSettings) -> None:
        """Applies one update to the shards, which are given by their parameters' names."""
        for batch in self._batches:
            shards_of = {
                parameter: [shards[parameter_in_layer(parameter, layer)] for layer in batch.layers]
                for parameter in self._parameters
            }
            self._step_batch(batch, shards_of, settings)

    def _step_batch(self, batch: BlockBatch, shards_of: dict[str, list[MuonShard]], settings: MuonSettings) -> None:
        """`shards_of` gives, for each of block 0's parameters, this rank's shard of it in each block."""
        blocks: Blocks = {}
        for parameter, shards in shards_of.items():
            directions = (self._advance_momentum(shard, settings) for shard in shards)
            blocks[parameter] = self._collect(parameter, directions, batch)

        blocks = self._whole_matrices.orthogonalize(blocks, batch.rounds)

        for parameter, shards in shards_of.items():
            updates = self._hand_back(parameter, blocks.pop(parameter), batch)
            _update_weights(shards, updates, self._row_scales[parameter], settings)
            del updates  # They would otherwise lie beside the next parameter's.

    def _advance_momentum(self, shard: MuonShard, settings: MuonSettings) -> torch.Tensor:
        """Returns the direction to orthogonalize, which is Nesterov's. In a step that is skipped, it is zero."""
        gradient = shard.gradient / settings.divisor
        momentum = _MOMENTUM * shard.momentum + (1 - _MOMENTUM) * gradient
        direction = _MOMENTUM * momentum + (1 - _MOMENTUM) * gradient
        shard.momentum.copy_(torch.where(settings.applies, momentum, shard.momentum))
        return torch.where(settings.applies, direction, 0).to(self._dtype)

    def _collect(self, parameter: str, directions: Iterable[torch.Tensor], batch: BlockBatch) -> torch.Tensor:
        """Takes this rank's shard of a parameter in each block. Returns its partitions in the blocks that it takes."""
        rows, columns = self._partition.local_shape(parameter)
        shard_rows = self._shard_rows(parameter)
        by_block = torch.stack([with_rows(direction, shard_rows) for direction in directions])
        by_block = with_rows(by_block, batch.takers * batch.blocks_each)
        by_taker = by_block.view(batch.takers, batch.blocks_each, shard_rows, columns)

        by_shard = self._data_parallel.exchange.collect(by_taker)  # [shard_count, blocks_each, shard_rows, columns]
        partitions = by_shard.transpose(0, 1).reshape(batch.blocks_each, -1, columns)
        return partitions[:, :rows]  # [blocks_each, rows, columns]

    def _hand_back(self, parameter: str, partitions: torch.Tensor, batch: BlockBatch) -> torch.Tensor:
        """Does the reverse of `_collect`. The shards that it returns all have the rows of the longest."""
        shard_count = self._data_parallel.shard_count
        shard_rows = self._shard_rows(parameter)
        padded = torch.stack([with_rows(partition, shard_count * shard_rows) for partition in partitions])
        by_shard = padded.view(batch.blocks_each, shard_count, shard_rows, -1).transpose(0, 1)

        by_taker = self._data_parallel.exchange.hand_back(by_shard, batch.takers)
        return by_taker.flatten(0, 1)[: len(batch.layers)]  # [blocks, shard_rows, columns]

    def _shard_rows(self, parameter: str) -> int:
        """Returns the rows of a parameter's longest shard."""
        rows, _ = self._partition.local_shape(parameter)
        return math.ceil(rows / self._data_parallel.shard_count)

    def _scale_by_row(self, parameter: str) -> torch.Tensor:
        """Returns a column with the factor that gives each row of this rank's shard an update of AdamW's size.

        An orthogonal matrix has a root mean square of 1 / sqrt(its longer side). Fused matrices differ in that.
        """
        shard_rows = self._shard_rows(parameter)
        first_row = self._data_parallel.own_shard * shard_rows
        scales = torch.zeros(shard_rows)
        for tile in self._partition.tiles(parameter, scales, first_row):
            longer_side = max(self._partition.shape.weights[tile.name].shape)
            tile.values.fill_(_ADAMW_RMS * math.sqrt(longer_side))
        return scales.unsqueeze(1)


def _update_weights(
    shards: list[MuonShard], updates: torch.Tensor, row_scales: torch.Tensor, settings: MuonSettings
) -> None:
    for shard, update in zip(shards, updates, strict=True):
        weight = shard.weight
        change = (settings.lr * row_scales * update)[: len(weight)]
        new_weight = settings.kept * weight - change
        weight.copy_(torch.where(settings.applies, new_weight, weight))
