"""How a pipeline divides the model into stages of blocks."""

import functools
import itertools
import math
from dataclasses import dataclass

from trainer.model.shape import ModelShape


@dataclass(frozen=True)
class PipelineStage:
    """Consecutive blocks. The first stage also has the embedding, and the last has the last norm and the head."""

    index: int
    layers: range
    is_last: bool

    @property
    def is_first(self) -> bool:
        return self.index == 0


@functools.lru_cache(maxsize=64)  # `plan` asks for hundreds of layouts.
def split_model(shape: ModelShape, count: int = 1) -> tuple[PipelineStage, ...]:
    """Gives each stage one block, and each further block to the stage that then has the least to do.

    The embedding counts as one block, and the head as its size in blocks. In a tie a middle stage takes the block, and
    of those the latest, because it keeps the activations of the fewest micro-batches.
    """
    ends = [0.0] * count  # The work of each stage beside its blocks.
    ends[0] += 1
    ends[-1] += max(1, shape.vocab_size * shape.hidden_size / _values_in_a_block(shape))

    layers = [1] * count
    preferred = [*reversed(range(count - 1)), count - 1]
    for _ in range(shape.num_hidden_layers - count):
        least_busy = min(preferred, key=lambda index: layers[index] + ends[index])
        layers[least_busy] += 1

    bounds = itertools.pairwise([0, *itertools.accumulate(layers)])
    return tuple(
        PipelineStage(index, range(start, stop), is_last=index == count - 1)
        for index, (start, stop) in enumerate(bounds)
    )


def _values_in_a_block(shape: ModelShape) -> int:
    weights = [weight for parameter in shape.block_parameters for weight in shape.weights_in(parameter)]
    return sum(math.prod(weight.shape) for weight in weights)
