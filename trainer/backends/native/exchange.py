"""The exchanges through which Muon gets whole matrices, on PyTorch's process groups."""

import functools

import torch
import torch.distributed as dist

from trainer.backends.native.collectives import gathered, summed_and_scattered
from trainer.job.device_kinds import DeviceKind
from trainer.optim.exchange import Exchange, GatheringExchange, NoExchange, with_rows


def exchange_in(group: dist.ProcessGroup, kind: DeviceKind, device: torch.device) -> Exchange:
    """Returns the quickest exchange that the device can do."""
    if group.size() == 1:
        return NoExchange()
    if kind.has_all_to_all:
        return AllToAllExchange(group)
    gather = functools.partial(gathered, group=group)
    scatter = functools.partial(summed_and_scattered, group=group)
    return GatheringExchange(group.size(), group.rank(), device, gather, scatter)


class AllToAllExchange(Exchange):
    """Sends each part straight to the rank that needs it."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        self._group = group

    def collect(self, own_parts: torch.Tensor) -> torch.Tensor:
        return self._all_to_all(with_rows(own_parts, self._group.size()))

    def hand_back(self, all_parts: torch.Tensor, item_count: int) -> torch.Tensor:
        return self._all_to_all(all_parts)[:item_count]

    def _all_to_all(self, parts: torch.Tensor) -> torch.Tensor:
        received = parts.new_empty(parts.shape)
        dist.all_to_all_single(received, parts.contiguous(), group=self._group)
        return received


class ExchangeAmongReplicas(Exchange):
    """Shares items out over the ranks of all replicas, so that no replica repeats another's work.

    Each replica has all parts of every item. It collects only its own items, and sends the others its results.
    """

    def __init__(self, replicas: dist.ProcessGroup, shards: int, within_replica: Exchange) -> None:
        self._replicas = replicas
        self._shards = shards
        self._within_replica = within_replica

    def collect(self, own_parts: torch.Tensor) -> torch.Tensor:
        of_this_replica = own_parts[self._items_of(self._replicas.rank())].clone()  # A view would keep all items alive.
        return self._within_replica.collect(with_rows(of_this_replica, self._shards))

    def hand_back(self, all_parts: torch.Tensor, item_count: int) -> torch.Tensor:
        of_this_replica = self._within_replica.hand_back(all_parts, self._shards)
        own_parts = of_this_replica.new_empty(item_count, *of_this_replica.shape[1:])
        for replica in range(self._replicas.size()):
            of_replica = own_parts[self._items_of(replica)]
            if not len(of_replica):
                break
            if replica == self._replicas.rank():
                of_replica.copy_(of_this_replica[: len(of_replica)])
            dist.broadcast(of_replica, group=self._replicas, group_src=replica)
        return own_parts

    def _items_of(self, replica: int) -> slice:
        return slice(replica * self._shards, (replica + 1) * self._shards)
