"""LoRA's adapters, as layers of the model. `spec.adapter_table` says how their factors are split."""

from collections.abc import Sequence

import torch
from torch import nn
from torch.nn import functional

from trainer.model.ops import Ops
from trainer.model.spec import ROWS, layer_name


class _Factor(nn.Module):
    def __init__(self, ops: Ops, module: str) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(ops.partition.local_shape(f"{module}.weight")))

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        return functional.linear(hidden, self.weight)


class Adapters(nn.Module):
    """The adapters of the weights that are fused in one linear layer.

    Beside a column layer, the ranks gather A's few outputs, and not its input. Beside a row layer, each rank adds to
    its own term of the sum, so they send nothing.
    """

    def __init__(self, ops: Ops, module: str) -> None:
        super().__init__()
        shape = ops.partition.shape
        weights = shape.weights_in(f"{module}.weight")
        split = weights[0].split
        assert shape.lora
        assert split
        self.names = [layer_name(weight) for weight in weights]
        self.rank = shape.lora.rank
        self.scale = shape.lora.scale
        self.gather = ops.gather if split.dim == ROWS else None
        self.a = _Factor(ops, f"{module}_lora.a")
        targets = [name for name in self.names if name in shape.lora.targets]
        self.b = nn.ModuleDict({name: _Factor(ops, f"{module}_lora.b.{name}") for name in targets})

    def forward(self, hidden: torch.Tensor, outputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """Adds to the `outputs` that the frozen weights have given for `hidden`, one for each weight."""
        low_rank = self.a(hidden) * self.scale
        if self.gather:
            low_rank = self.gather(low_rank)
        by_target = dict(zip(self.b, low_rank.split(self.rank, dim=-1), strict=True))
        adapted = []
        for name, output in zip(self.names, outputs, strict=True):
            if name in by_target:
                output = output + self.b[name](by_target[name])
            adapted.append(output)
        return adapted


def adapters_for(ops: Ops, module: str) -> Adapters | None:
    """Builds the adapters of a linear layer of `Llama`. Returns None if none of its weights is a target."""
    if f"{module}_lora.a.weight" not in ops.partition.shape.weights_by_parameter:
        return None
    return Adapters(ops, module)
