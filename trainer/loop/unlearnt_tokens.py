"""Finds the tokens in answers that a frozen head cannot write.

Pretraining pushes all tokens that it never sees down alike, so their rows of the head end up nearly equal. No hidden
state can then favour one of them over the others, and LoRA changes only the hidden states.
"""

import collections
import math
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from tokenizers import AddedToken, Tokenizer

from trainer.data.samples import Samples
from trainer.model.growth import Weights
from trainer.model.partition import Tile
from trainer.model.shape import ModelShape
from trainer.tokens.tokenizer import TOKENIZER_FILES

_SAMPLES_READ = 64  # This many are read of each source.
_ROWS_AT_ONCE = 2**12
# A row is unlearnt if another is near it by both measures. The first is their distance, as a share of the usual
# distance of a row from the mean. The second is the most by which their logits can differ. For <|im_end|>, they are
# 0.02 and 2 in SmolLM2-135M, and 0.2 and 20 in its chat model.
_NEAR_SHARE = 0.1
_NEAR_LOGITS = 8.0


def unlearnt_turn_tokens(
    shape: ModelShape, weights: Weights, sources: Sequence[Samples], files: Mapping[str, bytes]
) -> list[str]:
    """Names the markup in the answers that the weights cannot write. `files` are those of the tokenizer, if any."""
    examples = [samples for samples in sources if samples.source.has_masks]
    if not examples:
        return []
    definition = files.get(TOKENIZER_FILES[0])
    added = Tokenizer.from_str(definition.decode()).get_added_tokens_decoder() if definition else {}
    turn_ids = sorted({index for samples in examples for index in _turn_ids(samples, added)})
    unlearnt = unlearnt_ids(weights, shape, turn_ids) if turn_ids else []
    return [added[index].content if index in added else f"the id {index}" for index in unlearnt]


def unlearnt_ids(weights: Weights, shape: ModelShape, ids: list[int]) -> list[int]:
    """Returns those of the ids whose row of the head is nearly another row, or the mean, at which new rows begin."""
    head = torch.empty(shape.vocab_size, shape.hidden_size)
    norm = torch.empty(shape.hidden_size)
    weights.fill([Tile(shape.head_name, (0, 0), head), Tile("model.norm.weight", (0,), norm)])
    # The head reads a vector of length sqrt(hidden_size), times the last norm's weight. So distances are now in logits.
    head *= norm * math.sqrt(shape.hidden_size)
    head -= head.mean(dim=0)

    from_mean = head.norm(dim=1)
    from_rows = torch.cat([torch.cdist(head[ids], block) for block in head.split(_ROWS_AT_ONCE)], dim=1)
    from_rows[range(len(ids)), ids] = math.inf  # A row's distance from itself does not count.
    nearest = torch.minimum(from_rows.min(dim=1).values, from_mean[ids])
    limit = min(_NEAR_SHARE * from_mean.median().item(), _NEAR_LOGITS)
    return [index for index, distance in zip(ids, nearest.tolist(), strict=True) if distance < limit]


def _turn_ids(samples: Samples, added: Mapping[int, AddedToken]) -> set[int]:
    """Returns the token that ends most answers, and any other markup that a chat template has put into them."""
    counted_ids: set[int] = set()
    endings: collections.Counter[int] = collections.Counter()
    stride = max(1, len(samples) // _SAMPLES_READ)
    for sample in samples.read_all(range(0, len(samples), stride)):
        ids = sample.ids
        counted = sample.counted
        next_is_counted = np.append(counted[1:], False)
        counted_ids.update(ids[counted].tolist())
        endings.update(ids[counted & ~next_is_counted].tolist())

    found = {index for index, count in endings.items() if 2 * count > endings.total()}
    if samples.source.manifests:  # Another tool's labels may also count tokens that no model writes, as in prompts.
        found |= {index for index in counted_ids & added.keys() if _is_markup(added[index])}
    return found


def _is_markup(token: AddedToken) -> bool:
    return token.special or token.content.startswith(("<", "["))
