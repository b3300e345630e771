"""What every backend does alike, and what each must supply."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Protocol

import torch

from trainer.backends.runner import MicroBatchRunner
from trainer.checkpoint.tensors import WEIGHT, stored_name
from trainer.job.muon_work import block_batches
from trainer.job.optimizer_state import MOMENTUM, STATE_KINDS
from trainer.job.workload import Workload
from trainer.model.llama import Llama
from trainer.model.partition import Partition, Tile
from trainer.model.spec import EMBEDDING_PARAMETER
from trainer.optim import clip
from trainer.optim.muon import DataParallelGroup, Muon, MuonSettings, MuonShard
from trainer.optim.whole_matrices import TensorParallelGroup
from trainer.runs.progress import Progress

FROZEN = "frozen"  # Among the sources of `load_state`: that of the weights which LoRA leaves alone.
_STORED_TILE_VALUES = 2**24  # DCP reads a whole stored tile to get any part of it, so none is large.


class TileSource(Protocol):
    """Gives values to any rectangles of one kind of tensor, such as the weights or one of Adam's moments."""

    def fill(self, tiles: Iterable[Tile]) -> None: ...


@dataclass(frozen=True)
class Shard:
    """This rank's rows of one parameter: the fp32 weight and the optimizer's state, by kind, on the device."""

    parameter: str
    first_row: int
    tensors: Mapping[str, torch.Tensor]


class Backend(ABC):
    """One rank's part of the model and of the optimizer, on its device. `RankGroups.build_backend` makes it."""

    reads_lag = 0  # How many steps the device may run ahead of the results that the host reads.

    def __init__(self, workload: Workload, partition: Partition, device: torch.device) -> None:
        """Allocates the state. `load_state` then gives it values."""
        self._workload = workload
        self.partition = partition
        self.device = device
        self.dtype = torch.bfloat16 if workload.layout.precision == "bf16" else torch.float32
        self.model_part = self._build_model()
        self.runner = self._set_up_passes()
        self.optimizer = self._build_optimizer()
        self._muon = self._build_muon() if workload.uses_muon else None
        self._row_shares = self._count_row_shares()

    def enter(self, workload: Workload) -> None:
        """Takes on the workload of another phase. The weights and the optimizer's state stay."""
        before = self._workload
        self._workload = workload
        has_same_model = workload.shape == before.shape
        has_same_graphs = workload.config.graph_shapes() == before.config.graph_shapes()
        if not (has_same_model and has_same_graphs):
            self.model_part.reconfigure(workload.shape, workload.config.train.recompute)
            self.runner = self._set_up_passes()
        if workload.updates_all != before.updates_all:
            self._row_shares = self._count_row_shares()

    @abstractmethod
    def _build_model(self) -> Llama:
        """Allocates this rank's part of the model."""

    @abstractmethod
    def _set_up_passes(self) -> MicroBatchRunner:
        """Makes all that depends on a phase's length, RoPE, micro-batch size or recompute."""

    @abstractmethod
    def _build_optimizer(self) -> torch.optim.Optimizer:
        """Allocates the optimizer's state, after which `shards` works."""

    def _build_muon(self) -> Muon:
        batches = block_batches(self._workload.shape, self._workload.layout, self.model_part.stages)
        return Muon(batches, self._data_parallel_group(), self._tensor_parallel_group(), self.device, self.dtype)

    @abstractmethod
    def _data_parallel_group(self) -> DataParallelGroup:
        """Returns the ranks among which Muon shares out the blocks."""

    @abstractmethod
    def _tensor_parallel_group(self) -> TensorParallelGroup:
        """Returns the ranks among which Muon shares out a block's matrices."""

    @abstractmethod
    def shards(self) -> list[Shard]:
        """Returns this rank's part of the state, in the order of the model's trained parameters."""

    @abstractmethod
    def frozen_shards(self) -> list[Shard]:
        """Returns its part of the weights that LoRA leaves alone. They have the type in which the model computes."""

    @abstractmethod
    def _after_load(self) -> None:
        """Gives the model the weights that the shards have got."""

    @abstractmethod
    def _set_step_counts(self, of_vocabulary: int, of_the_rest: int) -> None:
        """Sets Adam's step count: that of the embedding and the head, and that of all other weights."""

    @abstractmethod
    def update(self, tally: torch.Tensor, lr: float) -> torch.Tensor:
        """Applies the gradients if they are finite, and clears them. A weight that stands still keeps all its state.

        Returns the step's report, on the device: its loss, its gradient norm, and the sources' part of the tally.
        """

    @abstractmethod
    def sum_over_ranks(self, values: torch.Tensor) -> torch.Tensor:
        """Adds up a small tensor over all ranks, on the device."""

    @abstractmethod
    def _sum_over_pipeline(self, values: torch.Tensor) -> None:
        """Adds up a tensor, in place, over the ranks of this rank's pipeline."""

    @abstractmethod
    def _rows_in_a_shard(self, rows: int) -> int:
        """Returns how many rows this rank's shard has, of a parameter with so many."""

    @abstractmethod
    def compilations(self) -> int:
        """How many graphs this process has compiled."""

    def place(self, ids: torch.Tensor) -> torch.Tensor:
        """Moves this rank's part of a micro-batch's [batch, seq] tokens or labels to the device."""
        return self.to_device(self.own_positions(ids))

    def own_positions(self, values: torch.Tensor) -> torch.Tensor:
        """Returns the columns of a [batch, seq] tensor for which this rank computes the losses."""
        return values

    def to_device(self, values: torch.Tensor) -> torch.Tensor:
        """Moves one of a batch's tensors to the device."""
        return values.to(self.device)

    @abstractmethod
    def scale_gradients(self, factor: float) -> None:
        """Multiplies the gradients that the micro-batches have added up."""

    def before_backward(self, is_last: bool) -> None:
        """Says whether the next backward pass is this rank's last in the step."""

    @abstractmethod
    def peak_memory(self) -> int | None:
        """Returns the most bytes that this rank has held on its device. The allocator knows, so nothing waits."""

    @abstractmethod
    def profile(self, folder: Path) -> AbstractContextManager[None]:
        """Records the work that is handed to the device within the block, and writes the trace into a folder."""

    def end_micro_batch(self) -> None:
        """Marks the end of a micro-batch. A lazy device then runs what has been traced."""

    def end_evaluation(self) -> None:
        """Frees what forward passes with no backward pass have left behind."""
        self.release_weights()

    def release_weights(self) -> None:
        """Frees the weights that have been gathered from other ranks."""

    def operations_on_the_cpu(self) -> set[str]:
        """Names the operations that the device has left to the host so far."""
        return set()

    @abstractmethod
    def synchronize(self) -> None:
        """Waits for the work that has been handed to the device."""

    def shards_to_save(self) -> list[Shard]:
        """Returns the rows that this rank writes into a checkpoint."""
        return self.shards()

    def read(self, tensors: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
        """Copies small tensors of one shape to the host, and so waits for the device."""
        return torch.stack(list(tensors)).cpu().unbind()

    @abstractmethod
    def empty_tally(self) -> torch.Tensor:
        """Returns zeros on the device, to add the micro-batches' tallies to. `loss_tally` describes those."""

    @torch.no_grad()
    def load_state(self, sources: Mapping[str, TileSource], progress: Progress) -> None:
        """Fills the shards, one kind of tensor at a time in host memory. A kind that has no source starts at zero."""
        shards = self.shards()
        self._load_kind(self.frozen_shards(), WEIGHT, sources.get(FROZEN))
        for kind in (WEIGHT, *STATE_KINDS):
            shards_with_it = [shard for shard in shards if kind in shard.tensors]
            self._load_kind(shards_with_it, kind, sources.get(kind))
        self._set_step_counts(progress.updates, progress.updates - progress.embedding_only_updates)
        self._after_load()

    @torch.no_grad()
    def load_vocabulary(self, source: TileSource) -> None:
        """Fills the trained embedding and head again, and leaves the rest of the state."""
        shards = [shard for shard in self.shards() if self._workload.shape.is_vocabulary(shard.parameter)]
        self._load_kind(shards, WEIGHT, source)
        self._after_load()

    def _load_kind(self, shards: list[Shard], kind: str, source: TileSource | None) -> None:
        tensors = [shard.tensors[kind] for shard in shards]
        on_host = [_zeros_on_host(tensor) for tensor in tensors]
        if source:
            source.fill(self._tiles(shards, on_host))  # In one call, so that a checkpoint can join its reads.
        for tensor in tensors:
            values = on_host.pop(0)  # That frees each host copy once the device has it.
            if not tensor.is_cpu:
                tensor.copy_(values)

    def _count_row_shares(self) -> torch.Tensor:
        """Returns each row's weight in the gradient's norm.

        A row that several ranks hold counts once, and a row that stands still does not count.
        """
        shards = self.shards()
        row_shares = [torch.zeros(len(shard.tensors[WEIGHT])) for shard in shards]
        for tile in self._tiles(shards, row_shares):
            tile.values.fill_(1 / (tile.copies * self._workload.layout.replicas))
        for shard, shares in zip(shards, row_shares, strict=True):
            if not self._workload.updates(shard.parameter):
                shares.zero_()
        return torch.cat(row_shares).to(self.device)

    def _tiles(self, shards: list[Shard], tensors: list[torch.Tensor]) -> Iterator[Tile]:
        """Splits tensors that have the rows of the shards, one tensor for each."""
        for shard, values in zip(shards, tensors, strict=True):
            yield from self.partition.tiles(shard.parameter, values, shard.first_row)

    def snapshot(self) -> list[Tile]:
        """Returns host copies of the tiles that this rank has to save, under their stored names."""
        tiles = []
        for shard in self.shards_to_save():
            for kind, tensor in shard.tensors.items():
                for tile in self.partition.tiles(shard.parameter, tensor.detach().cpu(), shard.first_row):
                    if tile.first_copy:
                        tiles += _copies_to_store(tile, kind)
        return tiles

    def sum_tied_gradients(self, gradients: Mapping[str, torch.Tensor]) -> None:
        """Gives both copies of a pipeline's tied embedding the sum of their gradients, so that they stay equal.

        `gradients` are those of the shards, by parameter. The ranks between the first and the last add zeros. So the
        sum runs over a group that the job has anyway, which every device can connect.
        """
        if not (self.partition.copies_embedding and self._workload.shape.is_trained(EMBEDDING_PARAMETER)):
            return
        if EMBEDDING_PARAMETER in gradients:
            gradient = gradients[EMBEDDING_PARAMETER]
        else:
            rows, columns = self.partition.local_shape(EMBEDDING_PARAMETER)
            gradient = torch.zeros(self._rows_in_a_shard(rows), columns, device=self.device)
        if gradient.numel():
            self._sum_over_pipeline(gradient)

    def step_muon(self, gradients: Sequence[torch.Tensor], settings: MuonSettings) -> None:
        """Updates the weights that Muon has, if the run uses it. `gradients` are in the order of `shards`."""
        if self._muon is None:
            return
        muon_shards = {
            shard.parameter: MuonShard(shard.tensors[WEIGHT], shard.tensors[MOMENTUM], gradient)
            for shard, gradient in zip(self.shards(), gradients, strict=True)
            if MOMENTUM in shard.tensors
        }
        self._muon.step(muon_shards, settings)

    def clip_and_check(
        self, tally: torch.Tensor, gradients: Sequence[torch.Tensor], clip_norm: float | torch.Tensor
    ) -> clip.Clipping:
        """Takes the loss and the gradients' norm over all ranks. `gradients` are in the order of `shards`."""
        # Row by row, because one long fp32 sum loses digits, and a different number of them on each layout.
        matrices = [gradient.unsqueeze(-1).flatten(1) for gradient in gradients]  # A vector becomes one column.
        rows = self._squares_by_row(matrices)
        squares = (rows * self._row_shares).sum().reshape(1)
        layout = self._workload.layout
        ranks_with_a_loss = layout.world_size // layout.pp  # Those of a pipeline's last stage.
        loss = tally[:1] / ranks_with_a_loss
        totals = self.sum_over_ranks(torch.cat([loss, squares, tally[1:]]))
        return clip.clip_and_check(totals, clip_norm)

    def _squares_by_row(self, matrices: Sequence[torch.Tensor]) -> torch.Tensor:
        norms = torch.cat([torch.linalg.vector_norm(matrix, dim=1) for matrix in matrices])  # It copies no matrix.
        return norms * norms

    @property
    def clip_norm(self) -> float:
        """The norm to clip at. Where clipping is off, it is one that no finite norm exceeds."""
        return self._workload.config.optim.clip_norm or torch.finfo(torch.float32).max


def _zeros_on_host(tensor: torch.Tensor) -> torch.Tensor:
    """Returns zeros like a tensor, on the host. A tensor that is there already is cleared in place."""
    if tensor.is_cpu:
        return tensor.detach().zero_()
    return torch.zeros(tensor.shape, dtype=tensor.dtype)


def _copies_to_store(tile: Tile, kind: str) -> list[Tile]:
    name = stored_name(kind, tile.name)
    return [replace(part, name=name, values=part.values.clone()) for part in stored_parts(tile)]


def stored_parts(tile: Tile) -> Iterator[Tile]:
    """Cuts a tile by rows into parts that are small enough to store."""
    rows = max(1, _STORED_TILE_VALUES // tile.values[0].numel())
    return (tile.rows(start, start + rows) for start in range(0, len(tile.values), rows))
