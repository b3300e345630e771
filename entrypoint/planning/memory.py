"""Device memory for one rank, in bytes. The state is counted exactly; activations and workspace are estimates."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from trainer.job.attention import flash_obstacle
from trainer.job.layout import Layout
from trainer.job.workload import Workload
from trainer.model.kernels import loss_chunk_tokens
from trainer.model.partition import Partition
from trainer.model.stages import Stage


@dataclass(frozen=True)
class Memory:
    weights: int
    gradients: int
    optimizer: int
    activations: int  # Kept from a micro-batch's forward pass for its backward pass.
    workspace: int  # The most that is needed for a moment: logits, a recomputed block, gathered weights.
    update: int = 0  # What the update needs beyond all that.

    @property
    def total(self) -> int:
        return sum(vars(self).values())


class _Activations(NamedTuple):
    """Bytes for one micro-batch."""

    block: float  # Kept for the backward pass.
    last_stage: float  # Likewise, after the last block.
    mask: float  # Likewise, once for all blocks of a stage.
    between_blocks: float
    recompute: float  # Needed for a moment.
    loss: float  # Likewise.


def memory_needed(workload: Workload) -> Memory:
    """Returns the memory of the rank that needs the most."""
    return max(memory_by_stage(workload), key=lambda memory: memory.total)


def memory_by_stage(workload: Workload) -> list[Memory]:
    """Returns the memory of each rank of a pipeline."""
    partition, each = Partition(workload.shape, workload.layout.tp), _activations(workload)
    parameters = ("embed_tokens.weight", "norm.weight", *workload.shape.block_parameters)
    shapes = {name: partition.local_shape(name) for name in parameters}
    return [_memory_of_rank(workload, stages, shapes, each) for stages in workload.layout.stages(workload.shape)]


def _memory_of_rank(
    workload: Workload, stages: Sequence[Stage], shapes: dict[str, tuple[int, ...]], each: _Activations
) -> Memory:
    layout, size, is_last = workload.layout, value_bytes(workload), stages[-1].is_last
    counts = dict.fromkeys(workload.shape.block_parameters, sum(len(stage.layers) for stage in stages))
    has_head = is_last and not workload.shape.tie_word_embeddings  # It has the embedding's shape.
    counts |= {"embed_tokens.weight": stages[0].is_first + has_head, "norm.weight": is_last}
    sizes = {module: math.prod(shape) for module, shape in shapes.items()}
    trained = {name for name in shapes if workload.shape.is_trained(name)}
    local, local_trained = (sum(counts[name] * sizes[name] for name in names) for names in (shapes, trained))
    # Both backends split a parameter's rows over the data-parallel ranks, and the first rank has the most.
    shards = {
        name: counts[name] * -(-rows // layout.shards) * math.prod(rest) for name, (rows, *rest) in shapes.items()
    }
    shard = sum(shards[name] for name in trained)
    frozen_shard = sum(shards.values()) - shard
    kept = [each.block * len(stage.layers) + each.mask + 2 * each.between_blocks * (layout.pp > 1) for stage in stages]
    kept[-1] += is_last * each.last_stage
    activations = round(_most_under_way(layout, stages[0].index, kept))
    moment = round(max(each.loss * is_last, each.recompute))
    if layout.backend == "neuron":
        # XLA reuses only buffers that a graph reads, so the update's new weights lie beside the old ones. Its reduced
        # gradients and cast shards share the runtime's scratchpad with the activations, which stays at its largest.
        scratch = max(0, (4 + size) * shard - activations - moment)
        return Memory(size * local, 4 * local_trained, 12 * shard, activations, moment, size * local_trained + scratch)
    gathered = 0
    root = sizes["embed_tokens.weight"] + sizes["norm.weight"] if stages[0].is_first or is_last else 0
    if layout.shards == 1 and layout.precision != "fp32":
        # The model's bf16 weights lie beside their masters. One gradient at a time is on its way to its fp32 sum.
        largest = max(sizes[module] for module in trained if counts[module])
        gathered = size * (local_trained + largest)
    elif layout.shards > 1:
        one = sum(sizes[module] for module in workload.shape.block_parameters)
        one_trained = sum(sizes[module] for module in workload.shape.block_parameters if module in trained)
        # FSDP holds the root and two blocks, and a block's gradients. Or it holds all, with fp32 sums.
        gathered = size * local + 4 * local_trained if workload.gathers_once_a_step else size * (root + 2 * one)
        gathered += (size + 4) * max(one_trained, root * ("norm.weight" in trained))
    return Memory(4 * shard + size * frozen_shard, 4 * shard, 8 * shard, activations, moment + gathered)


def _most_under_way(layout: Layout, pp_rank: int, kept: list[float]) -> float:
    """Returns the most bytes that wait for a backward pass, if a pass through each of a rank's stages keeps these."""
    later_ranks, passes = layout.pp - pp_rank - 1, layout.accumulation * len(kept)
    if len(kept) == 1:
        return (later_ranks + 1) * kept[0]
    warm_up = 2 * later_ranks + (len(kept) - 1) * layout.pp
    if layout.backend == "neuron" and layout.accumulation == layout.pp:  # NxD then runs all forward passes first.
        warm_up = passes
    # The stages take turns, with pp micro-batches each. After the warm-up, a backward pass follows each forward pass.
    now = most = 0.0
    for number in range(min(passes, warm_up + layout.pp * len(kept))):
        now += kept[number // layout.pp % len(kept)]
        most = max(most, now)
        if number >= warm_up:
            now -= kept[-1 - (number - warm_up) // layout.pp % len(kept)]
    return most


def mask_cost(workload: Workload) -> int | None:
    """Returns the bytes that the document mask adds where it is a bias for the flash kernel, or else None."""
    if not _bias_bytes(workload):
        return None
    unmasked = replace(workload, config=workload.config.updated({"data.document_mask": False}))
    # Not by the totals, which hide what fits into the scratchpad that the update needs anyway.
    masked_bytes, plain_bytes = (each.activations + each.workspace for each in map(memory_needed, (workload, unmasked)))
    return masked_bytes - plain_bytes


def _bias_bytes(workload: Workload) -> int:
    """Returns the size of a micro-batch's document mask in the neuron backend's flash kernel: [seq, seq] a sample."""
    data = workload.config.data
    if not data.document_mask or workload.layout.backend != "neuron" or flash_obstacle(workload):
        return 0
    return workload.config.train.micro_batch_size * data.seq_len**2 * value_bytes(workload)


def value_bytes(workload: Workload) -> int:
    return 2 if workload.layout.precision == "bf16" else 4


def local_widths(workload: Workload) -> tuple[int, int, int, int]:
    """Returns a rank's share of the queries, of the keys, of the MLP and of the vocabulary."""
    partition = Partition(workload.shape, workload.layout.tp)
    ffn = partition.local_shape("layers.0.mlp.down_proj.weight")[1]
    return partition.query_width, partition.kv_width, ffn, partition.vocab_rows


def _activations(workload: Workload) -> _Activations:
    shape, train, layout = workload.shape, workload.config.train, workload.layout
    seq_len, size, neuron = workload.config.data.seq_len, value_bytes(workload), layout.backend == "neuron"
    queries, keys, ffn, vocab = local_widths(workload)
    # For one token. Between layers a rank has only its part of the sequence.
    between = shape.hidden_size / layout.tp
    # A GPU's fused norm keeps only its input, and so does one whose backward pass is another graph.
    norm = size * between if layout.device == "cuda" or (neuron and layout.pp > 1) else 2 * 4 * between
    regathers = (
        neuron and not workload.config.parallel.keep_gathered
    )  # NxD then keeps only its part of a layer's input.
    column_input = size * (between if regathers else shape.hidden_size)
    masked = workload.config.data.document_mask
    obstacle = flash_obstacle(workload)
    scores = (4 + size) * seq_len * queries // shape.head_dim if obstacle else 0
    if neuron:
        heads = 5 * size * queries
    else:
        keys = queries if size == 4 and layout.device != "cpu" else keys  # An accelerator repeats them in fp32.
        heads = size * ((3 if train.micro_batch_size == 1 else 4) * queries + 3 * keys)
        heads += size * queries * (masked or layout.cp > 1)  # The pieces' results, beside the joined ones.
        heads += size * (queries + (2 * layout.cp - 1) * keys) * (layout.cp > 1)  # With all ranks' keys and values.
    attention, mlp = norm + column_input + heads, norm + column_input + (4 if neuron else 2) * size * ffn
    if shape.lora:  # A frozen layer keeps no input, but an adapter keeps the rank's part of it, and A's output.
        low = size * shape.lora.rank * len(shape.lora.targets) / 2
        attention, mlp = (half - column_input + size * between + low for half in (attention, mlp))
    kept, recomputed = {
        "none": (attention + scores + mlp, 0),
        "selective": (attention + size * between, max(mlp, scores)),
        "full": (2 * size * between, max(attention + scores, mlp)),
    }[train.recompute]
    tokens = train.micro_batch_size * seq_len // layout.cp
    last_stage = tokens * norm
    if neuron:
        loss = tokens * (vocab * (2 * size + 4) + size * shape.hidden_size)  # In case the compiler fuses nothing.
        if layout.pp > 1:  # The forward graph ends with the logits in two shapes, their input and the transposed head.
            last_stage += size * (tokens * (2 * vocab + shape.hidden_size) + vocab * shape.hidden_size)
    else:
        chunk = min(tokens, loss_chunk_tokens(vocab, layout.device == "cpu"))
        head_gradient = 0 if shape.lora else 4 * vocab * shape.hidden_size
        logits = chunk * vocab * (size + 5)  # With an fp32 copy, and a byte that marks the labels.
        loss = logits + head_gradient + 2 * size * tokens * shape.hidden_size
    return _Activations(
        block=tokens * kept,
        last_stage=last_stage,
        mask=_bias_bytes(workload),
        between_blocks=tokens * size * between,
        recompute=tokens * (recomputed + mlp),
        loss=loss,
    )
