"""How a pipeline divides the model into stages of blocks."""

import functools
import itertools
import math
from dataclasses import dataclass

from trainer.model.shape import ModelShape


@dataclass(frozen=True)
class Stage:
    """Consecutive blocks. The first stage also has the embedding, and the last has the last norm and the head."""

    index: int
    layers: range
    is_last: bool

    @property
    def is_first(self) -> bool:
        return self.index == 0


@functools.lru_cache(maxsize=64)  # `plan` asks for hundreds of layouts.
def split_model(shape: ModelShape, count: int = 1) -> tuple[Stage, ...]:
    """Gives each stage one block, and each further block to the stage that then has the least to do.

    The embedding counts as one block, and the head as its size in blocks. In a tie a middle stage takes the block, and
    of those the latest, because it keeps the activations of the fewest micro-batches.
    """
    block = sum(math.prod(weight.shape) for name in shape.block_parameters for weight in shape.weights_in(name))
    layers, ends = [1] * count, [0.0] * count
    ends[0] += 1
    ends[-1] += max(1, shape.vocab_size * shape.hidden_size / block)
    preferred = [*range(count - 2, -1, -1), count - 1]
    for _ in range(shape.num_hidden_layers - count):
        layers[min(preferred, key=lambda index: layers[index] + ends[index])] += 1
    bounds = itertools.pairwise([0, *itertools.accumulate(layers)])
    return tuple(Stage(index, range(*bound), index == count - 1) for index, bound in enumerate(bounds))
