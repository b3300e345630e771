"""How ranks that each hold a part of several items, such as matrices, give each item to one rank and take it back."""

from abc import ABC, abstractmethod
from collections.abc import Callable

import torch

from trainer.job.muon_work import GATHERED_VALUES

Collective = Callable[[torch.Tensor], torch.Tensor]  # It gathers or scatters along the first dimension.


class Exchange(ABC):
    """All ranks of the group make the same calls, with tensors of the same shapes."""

    @abstractmethod
    def collect(self, own_parts: torch.Tensor) -> torch.Tensor:
        """Takes this rank's part of each item, stacked. The group has no fewer ranks than there are items.

        Returns all parts of one item, stacked: the n-th rank gets the n-th item. A rank beyond those gets zeros.
        """

    @abstractmethod
    def hand_back(self, all_parts: torch.Tensor, item_count: int) -> torch.Tensor:
        """Does the reverse of `collect`."""


class NoExchange(Exchange):
    """A group of one rank has its one item whole."""

    def collect(self, own_parts: torch.Tensor) -> torch.Tensor:
        return own_parts

    def hand_back(self, all_parts: torch.Tensor, item_count: int) -> torch.Tensor:
        return all_parts


class GatheringExchange(Exchange):
    """An exchange made of all-gathers and reduce-scatters, for devices on which an all-to-all cannot be counted on.

    Each rank gathers all items, and keeps its own. So the values go in slices, which bounds the memory.
    """

    def __init__(
        self, size: int, rank: int, device: torch.device, all_gather: Collective, reduce_scatter: Collective
    ) -> None:
        self._size = size
        self._all_gather = all_gather
        self._reduce_scatter = reduce_scatter
        # The rank is data on the device. As a Python number, it would give each rank a graph of its own.
        self._is_own = (torch.arange(size) == rank).to(device)

    def collect(self, own_parts: torch.Tensor) -> torch.Tensor:
        item_count, *part_shape = own_parts.shape
        is_own = self._is_own[:item_count].view(1, item_count, 1)
        collected = []
        for values in self._slices(own_parts, item_count):
            of_all_items = self._all_gather(values.contiguous()).view(self._size, item_count, -1)
            collected.append(torch.where(is_own, of_all_items, 0).sum(1))
        return torch.cat(collected, dim=1).view(self._size, *part_shape)

    def hand_back(self, all_parts: torch.Tensor, item_count: int) -> torch.Tensor:
        part_shape = all_parts.shape[1:]
        is_own = self._is_own[:item_count].view(1, item_count, 1)
        received = []
        for values in self._slices(all_parts, item_count):
            among_zeros = torch.where(is_own, values.unsqueeze(1), 0)  # The sum is then exact, in any type.
            received.append(self._reduce_scatter(among_zeros.flatten(0, 1)))
        return torch.cat(received, dim=1).view(item_count, *part_shape)

    def _slices(self, parts: torch.Tensor, item_count: int) -> tuple[torch.Tensor, ...]:
        width = GATHERED_VALUES // (self._size * item_count)
        return parts.flatten(1).split(width, dim=1)


def with_rows(tensor: torch.Tensor, rows: int) -> torch.Tensor:
    """Fills up a tensor's first dimension with zeros."""
    missing = rows - len(tensor)
    if not missing:
        return tensor
    return torch.cat([tensor, tensor.new_zeros(missing, *tensor.shape[1:])])
