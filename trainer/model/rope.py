"""Rotary position embedding, in Hugging Face's layout: dimension i turns with dimension i + head_dim / 2."""

import math

import torch

from trainer.model.rope_scaling import LinearScaling, RopeScaling, YarnScaling
from trainer.model.shape import ModelShape


def frequencies(shape: ModelShape) -> torch.Tensor:
    """Returns the angle by which each pair of dimensions turns from one position to the next."""
    exponents = torch.arange(0, shape.head_dim, 2, dtype=torch.float32, device="cpu") / shape.head_dim
    plain = 1.0 / shape.rope_theta**exponents
    scaling = shape.rope_scaling
    if scaling is None:
        return plain
    if isinstance(scaling, LinearScaling):
        return plain / scaling.factor
    # Waves that turn often within the original context stay, slow ones are stretched, and those between are blended.
    kept = _kept_by_yarn(scaling, shape) if isinstance(scaling, YarnScaling) else _kept_by_llama(scaling, plain)
    return (1 - kept) * plain / scaling.factor + kept * plain


def _kept_by_llama(scaling: RopeScaling, plain: torch.Tensor) -> torch.Tensor:
    """Returns the share of each frequency that is not stretched. It is linear in the wave's turns."""
    turns = scaling.original_max_position_embeddings / (2 * math.pi / plain)
    return ((turns - scaling.low_freq_factor) / (scaling.high_freq_factor - scaling.low_freq_factor)).clamp(0, 1)


def _kept_by_yarn(scaling: YarnScaling, shape: ModelShape) -> torch.Tensor:
    """Returns the share of each frequency that is not stretched. It is linear in the number of the pair."""

    def pair_that_turns(turns: float) -> float:
        wavelength = scaling.original_max_position_embeddings / turns
        return shape.head_dim / 2 * math.log(wavelength / (2 * math.pi), shape.rope_theta)

    last_kept = pair_that_turns(scaling.beta_fast)
    first_stretched = pair_that_turns(scaling.beta_slow)
    if scaling.truncate:
        last_kept = math.floor(last_kept)
        first_stretched = math.ceil(first_stretched)
    last_kept = max(last_kept, 0)
    first_stretched = min(first_stretched, shape.head_dim - 1)
    blended_pairs = (first_stretched - last_kept) or 0.001  # transformers avoids a division by zero in the same way.
    pairs = torch.arange(shape.head_dim // 2, dtype=torch.float32, device="cpu")
    return 1 - ((pairs - last_kept) / blended_pairs).clamp(0, 1)


def _magnitude(shape: ModelShape) -> float:
    """Returns the factor by which the rotation lengthens a query or a key. Only YaRN has one."""
    scaling = shape.rope_scaling
    if not isinstance(scaling, YarnScaling):
        return 1.0
    if scaling.attention_factor:
        return scaling.attention_factor
    growth = 0.1 * math.log(max(scaling.factor, 1))
    if scaling.mscale and scaling.mscale_all_dim:
        return (1 + scaling.mscale * growth) / (1 + scaling.mscale_all_dim * growth)
    return 1 + growth


def rotation_tables(shape: ModelShape, seq_len: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns the cosines and sines in fp32, each [seq, 1, 1, head_dim / 2]."""
    positions = torch.arange(seq_len, dtype=torch.float32, device="cpu")
    angles = torch.outer(positions, frequencies(shape))[:, None, None]
    magnitude = _magnitude(shape)
    return angles.cos() * magnitude, angles.sin() * magnitude


def rotate(heads: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
    """Applies the rotation to [seq, batch, heads, head_dim] queries or keys."""
    first, second = heads.chunk(2, dim=-1)  # On XLA, the gradient of tensor_split would pad and select.
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1).to(heads.dtype)
