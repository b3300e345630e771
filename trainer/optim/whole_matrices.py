"""Orthogonalizes the matrices of a tensor-parallel group's blocks, each as one whole matrix on one rank."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch

from trainer.job.muon_work import Matrix, Round
from trainer.model.partition import Partition
from trainer.model.spec import COLUMNS
from trainer.optim.exchange import Exchange, with_rows
from trainer.optim.newton_schulz import orthogonalize

Blocks = dict[str, torch.Tensor]  # By block 0's parameter: the rank's partition of it in each block, stacked.


@dataclass(frozen=True)
class TensorParallelGroup:
    """The ranks that split each matrix."""

    partitions: Sequence[Partition]  # Those of all its ranks, in their order.
    own: Partition
    exchange: Exchange


@dataclass(frozen=True)
class _RowOrder:
    """Maps between the rows that a rank has collected in a round and the rows of its whole matrix.

    The collected rows have padding, copies of KV heads, and on trn1 the heads in another order. An index that is one
    beyond the last row stands for a row of zeros.
    """

    to_whole: torch.Tensor  # For each row of the whole matrix, a collected row that holds it.
    from_whole: torch.Tensor  # For each collected row, its row in the whole matrix.


class WholeMatrices:
    """Takes fused and split parameters apart, and puts the results back into the same form."""

    def __init__(self, group: TensorParallelGroup, rounds: Iterable[Round], device: torch.device) -> None:
        self._group = group
        self._row_orders = {each: self._row_order(each, device) for each in set(rounds)}

    def orthogonalize(self, blocks: Blocks, rounds: Sequence[Round]) -> Blocks:
        parts: dict[Matrix, torch.Tensor] = {}
        for parameter, stacked in blocks.items():
            parts |= self._take_apart(parameter, stacked)

        results: dict[Matrix, torch.Tensor] = {}
        for each in rounds:
            results |= self._run_round(each, parts)
        return {parameter: self._fuse(parameter, len(stacked), results) for parameter, stacked in blocks.items()}

    def _run_round(self, work: Round, parts: dict[Matrix, torch.Tensor]) -> dict[Matrix, torch.Tensor]:
        """Returns this rank's part of the result for each of the round's matrices."""
        exchange = self._group.exchange
        order = self._row_orders[work]
        own_parts = torch.stack([with_rows(parts[matrix], work.part_rows) for matrix in work.matrices])
        collected = exchange.collect(own_parts)

        whole = _take_rows(collected.flatten(0, 1), order.to_whole)
        result = orthogonalize(whole)
        all_parts = _take_rows(result, order.from_whole).view(collected.shape)

        own_results = exchange.hand_back(all_parts, len(work.matrices))
        return {matrix: rows[: len(parts[matrix])] for matrix, rows in zip(work.matrices, own_results, strict=True)}

    def _take_apart(self, parameter: str, stacked: torch.Tensor) -> dict[Matrix, torch.Tensor]:
        """Returns this rank's part of each matrix in a parameter, turned so that the split dimension is the rows."""
        partition = self._group.own
        weights = partition.shape.weights_in(parameter)
        sizes = [partition.stretch(weight).size for weight in weights]
        parts = {}
        for block, fused in enumerate(self._turned(parameter, stacked)):
            for weight, part in zip(weights, fused.split(sizes), strict=True):
                parts[Matrix(block, weight)] = part
        return parts

    def _fuse(self, parameter: str, blocks: int, parts: dict[Matrix, torch.Tensor]) -> torch.Tensor:
        """Does the reverse of `_take_apart`."""
        weights = self._group.own.shape.weights_in(parameter)
        fused = [torch.cat([parts[Matrix(block, weight)] for weight in weights]) for block in range(blocks)]
        return self._turned(parameter, torch.stack(fused))

    def _turned(self, parameter: str, stacked: torch.Tensor) -> torch.Tensor:
        split = self._group.own.shape.weights_in(parameter)[0].split
        assert split
        return stacked.transpose(1, 2) if split.dim == COLUMNS else stacked

    def _row_order(self, work: Round, device: torch.device) -> _RowOrder:
        """The order differs between ranks, and reaches the graph as data."""
        partitions = self._group.partitions
        collected_rows = len(partitions) * work.part_rows
        to_whole = torch.full((work.rows,), collected_rows)
        from_whole = torch.full((collected_rows,), work.rows)

        own_rank = self._group.own.rank
        if own_rank < len(work.matrices):
            weight = work.matrices[own_rank].weight
            for rank, partition in enumerate(partitions):
                in_whole = torch.tensor(partition.stretch(weight).held, dtype=torch.int64)
                in_collected = rank * work.part_rows + torch.arange(len(in_whole))
                to_whole[in_whole] = in_collected
                from_whole[in_collected] = in_whole
        return _RowOrder(to_whole.to(device), from_whole.to(device))


def _take_rows(matrix: torch.Tensor, indices: torch.Tensor) -> torch.Tensor:
    return with_rows(matrix, len(matrix) + 1).index_select(0, indices)
