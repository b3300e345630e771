"""The exchanges through which Muon gets whole matrices, on XLA's collectives."""

import functools

import torch
import torch.distributed as dist
import torch_xla.core.xla_model as xm

from trainer.optim.exchange import Exchange, GatheringExchange, NoExchange


def exchange_in(groups: list[list[int]], device: torch.device) -> Exchange:
    """Returns this rank's exchange in one of the job's lists of groups.

    It takes only the collectives that NxD's layers and ZeRO-1 run in the same groups, so Trainium can connect it.
    """
    members = own_group(groups)
    size = len(members)
    if size == 1:
        return NoExchange()
    gather = functools.partial(xm.all_gather, dim=0, groups=groups, pin_layout=False)
    scatter = functools.partial(
        xm.reduce_scatter, xm.REDUCE_SUM, scale=1.0, scatter_dim=0, shard_count=size, groups=groups, pin_layout=False
    )
    return GatheringExchange(size, members.index(dist.get_rank()), device, gather, scatter)


def own_group(groups: list[list[int]]) -> list[int]:
    return next(list(group) for group in groups if dist.get_rank() in group)
