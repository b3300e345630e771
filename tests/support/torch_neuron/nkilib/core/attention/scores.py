"""What the two kernels' stand-ins share. AWS's library has no such module."""

import torch

PARTITIONS = 128


def masked_scores(queries, keys, scale, bound_min, bound_max):
    """Returns float32 scores for [..., seq, head_dim] inputs. Query i sees key j if j <= i and min[i] <= j < max[i]."""
    scores = queries.float() @ keys.float().transpose(-1, -2) * scale
    positions = torch.arange(queries.shape[-2], device=queries.device)
    visible = positions <= positions[:, None]
    if bound_min is not None:
        visible = visible & (positions >= bound_min.reshape(-1, 1))
        visible = visible & (positions < bound_max.reshape(-1, 1))
    return scores.masked_fill(~visible, -torch.inf)
