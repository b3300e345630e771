"""Rotary position embedding, in Hugging Face's layout: dimension i turns with dimension i + head_dim / 2."""

import math

import torch

from trainer.model.shape import ModelShape


def frequencies(shape: ModelShape) -> torch.Tensor:
    """Returns the angle by which each pair of dimensions turns from one position to the next."""
    exponents = torch.arange(0, shape.head_dim, 2, dtype=torch.float32, device="cpu") / shape.head_dim
    plain = 1.0 / shape.rope_theta**exponents
    scaling = shape.rope_scaling
    if scaling is None:
        return plain
    # Waves that turn often within the original context stay, slow ones are stretched, and those between are blended.
    turns = scaling.original_max_position_embeddings / (2 * math.pi / plain)
    kept = ((turns - scaling.low_freq_factor) / (scaling.high_freq_factor - scaling.low_freq_factor)).clamp(0, 1)
    return (1 - kept) * plain / scaling.factor + kept * plain


def rotation_tables(shape: ModelShape, seq_len: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns the cosines and sines in fp32, each [seq, 1, 1, head_dim / 2]."""
    positions = torch.arange(seq_len, dtype=torch.float32, device="cpu")
    angles = torch.outer(positions, frequencies(shape))[:, None, None]
    return angles.cos(), angles.sin()


def rotate(heads: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
    """Applies the rotation to [seq, batch, heads, head_dim] queries or keys."""
    first, second = heads.chunk(2, dim=-1)  # On XLA, the gradient of tensor_split would pad and select.
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1).to(heads.dtype)
