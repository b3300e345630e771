"""The ways in which a model may differ from Llama. Each family sets some of them from its config."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Options:
    """The defaults give Llama."""

    qkv_bias: bool = False  # On the query, key and value projections.
    output_bias: bool = False  # On attention's output projection.
    mlp_bias: bool = False  # On all three projections of the feed-forward layer.
    qk_norm: bool = False  # An RMSNorm on each head's query and key, before RoPE.
    sliding_window: int | None = None  # How many keys a query sees, its own included, in the layers with a window.
    layers_with_window: tuple[int, ...] = ()
    layers_without_rope: tuple[int, ...] = ()
    embedding_multiplier: float = 1.0  # On what enters the first block, and not on a tied head.
    attention_multiplier: float | None = None  # On the scores, in place of head_dim ** -0.5.
    residual_multiplier: float = 1.0  # On what each half of a block adds to the hidden states, its bias included.
    logits_scaling: float = 1.0  # The logits are divided by it.
