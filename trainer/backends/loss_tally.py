"""What a step's micro-batches add up on the device: the step's loss, and each source's loss and counted tokens.

A tally is one vector, so the sources' sums reach all ranks in the collective that the loss needs anyway. Its size is
fixed, so no graph depends on the mix.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from trainer.model.ops import IGNORED

MOST_SOURCES = 256  # The later sources of a larger mix count in the step's loss, but have no sums of their own.
TALLY_SIZE = 1 + 2 * MOST_SOURCES


class SourceSums(NamedTuple):
    """One source's part of a step. Both sums share a factor that depends on the layout, so use only their ratio."""

    loss: float
    tokens: float


def tally_of(
    scaled_loss: torch.Tensor, token_losses: torch.Tensor, labels: torch.Tensor, sources: torch.Tensor
) -> torch.Tensor:
    """Returns one micro-batch's tally. The losses and the labels are [batch, seq], and `sources` has each sample's."""
    slots = torch.arange(MOST_SOURCES, dtype=sources.dtype, device=sources.device)
    is_source = (sources[:, None] == slots).float()
    sample_losses = token_losses.sum(dim=1, keepdim=True)
    sample_tokens = (labels != IGNORED).float().sum(dim=1, keepdim=True)
    source_losses = (is_source * sample_losses).sum(dim=0)
    source_tokens = (is_source * sample_tokens).sum(dim=0)
    return torch.cat([scaled_loss.detach().reshape(1), source_losses, source_tokens])


def source_sums(values: Sequence[float]) -> dict[int, SourceSums]:
    """Takes a tally's values after the step's loss. Returns the sums of the sources that had tokens, by their index."""
    losses = values[:MOST_SOURCES]
    tokens = values[MOST_SOURCES:]
    return {index: SourceSums(losses[index], tokens[index]) for index in range(MOST_SOURCES) if tokens[index]}
