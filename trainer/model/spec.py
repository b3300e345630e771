"""The one table of the model's weights.

The model's layers, the ranks' tiles, initialisation, weight decay, checkpoints and `plan` all follow from it.
"""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Literal, NamedTuple

if TYPE_CHECKING:
    from trainer.model.shape import ModelShape

ROWS = 0
COLUMNS = 1
EMBEDDING = "model.embed_tokens.weight"
EMBEDDING_PARAMETER = "embed_tokens.weight"  # The parameter of `Llama` that holds that weight.
HEAD = "lm_head.weight"
VOCABULARY_WEIGHTS = (EMBEDDING, HEAD)  # They have a row for each token.

# How a weight gets its first values. A residual weight adds to the blocks' stream.
Init = Literal["normal", "residual", "ones", "uniform", "zeros"]


class Split(NamedTuple):
    """How tensor parallelism divides a weight: along which dimension, and what that dimension counts."""

    dim: int
    by: Literal["vocabulary", "query heads", "KV heads", "features"]


@dataclass(frozen=True)
class WeightSpec:
    """One row of the table. Weights that share a parameter are fused in it by rows, in the table's order."""

    name: str  # As Hugging Face and checkpoints call it.
    parameter: str  # The parameter of `Llama` that holds it, such as layers.0.mlp.gate_up_proj.weight.
    shape: tuple[int, ...]
    split: Split | None  # None: each tensor-parallel rank has all of the weight, and a part of its gradient.
    init: Init
    decay: bool

    @property
    def is_block_matrix(self) -> bool:
        """Whether it is a matrix in a block, and so no norm, bias, embedding or head."""
        return len(self.shape) == 2 and self.name not in VOCABULARY_WEIGHTS

    @property
    def split_size(self) -> int:
        """The length of the dimension that tensor parallelism divides."""
        assert self.split
        return self.shape[self.split.dim]


def weight_table(shape: "ModelShape") -> list[WeightSpec]:
    """Lists every weight, in the model's order."""
    embedding_size = (shape.vocab_size, shape.hidden_size)
    by_vocabulary = Split(ROWS, "vocabulary")
    table = [_matrix("model.embed_tokens", "embed_tokens", embedding_size, by_vocabulary)]
    block = _block_table(shape)
    for index in range(shape.num_hidden_layers):
        table += [_in_layer(weight, index) for weight in block]
    table.append(_norm("model.norm", "norm", shape.hidden_size))
    if not shape.tie_word_embeddings:
        table.append(_matrix("lm_head", "lm_head", embedding_size, by_vocabulary))
    return table


def _block_table(shape: "ModelShape") -> list[WeightSpec]:
    """Lists one block's weights, under their names within the block."""
    hidden = shape.hidden_size
    ffn = shape.intermediate_size
    queries = shape.num_attention_heads * shape.head_dim
    keys = shape.num_key_value_heads * shape.head_dim
    qkv = [
        _matrix("self_attn.q_proj", "self_attn.qkv_proj", (queries, hidden), Split(ROWS, "query heads")),
        _matrix("self_attn.k_proj", "self_attn.qkv_proj", (keys, hidden), Split(ROWS, "KV heads")),
        _matrix("self_attn.v_proj", "self_attn.qkv_proj", (keys, hidden), Split(ROWS, "KV heads")),
    ]
    output = [
        _matrix("self_attn.o_proj", "self_attn.o_proj", (hidden, queries), Split(COLUMNS, "query heads"), "residual")
    ]
    mlp = [
        _matrix("mlp.gate_proj", "mlp.gate_up_proj", (ffn, hidden), Split(ROWS, "features")),
        _matrix("mlp.up_proj", "mlp.gate_up_proj", (ffn, hidden), Split(ROWS, "features")),
        _matrix("mlp.down_proj", "mlp.down_proj", (hidden, ffn), Split(COLUMNS, "features"), "residual"),
    ]
    table = [
        _norm("input_layernorm", "input_layernorm", hidden),
        *qkv,
        *output,
        _norm("post_attention_layernorm", "post_attention_layernorm", hidden),
        *mlp,
    ]

    options = shape.options
    if options.qk_norm:
        table.append(_norm("self_attn.q_norm", "self_attn.q_norm", shape.head_dim))
        table.append(_norm("self_attn.k_norm", "self_attn.k_norm", shape.head_dim))
    if options.qkv_bias:
        table += map(_bias_of, qkv)
    if options.output_bias:
        table += map(_bias_of, output)
    if options.mlp_bias:
        table += map(_bias_of, mlp)
    return table


def _matrix(hf_module: str, module: str, size: tuple[int, int], split: Split, init: Init = "normal") -> WeightSpec:
    """Describes the `weight` of a linear layer or an embedding, given its module in transformers and in `Llama`."""
    return WeightSpec(f"{hf_module}.weight", f"{module}.weight", size, split, init, decay=True)


def _norm(hf_module: str, module: str, size: int) -> WeightSpec:
    return WeightSpec(f"{hf_module}.weight", f"{module}.weight", (size,), split=None, init="ones", decay=False)


def _bias_of(matrix: WeightSpec) -> WeightSpec:
    """Describes a linear layer's bias, which is a parameter beside the layer. It is split like the outputs."""
    assert matrix.split
    return WeightSpec(
        name=f"{matrix.name.removesuffix('.weight')}.bias",
        parameter=f"{matrix.parameter.removesuffix('.weight')}_bias",
        shape=(matrix.shape[ROWS],),
        split=matrix.split if matrix.split.dim == ROWS else None,
        init="zeros",
        decay=False,
    )


def _in_layer(weight: WeightSpec, index: int) -> WeightSpec:
    return replace(weight, name=f"model.layers.{index}.{weight.name}", parameter=f"layers.{index}.{weight.parameter}")


def parameter_in_layer(parameter: str, index: int) -> str:
    """Turns the name of a parameter of block 0 into that of another block's."""
    return f"layers.{index}.{parameter.removeprefix('layers.0.')}"


def adapter_table(shape: "ModelShape") -> list[WeightSpec]:
    """Lists LoRA's two factors for each target, under PEFT's names. An adapter adds B @ A to its weight.

    The factor that shares the weight's split dimension is split like it. Where weights are fused, so are their As.
    """
    assert shape.lora
    table = []
    for parameter, weights in shape.base_by_parameter.items():
        if not parameter.endswith(".weight"):  # A bias gets no adapter.
            continue
        targets = [weight for weight in weights if layer_name(weight) in shape.lora.targets]
        table += [_factor_a(weight, shape.lora.rank) for weight in targets]
        table += [_factor_b(weight, shape.lora.rank) for weight in targets]
    return table


def _factor_a(weight: WeightSpec, rank: int) -> WeightSpec:
    assert weight.split
    module = weight.parameter.removesuffix(".weight")
    return WeightSpec(
        name=factor_name(weight.name, "A"),
        parameter=f"{module}_lora.a.weight",
        shape=(rank, weight.shape[COLUMNS]),
        split=weight.split if weight.split.dim == COLUMNS else None,
        init="uniform",
        decay=True,
    )


def _factor_b(weight: WeightSpec, rank: int) -> WeightSpec:
    assert weight.split
    module = weight.parameter.removesuffix(".weight")
    return WeightSpec(
        name=factor_name(weight.name, "B"),
        parameter=f"{module}_lora.b.{layer_name(weight)}.weight",
        shape=(weight.shape[ROWS], rank),
        split=weight.split if weight.split.dim == ROWS else None,
        init="zeros",
        decay=True,
    )


def layer_name(weight: WeightSpec) -> str:
    """Returns the name by which `lora.targets` knows a weight, such as q_proj."""
    return weight.name.split(".")[-2]


def factor_name(weight_name: str, factor: str) -> str:
    """Returns PEFT's name for the factor "A" or "B" of a weight's adapter."""
    return f"{weight_name.removesuffix('.weight')}.lora_{factor}.weight"
