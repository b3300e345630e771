"""Collectives that differ between releases of PyTorch, or that need a repair."""

import functools

import torch
import torch.distributed as dist

# torch 2.13 renamed these two, and warns of the old names.
all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
reduce_scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)


def gathered(part: torch.Tensor, group: dist.ProcessGroup) -> torch.Tensor:
    """Returns the parts of all the group's ranks, joined along the first dimension."""
    whole = part.new_empty(group.size() * len(part), *part.shape[1:])
    all_gather(whole, part.contiguous(), group=group)
    return whole


def summed_and_scattered(whole: torch.Tensor, group: dist.ProcessGroup) -> torch.Tensor:
    """Returns this rank's part, along the first dimension, of the sum over the group's ranks."""
    part = whole.new_empty(len(whole) // group.size(), *whole.shape[1:])
    reduce_scatter(part, whole.contiguous(), group=group)
    return part


@functools.cache  # An operation takes only one kernel for a device.
def avoid_coalesced_gathers_on_gloo() -> None:
    """Makes DTensor and compiled graphs gather CPU tensors with the plain all-gather.

    They would use gloo's coalesced one, which corrupts the heap now and then. A gloo group has two worker threads,
    and each stores the name of its last operation in one string, with no lock. That name is too long to fit inside
    the string, so both threads can free the same buffer. The names of the other collectives that we use do fit.
    """
    torch.library.impl("_c10d_functional::all_gather_into_tensor", "cpu", _gather_plainly)


def _gather_plainly(part: torch.Tensor, group_size: int, group: str | dist.ProcessGroup) -> torch.Tensor:
    if isinstance(group, str):
        group = dist.distributed_c10d._resolve_process_group(group)  # type: ignore[arg-type]
    return gathered(part, group)
