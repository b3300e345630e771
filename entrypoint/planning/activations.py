"""Estimates the bytes of one micro-batch's activations on one rank."""

from typing import NamedTuple

from trainer.job.attention import flash_obstacle
from trainer.job.workload import Workload
from trainer.model.kernels import loss_chunk_tokens
from trainer.model.partition import Partition

FP32_BYTES = 4


class Widths(NamedTuple):
    """A rank's share of the dimensions that tensor parallelism splits, with any padding."""

    queries: int
    keys: int
    mlp: int
    vocab: int


class Activations(NamedTuple):
    """Bytes for one micro-batch."""

    # These are kept for the backward pass.
    block: float
    last_stage: float  # What follows the last block.
    mask: float  # All blocks of a stage share it.
    between_blocks: float
    # These are needed for a moment.
    recompute: float
    loss: float


def value_bytes(workload: Workload) -> int:
    """Returns the size of one value in the precision of the passes."""
    return 2 if workload.layout.precision == "bf16" else FP32_BYTES


def local_widths(workload: Workload) -> Widths:
    partition = Partition(workload.shape, workload.layout.tp)
    mlp = partition.local_shape("layers.0.mlp.down_proj.weight")[1]
    return Widths(queries=partition.query_width, keys=partition.kv_width, mlp=mlp, vocab=partition.vocab_rows)


def mask_bias_bytes(workload: Workload) -> int:
    """Returns the size of a micro-batch's masks in the neuron backend's flash kernel. Each is [seq, seq] a sample."""
    if workload.layout.backend != "neuron" or flash_obstacle(workload):
        return 0
    config = workload.config
    return workload.masks * config.train.micro_batch_size * config.data.seq_len**2 * value_bytes(workload)


def activations_of(workload: Workload) -> Activations:
    widths = local_widths(workload)
    # These are the bytes for one token.
    hidden = _hidden_state(workload)
    norm = _norm(workload)
    scores = _scores(workload, widths)
    layer_input = _layer_input(workload)
    attention = norm + layer_input + _heads(workload, widths)
    if workload.shape.options.qk_norm:
        attention += _norm_bytes_per_value(workload) * (widths.queries + widths.keys)
    mlp = norm + layer_input + _mlp_inside(workload, widths)

    recompute = workload.config.train.recompute
    if recompute == "none":
        kept = attention + scores + mlp
        recomputed = 0.0
    elif recompute == "selective":
        kept = attention + hidden
        recomputed = max(mlp, scores)
    else:
        kept = 2 * hidden
        recomputed = max(attention + scores, mlp)

    tokens = workload.config.train.micro_batch_size * workload.config.data.seq_len // workload.layout.cp
    return Activations(
        block=tokens * kept,
        last_stage=tokens * norm + _kept_by_the_head(workload, widths, tokens),
        mask=mask_bias_bytes(workload),
        between_blocks=tokens * hidden,
        recompute=tokens * (recomputed + mlp),
        loss=_loss(workload, widths, tokens),
    )


def _hidden_state(workload: Workload) -> float:
    """Returns the bytes for a token between two layers, where a rank has only its part of the sequence."""
    return value_bytes(workload) * workload.shape.hidden_size / workload.layout.tp


def _norm(workload: Workload) -> float:
    """Returns the bytes that a norm between two layers keeps for a token."""
    return _norm_bytes_per_value(workload) * workload.shape.hidden_size / workload.layout.tp


def _norm_bytes_per_value(workload: Workload) -> int:
    layout = workload.layout
    # A GPU's fused norm keeps only its input, and so does one whose backward pass is another graph.
    if layout.device == "cuda" or (layout.backend == "neuron" and layout.pp > 1):
        return value_bytes(workload)
    return 2 * FP32_BYTES


def _layer_input(workload: Workload) -> float:
    """Returns the bytes that the first linear layer in each half of a block keeps for a token."""
    lora = workload.shape.lora
    if lora:  # A frozen layer keeps no input, but an adapter keeps the rank's part of it, and A's output.
        return _hidden_state(workload) + value_bytes(workload) * lora.rank * len(lora.targets) / 2
    if workload.layout.backend == "neuron" and not workload.config.parallel.keep_gathered:
        return _hidden_state(workload)  # NxD keeps only its part, and gathers the rest again.
    return value_bytes(workload) * workload.shape.hidden_size


def _heads(workload: Workload, widths: Widths) -> int:
    """Returns the bytes that attention keeps for a token, without its scores."""
    layout = workload.layout
    size = value_bytes(workload)
    if layout.backend == "neuron":
        return 5 * size * widths.queries

    repeats_keys = size == FP32_BYTES and layout.device != "cpu"  # An accelerator does that in fp32.
    keys = widths.queries if repeats_keys else widths.keys
    query_sized_tensors = 3 if workload.config.train.micro_batch_size == 1 else 4
    values = query_sized_tensors * widths.queries + 3 * keys
    if workload.masks or layout.cp > 1:  # The pieces' results lie beside the joined ones.
        values += widths.queries
    if workload.padded_heads:  # So does the result in which the padding is cleared.
        values += widths.queries
    if layout.cp > 1:  # A rank also holds the keys and values of all ranks.
        values += widths.queries + (2 * layout.cp - 1) * keys
    return size * values


def _scores(workload: Workload, widths: Widths) -> int:
    """Returns the bytes of a token's attention scores and weights. A flash kernel keeps none."""
    if not flash_obstacle(workload):
        return 0
    per_score = FP32_BYTES + value_bytes(workload)
    return per_score * workload.config.data.seq_len * widths.queries // workload.shape.head_dim


def _mlp_inside(workload: Workload, widths: Widths) -> int:
    """Returns the bytes that the MLP keeps for a token between its two linear layers."""
    tensors = 4 if workload.layout.backend == "neuron" else 2
    return tensors * value_bytes(workload) * widths.mlp


def _kept_by_the_head(workload: Workload, widths: Widths, tokens: int) -> int:
    """In NxD's pipeline, the forward graph ends with the logits in two shapes, their input and the transposed head."""
    if workload.layout.backend != "neuron" or workload.layout.pp == 1:
        return 0
    hidden_size = workload.shape.hidden_size
    values = tokens * (2 * widths.vocab + hidden_size) + widths.vocab * hidden_size
    return value_bytes(workload) * values


def _loss(workload: Workload, widths: Widths, tokens: int) -> int:
    """Returns the bytes that the loss of a micro-batch needs for a moment."""
    size = value_bytes(workload)
    hidden_size = workload.shape.hidden_size
    if workload.layout.backend == "neuron":  # This holds even if the compiler fuses nothing.
        return tokens * (widths.vocab * (2 * size + FP32_BYTES) + size * hidden_size)

    chunk_tokens = min(tokens, loss_chunk_tokens(widths.vocab, workload.layout.device == "cpu"))
    per_logit = size + FP32_BYTES + 1  # It has an fp32 copy, and a byte that marks the labels.
    logits = chunk_tokens * widths.vocab * per_logit
    head_gradient = FP32_BYTES * widths.vocab * hidden_size if workload.shape.trains_head else 0
    return logits + head_gradient + 2 * size * tokens * hidden_size
