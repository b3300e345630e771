"""The one table of the model's weights.

The model's layers, the ranks' tiles, initialisation, weight decay, checkpoints and `plan` all follow from it.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

if TYPE_CHECKING:
    from trainer.model.shape import ModelShape

ROWS, COLUMNS = 0, 1
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


class Split(NamedTuple):
    """How tensor parallelism divides a weight: along which dimension, and what that dimension counts."""

    dim: int
    by: Literal["vocabulary", "query heads", "KV heads", "features"]


@dataclass(frozen=True)
class WeightSpec:
    name: str  # As Hugging Face and checkpoints call it.
    module: str  # The module of `Llama` that holds it. Weights that share one are fused by rows, in the table's order.
    shape: tuple[int, ...]
    split: Split | None  # None: each tensor-parallel rank has all of the weight, and a part of its gradient.
    init: Literal["normal", "residual", "ones", "uniform", "zeros"]  # A residual weight adds to the blocks' stream.
    decay: bool


def weight_table(shape: "ModelShape") -> list[WeightSpec]:
    """Lists every weight, in the model's order."""
    vocab, hidden, ffn = shape.vocab_size, shape.hidden_size, shape.intermediate_size
    queries, keys = shape.num_attention_heads * shape.head_dim, shape.num_key_value_heads * shape.head_dim
    first = [
        ("model.embed_tokens", "embed_tokens", (vocab, hidden), Split(ROWS, "vocabulary"), "normal", True),
    ]
    block = [
        ("input_layernorm", "input_layernorm", (hidden,), None, "ones", False),
        ("self_attn.q_proj", "self_attn.qkv_proj", (queries, hidden), Split(ROWS, "query heads"), "normal", True),
        ("self_attn.k_proj", "self_attn.qkv_proj", (keys, hidden), Split(ROWS, "KV heads"), "normal", True),
        ("self_attn.v_proj", "self_attn.qkv_proj", (keys, hidden), Split(ROWS, "KV heads"), "normal", True),
        ("self_attn.o_proj", "self_attn.o_proj", (hidden, queries), Split(COLUMNS, "query heads"), "residual", True),
        ("post_attention_layernorm", "post_attention_layernorm", (hidden,), None, "ones", False),
        ("mlp.gate_proj", "mlp.gate_up_proj", (ffn, hidden), Split(ROWS, "features"), "normal", True),
        ("mlp.up_proj", "mlp.gate_up_proj", (ffn, hidden), Split(ROWS, "features"), "normal", True),
        ("mlp.down_proj", "mlp.down_proj", (hidden, ffn), Split(COLUMNS, "features"), "residual", True),
    ]
    last = [
        ("model.norm", "norm", (hidden,), None, "ones", False),
        ("lm_head", "lm_head", (vocab, hidden), Split(ROWS, "vocabulary"), "normal", True),
    ]
    blocks = [
        (f"model.layers.{index}.{name}", f"layers.{index}.{module}", *rest)
        for index in range(shape.num_hidden_layers)
        for name, module, *rest in block
    ]
    rows: list[Any] = [*first, *blocks, *(last[:1] if shape.tie_word_embeddings else last)]
    return [WeightSpec(f"{name}.weight", *rest) for name, *rest in rows]


def adapter_table(shape: "ModelShape") -> list[WeightSpec]:
    """Lists LoRA's two factors for each target, under PEFT's names. An adapter adds B @ A to its weight.

    The factor that shares the weight's split dimension is split like it. Where weights are fused, so are their As.
    """
    table = []
    for module, weights in shape.base_by_module.items():
        targets = [weight for weight in weights if shape.lora and layer_name(weight) in shape.lora.targets]
        for factor, weight in ((factor, weight) for factor in "AB" for weight in targets):
            assert shape.lora and weight.split
            name, (outputs, inputs) = factor_name(weight.name, factor), weight.shape
            split = weight.split if (weight.split.dim == COLUMNS) == (factor == "A") else None
            if factor == "A":
                table.append(WeightSpec(name, f"{module}_lora.a", (shape.lora.rank, inputs), split, "uniform", True))
            else:
                holder = f"{module}_lora.b.{layer_name(weight)}"
                table.append(WeightSpec(name, holder, (outputs, shape.lora.rank), split, "zeros", True))
    return table


def layer_name(weight: WeightSpec) -> str:
    """Returns the name by which `lora.targets` knows a weight, such as q_proj."""
    return weight.name.split(".")[-2]


def factor_name(weight_name: str, factor: str) -> str:
    return f"{weight_name.removesuffix('.weight')}.lora_{factor}.weight"
