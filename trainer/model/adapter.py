"""What an adapter changes in a model, whether PEFT wrote it or a LoRA run of ours."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from trainer.model.shape import ModelShape
from trainer.model.spec import factor_name

if TYPE_CHECKING:
    from trainer.model.growth import Weights


@dataclass(frozen=True)
class Update:
    """Adds `scale * B @ A` to a weight."""

    rank: int
    scale: float


@dataclass(frozen=True)
class Adapter:
    """A weight may be replaced, updated, or both in that order."""

    tensors: "Weights"  # Has each replaced weight under its own name, and each factor under its `factor_name`.
    sizes: dict[str, tuple[int, ...]]  # Those of all `tensors`.
    updates: dict[str, Update]
    replaced: frozenset[str] = field(default_factory=frozenset)

    @classmethod
    def of_a_run(cls, tensors: "Weights", shape: ModelShape) -> "Adapter":
        """Describes the factors and the whole weights that a LoRA run with this shape has trained."""
        assert shape.lora
        update = Update(shape.lora.rank, shape.lora.scale)
        sizes = {name: factor.shape for name, factor in shape.trained.items()}
        updates = {name: update for name in shape.weights if factor_name(name, "A") in sizes}
        return cls(tensors, sizes, updates, frozenset(shape.lora.whole))

    def why_it_cannot_continue(self, shape: ModelShape) -> str | None:
        """Says why the adapters of a LoRA run with this shape cannot hold this one. Returns None if they can."""
        assert shape.lora
        frozen = self.replaced & (shape.weights.keys() - shape.trained.keys())
        if frozen:
            return f"it replaces all of {min(frozen)}"
        updates = {name: update for name, update in self.updates.items() if name in shape.weights}
        for name in updates:
            if factor_name(name, "A") not in shape.trained:
                return f"it changes {name}, which is not among lora.targets"
        rank = max((update.rank for update in updates.values()), default=0)
        if rank > shape.lora.rank:
            return f"its rank is {rank}, and lora.rank only {shape.lora.rank}"
        return None
