"""Chooses how the native backend keeps documents apart, and a token within its window, on its device."""

from collections.abc import Callable
from typing import Protocol

import torch
from torch.nn import functional

from trainer.backends.native import varlen
from trainer.backends.native.attention import DocumentList
from trainer.backends.native.context import Context
from trainer.job.attention import flash_obstacle
from trainer.job.workload import Workload
from trainer.model.ops import first_visible
from trainer.util import console


class DocumentMask(Protocol):
    """One micro-batch's documents and any sliding window, in the form that an attention kernel takes."""

    def attend(
        self, queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, context: Context | None
    ) -> torch.Tensor:
        """Does what `Ops.attend` describes. With a `context`, the tensors are this rank's part of the sequence."""


# Gets `Batch.starts` for a micro-batch, on the host, and last the window.
MakeMask = Callable[[torch.Tensor, torch.device, Context | None, int | None], DocumentMask]


def choose_mask(workload: Workload, device: torch.device, dtype: torch.dtype) -> MakeMask:
    """Returns the fastest form that the device and the installed packages have."""
    if workload.layout.device == "neuron":
        return _mask_on_torch_neuron(workload)
    if varlen.can_run(device, dtype, workload.shape.head_dim):
        return varlen.DocumentOffsets
    return DocumentList


def _mask_on_torch_neuron(workload: Workload) -> MakeMask:
    if flash_obstacle(workload):  # The entrypoint has warned of it.
        return DenseMask
    try:
        from trainer.backends.native import nki_attention
    except ImportError as error:
        lack = f"the flash kernels cannot be imported ({error})"
    else:
        if nki_attention.TAKES_BOUNDS:
            return nki_attention.DocumentBounds
        lack = "the installed flash kernels take no bound_min"
    console.warn(
        f"Using plain attention for {workload.mask_cause}, because {lack}. That needs more memory than planned."
    )
    return DenseMask


class DenseMask:
    """A mask over all scores. It is slow and large, but its shape never changes, so one graph serves all batches."""

    def __init__(
        self, starts: torch.Tensor, device: torch.device, context: Context | None, window: int | None = None
    ) -> None:
        positions = torch.arange(starts.shape[1], dtype=starts.dtype)
        first_keys = first_visible(starts, window)
        if context:
            first_keys = context.own_part(first_keys, 1)
            positions = context.own_part(positions, 0)
        self.first_keys = first_keys[:, None, :, None].to(device)
        self.last_keys = positions[:, None].to(device)

    def attend(
        self, queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, context: Context | None
    ) -> torch.Tensor:
        if context:
            keys, values = context.gather_heads(keys, values)
        positions = torch.arange(keys.shape[2], dtype=self.last_keys.dtype, device=keys.device)
        visible = (self.first_keys <= positions) & (positions <= self.last_keys)
        return functional.scaled_dot_product_attention(queries, keys, values, visible, enable_gqa=True)
