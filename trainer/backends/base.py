"""What every backend does alike, and what each must supply."""

import os
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any, Protocol

import pytorch_lightning as pl
import torch
from pytorch_lightning.strategies import Strategy

from trainer.checkpoint.tensors import stored_name
from trainer.hosts import HostGroup
from trainer.job import Job
from trainer.model.llama import Llama
from trainer.model.partition import Partition, Tile
from trainer.stop_agreement import LockstepGroup

_STORED_TILE_VALUES = 2**24  # DCP reads a whole stored tile to get any part of it, so none is large.


class TileSource(Protocol):
    def fill(self, tiles: Iterable[Tile]) -> None: ...


@dataclass(frozen=True)
class Shard:
    """This rank's rows of one parameter: the fp32 weight and Adam's moments, by kind, as the device holds them."""

    parameter: str
    first_row: int
    tensors: Mapping[str, torch.Tensor]


class Backend(Strategy):
    """Lightning's Strategy for one rank.

    It gives Lightning no world size. Lightning would then add collectives and host reads of its own to each step.
    """

    reads_lag = 0  # How many steps the device may run ahead of the results that the host reads.

    model_part: Llama
    partition: Partition
    dp_rank: int
    optimizer: torch.optim.Optimizer

    def __init__(self, job: Job, device: torch.device) -> None:
        """The default process group must exist."""
        super().__init__()
        self.job = job
        self.device = device
        self.hosts = HostGroup(collective_timeout(job))
        self.global_rank = self.hosts.rank
        self.dtype = torch.bfloat16 if job.layout.precision == "bf16" else torch.float32

    @abstractmethod
    def build(self) -> None:
        """Allocates this rank's part of the model and optimizer. `load_state` then gives them values."""

    @abstractmethod
    def shards(self) -> list[Shard]: ...

    @abstractmethod
    def adopt_state(self, updates: int) -> None:
        """Called once the shards have their values. `updates` is Adam's step count."""

    @abstractmethod
    def update(self, loss: torch.Tensor, lr: float) -> torch.Tensor:
        """Applies and clears the gradients, unless they are not finite. Returns `judge`'s report, unread."""

    @abstractmethod
    def sum_over_ranks(self, values: torch.Tensor) -> torch.Tensor: ...

    @abstractmethod
    def compilations(self) -> int:
        """How many graphs this process has compiled."""

    @property
    def lockstep(self) -> LockstepGroup:
        """The ranks that share collectives with this one inside a micro-batch. Under FSDP, that is all of them."""
        return LockstepGroup(0, self.job.layout.world_size)

    def end_micro_batch(self) -> None:
        """A lazy device runs what has been traced."""

    def end_evaluation(self) -> None:
        pass

    def read(self, tensors: Sequence[torch.Tensor]) -> list[list[float]]:
        return torch.stack(list(tensors)).tolist()

    def new_total(self) -> torch.Tensor:
        """A zero to add losses to. Sent from the host, it gives a lazy device one graph for every micro-batch."""
        return torch.zeros(1).to(self.device)

    @torch.no_grad()
    def load_state(self, sources: Mapping[str, TileSource], updates: int) -> None:
        """Kinds of tensor with no source start at zero. The host holds one shard at a time."""
        row_shares = []
        for shard in self.shards():
            for kind, tensor in shard.tensors.items():
                values = tensor.detach().zero_() if tensor.is_cpu else torch.zeros(tensor.shape)
                if kind in sources:
                    sources[kind].fill(self.partition.tiles(shard.parameter, values, shard.first_row))
                if not tensor.is_cpu:
                    tensor.copy_(values)
            row_shares.append(torch.zeros(len(values)))
            for tile in self.partition.tiles(shard.parameter, row_shares[-1], shard.first_row):
                tile.values.fill_(1 / tile.copies)
        # A row that several ranks hold counts once in the gradient's norm.
        self._row_shares = torch.cat(row_shares).to(self.device)
        self.adopt_state(updates)

    def snapshot(self) -> list[Tile]:
        """Host copies of the tiles that this rank has to save, under their stored names."""
        tiles = []
        for shard in self.shards():
            for kind, tensor in shard.tensors.items():
                for tile in self.partition.tiles(shard.parameter, tensor.detach().cpu(), shard.first_row):
                    if tile.first_copy:
                        name = stored_name(kind, tile.name)
                        tiles += [replace(part, name=name, values=part.values.clone()) for part in stored_parts(tile)]
        return tiles

    def judge(
        self, loss: torch.Tensor, gradients: Sequence[torch.Tensor], clip_norm: float | torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """The report [loss, gradient norm], what to divide the gradients by, and whether to apply them.

        `gradients` are in the order of `shards`. All three results stay on the device.
        """
        # Row by row, because one long fp32 sum loses digits, and a different number of them on each layout.
        rows = self._squares_by_row([grad.unsqueeze(-1).flatten(1) for grad in gradients])
        squares = (rows * self._row_shares).sum().reshape(1)
        totals = self.sum_over_ranks(torch.cat([loss / self.job.layout.world_size, squares]))
        norm = totals[1].sqrt()
        finite = totals.abs().sum() < torch.finfo(torch.float32).max
        return torch.stack([totals[0], norm]), ((norm + 1e-6) / clip_norm).clamp(min=1), finite

    def _squares_by_row(self, matrices: Sequence[torch.Tensor]) -> torch.Tensor:
        norms = torch.cat([torch.linalg.vector_norm(matrix, dim=1) for matrix in matrices])  # It copies no matrix.
        return norms * norms

    @property
    def clip_norm(self) -> float:
        return self.job.config.optim.clip_norm or torch.finfo(torch.float32).max

    # What Lightning asks of a Strategy.

    @property
    def root_device(self) -> torch.device:
        return torch.device("cpu")  # Lightning's own tensors stay on the host.

    @property
    def is_global_zero(self) -> bool:
        return self.hosts.rank == 0

    def setup_environment(self) -> None:
        pass

    def setup(self, trainer: pl.Trainer) -> None:
        self.setup_optimizers(trainer)  # Lightning's own would also move their state to the root device.

    def model_to_device(self) -> None:
        pass

    def batch_to_device(self, batch: Any, device: torch.device | None = None, dataloader_idx: int = 0) -> Any:
        return batch  # The module moves one micro-batch at a time.

    def barrier(self, name: str | None = None) -> None:
        self.hosts.barrier()

    def broadcast(self, obj: Any, src: int = 0) -> Any:
        return self.hosts.broadcast(obj, src)

    def reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        return self.hosts.sum([float(tensor)])[0] / (self.hosts.size if reduce_op in ("mean", "avg") else 1)

    def all_gather(self, tensor: torch.Tensor, group: Any = None, sync_grads: bool = False) -> torch.Tensor:
        return torch.stack(self.hosts.gather(tensor.cpu()))

    def teardown(self) -> None:
        pass  # Lightning's own would copy the model to the host.


def is_norm(parameter: torch.Tensor) -> bool:
    """Norms get no weight decay. Each tensor-parallel rank has all of a norm, and a part of its gradient."""
    return parameter.ndim == 1


def local_rank() -> int:
    return int(os.environ["LOCAL_RANK"])


def collective_timeout(job: Job) -> timedelta:
    """A backstop. The entrypoint notices a hang sooner, and can name the rank."""
    return timedelta(seconds=max(job.config.run.compile_timeout_s, job.config.run.hang_timeout_s) + 60)


def stored_parts(tile: Tile) -> Iterator[Tile]:
    rows = max(1, _STORED_TILE_VALUES // tile.values[0].numel())
    return (tile.rows(start, start + rows) for start in range(0, len(tile.values), rows))
