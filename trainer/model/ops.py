"""What a backend supplies to the model.

Activations are [seq, batch, features]. Between layers each tensor-parallel rank holds its part of the sequence; from a
column layer to the next row layer it holds the whole sequence and its part of the features.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import nn

from trainer.model.partition import Partition

IGNORED = -100  # A label that does not count towards the loss.


class Losses(NamedTuple):
    """The cross entropy of some labels, in fp32.

    All tensor-parallel ranks get the same values. A context-parallel rank gets those of its own positions.
    """

    total: torch.Tensor  # The sum over the counted labels.
    by_token: torch.Tensor  # Its terms, in the labels' shape, with 0 where a label is ignored. They have no gradient.


def first_visible(starts: torch.Tensor, window: int | None) -> torch.Tensor:
    """Returns the position of the first key that each token sees, given the arguments of `Ops.mask`."""
    if window is None:
        return starts
    positions = torch.arange(starts.shape[1], dtype=starts.dtype)
    return torch.maximum(starts, positions - window + 1)


class Ops(Protocol):
    """The layers and operations that depend on the device, or on how the model is split."""

    @property
    def partition(self) -> Partition: ...

    def embedding(self) -> nn.Module:
        """Builds the embedding, which takes [batch, seq] token ids. Its `weight` has `partition.vocab_rows` rows."""

    def qkv(self) -> nn.Module:
        """Builds a column layer that returns this rank's queries, keys and values."""

    def column(self, inputs: int, outputs: int) -> nn.Module:
        """Builds a linear layer whose outputs are split over the ranks."""

    def row(self, inputs: int, outputs: int) -> nn.Module:
        """Builds a linear layer whose inputs are split over the ranks. It returns this rank's term of the result."""

    def gather(self, part: torch.Tensor) -> torch.Tensor:
        """Joins the ranks' parts of the sequence. Only adapters need it."""

    def sum_and_scatter(self, term: torch.Tensor) -> torch.Tensor:
        """Adds up the ranks' terms, and leaves each rank its part of the sequence."""

    def rms_norm(self, hidden: torch.Tensor, weight: torch.Tensor, eps: float) -> torch.Tensor: ...

    def elementwise(
        self, function: Callable[..., tuple[torch.Tensor, ...]], inputs: Sequence[torch.Tensor], *constants: Any
    ) -> tuple[torch.Tensor, ...]:
        """Calls a pure function with no product or collective in it. A backend may trace it just once."""

    def mask(self, starts: torch.Tensor, window: int | None, device: torch.device) -> Any:
        """Makes what `attend` takes to keep each token within its document, and within a window if there is one.

        `starts` is on the host. For each [batch, seq] token it has the position at which the token's document begins.
        """

    def attend(self, queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, mask: Any) -> torch.Tensor:
        """Computes causal grouped-query attention. The tensors and the result are [batch, heads, seq, head_dim].

        `mask` is what the method `mask` has made. With None, each token sees all tokens before it.
        """

    def loss(self, hidden: torch.Tensor, head: torch.Tensor, labels: torch.Tensor) -> Losses:
        """Applies the head's weight, and takes the cross entropy of the [seq, batch] labels."""

    def recompute(self, function: Callable[..., torch.Tensor], *inputs: Any) -> torch.Tensor:
        """Calls `function`, and again in the backward pass instead of keeping its activations."""

    def recompute_activation(self, function: Callable[..., torch.Tensor], *inputs: torch.Tensor) -> torch.Tensor:
        """Calls an activation function and the linear layer after it.

        A backend may compute the activation again in the backward pass, where that is cheaper than keeping it.
        """
