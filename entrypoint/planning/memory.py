"""Device memory for one rank, in bytes. The state is counted exactly; activations and workspace are estimates."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from entrypoint.planning.activations import FP32_BYTES, Activations, activations_of, mask_bias_bytes, value_bytes
from entrypoint.planning.muon import muon_workspace
from trainer.job.layout import Layout
from trainer.job.workload import Workload
from trainer.model.partition import Partition
from trainer.model.spec import EMBEDDING_PARAMETER, HEAD
from trainer.model.stages import PipelineStage


@dataclass(frozen=True, kw_only=True)
class Memory:
    """The bytes that one rank needs, by their use."""

    weights: int
    gradients: int
    optimizer: int
    activations: int  # Kept from a micro-batch's forward pass for its backward pass.
    workspace: int  # The most that is needed for a moment: logits, a recomputed block, gathered weights.
    update: int = 0  # What the update needs beyond all that.

    @property
    def total(self) -> int:
        return sum(vars(self).values())


@dataclass(frozen=True)
class _Parameter:
    """One kind of parameter, such as a block's down projection, as a rank holds it after tensor parallelism."""

    shape: tuple[int, ...]
    count: int  # How many of them the rank has.
    is_trained: bool
    state_tensors: int  # How many the optimizer keeps for it, if it is trained.

    @property
    def size(self) -> int:
        """The values in one of them."""
        return math.prod(self.shape)

    @property
    def values(self) -> int:
        return self.count * self.size

    def shard_values(self, shards: int) -> int:
        """Both backends split a parameter's rows over the data-parallel ranks, and the first rank has the most."""
        rows, *other_sizes = self.shape
        return self.count * math.ceil(rows / shards) * math.prod(other_sizes)


def memory_needed(workload: Workload) -> Memory:
    """Returns the memory of the rank that needs the most."""
    return max(memory_by_stage(workload), key=lambda memory: memory.total)


def memory_by_stage(workload: Workload) -> list[Memory]:
    """Returns the memory of each rank of a pipeline."""
    partition = Partition(workload.shape, workload.layout.tp)
    outside_blocks = [name for name in workload.shape.base_by_parameter if not name.startswith("layers.")]
    shapes = {name: partition.local_shape(name) for name in (*outside_blocks, *workload.shape.block_parameters)}
    micro_batch = activations_of(workload)
    return [_memory_of_rank(workload, stages, shapes, micro_batch) for stages in workload.layout.stages(workload.shape)]


def mask_cost(workload: Workload) -> int | None:
    """Returns the bytes that the document mask adds where it is a bias for the flash kernel, or else None."""
    if not (workload.config.data.document_mask and mask_bias_bytes(workload)):
        return None
    masked = memory_needed(workload)
    plain = memory_needed(replace(workload, config=workload.config.updated({"data.document_mask": False})))
    # The totals would hide what fits into the scratchpad that the update needs anyway.
    return (masked.activations + masked.workspace) - (plain.activations + plain.workspace)


def _memory_of_rank(
    workload: Workload, stages: Sequence[PipelineStage], shapes: dict[str, tuple[int, ...]], micro_batch: Activations
) -> Memory:
    layout = workload.layout
    size = value_bytes(workload)
    parameters = _parameters_of_rank(workload, stages, shapes)
    trained = [parameter for parameter in parameters.values() if parameter.is_trained]
    frozen = [parameter for parameter in parameters.values() if not parameter.is_trained]
    trained_shard = sum(parameter.shard_values(layout.shards) for parameter in trained)
    state_values = sum(parameter.state_tensors * parameter.shard_values(layout.shards) for parameter in trained)

    activations = _kept_activations(layout, stages, micro_batch)
    loss = micro_batch.loss if stages[-1].is_last else 0
    workspace = round(max(loss, micro_batch.recompute))
    muon = muon_workspace(workload, stages)

    if layout.backend == "neuron":
        trained_values = sum(parameter.values for parameter in trained)
        # XLA reuses only buffers that a graph reads, so the update's new weights lie beside the old ones. Its reduced
        # gradients and cast shards share the runtime's scratchpad with the activations, which stays at its largest.
        extra_scratchpad = max(0, (FP32_BYTES + size) * trained_shard + muon - activations - workspace)
        return Memory(
            weights=size * sum(parameter.values for parameter in parameters.values()),
            gradients=FP32_BYTES * trained_values,
            optimizer=FP32_BYTES * (trained_shard + state_values),  # It holds the master weights too.
            activations=activations,
            workspace=workspace,
            update=size * trained_values + extra_scratchpad,
        )

    frozen_shard = sum(parameter.shard_values(layout.shards) for parameter in frozen)
    return Memory(
        weights=FP32_BYTES * trained_shard + size * frozen_shard,
        gradients=FP32_BYTES * trained_shard,
        optimizer=FP32_BYTES * state_values,
        activations=activations,
        workspace=workspace + _working_copies(workload, stages, parameters),
        update=max(0, muon - activations - workspace),
    )


def _parameters_of_rank(
    workload: Workload, stages: Sequence[PipelineStage], shapes: dict[str, tuple[int, ...]]
) -> dict[str, _Parameter]:
    shape = workload.shape
    counts = dict.fromkeys(shape.block_parameters, sum(len(stage.layers) for stage in stages))
    has_tied_head = shape.tie_word_embeddings and stages[-1].is_last  # In a pipeline, that is a copy.
    counts[EMBEDDING_PARAMETER] = 1 if stages[0].is_first or has_tied_head else 0
    counts |= dict.fromkeys(("norm.weight", HEAD), 1 if stages[-1].is_last else 0)

    parameters = {}
    for name, local_shape in shapes.items():
        state_tensors = len(workload.state_kinds(name))
        parameters[name] = _Parameter(local_shape, counts[name], shape.is_trained(name), state_tensors)
    return parameters


def _working_copies(workload: Workload, stages: Sequence[PipelineStage], parameters: dict[str, _Parameter]) -> int:
    """Returns the bytes of the weights and gradients that the native backend holds beside its fp32 shards."""
    layout = workload.layout
    size = value_bytes(workload)
    trained = [parameter for parameter in parameters.values() if parameter.is_trained]
    trained_values = sum(parameter.values for parameter in trained)
    if layout.shards == 1:
        if layout.precision == "fp32":
            return 0
        # The model's bf16 weights lie beside their masters. One gradient at a time is on its way to its fp32 sum.
        largest = max(parameter.size for parameter in trained if parameter.count)
        return size * (trained_values + largest)

    block = [parameters[name] for name in workload.shape.block_parameters]
    has_root = stages[0].is_first or stages[-1].is_last  # FSDP's root is what lies outside the blocks.
    root_values = parameters[EMBEDDING_PARAMETER].size + parameters["norm.weight"].size if has_root else 0
    if workload.gathers_once_a_step:  # FSDP holds all weights, and the fp32 sums of their gradients.
        gathered = size * sum(parameter.values for parameter in parameters.values()) + FP32_BYTES * trained_values
    else:  # It holds the root and two blocks.
        gathered = size * (root_values + 2 * sum(parameter.size for parameter in block))

    # The gradients of one block, or of the root, are on their way to being summed.
    trained_in_block = sum(parameter.size for parameter in block if parameter.is_trained)
    trains_root = workload.shape.trains_head or parameters[EMBEDDING_PARAMETER].is_trained
    trained_in_root = root_values if trains_root else 0
    return gathered + (size + FP32_BYTES) * max(trained_in_block, trained_in_root)


def _kept_activations(layout: Layout, stages: Sequence[PipelineStage], micro_batch: Activations) -> int:
    """Returns the most bytes that a rank keeps for backward passes."""
    input_and_output = 2 * micro_batch.between_blocks if layout.pp > 1 else 0
    kept_by_stage = [micro_batch.block * len(stage.layers) + micro_batch.mask + input_and_output for stage in stages]
    if stages[-1].is_last:
        kept_by_stage[-1] += micro_batch.last_stage
    return round(_most_under_way(layout, stages[0].index, kept_by_stage))


def _most_under_way(layout: Layout, pp_rank: int, kept_by_stage: list[float]) -> float:
    """Returns the most bytes that wait for a backward pass, if a pass through each of a rank's stages keeps these."""
    later_ranks = layout.pp - pp_rank - 1
    stage_count = len(kept_by_stage)
    if stage_count == 1:
        return (later_ranks + 1) * kept_by_stage[0]

    forward_passes = layout.accumulation * stage_count
    warm_up = 2 * later_ranks + (stage_count - 1) * layout.pp
    if layout.backend == "neuron" and layout.accumulation == layout.pp:  # NxD then runs all forward passes first.
        warm_up = forward_passes
    # The stages take turns, with pp micro-batches each. After the warm-up, a backward pass follows each forward pass.
    waiting = 0.0
    most = 0.0
    for number in range(min(forward_passes, warm_up + layout.pp * stage_count)):
        forward_stage = number // layout.pp % stage_count
        waiting += kept_by_stage[forward_stage]
        most = max(most, waiting)
        if number >= warm_up:
            backward_turn = (number - warm_up) // layout.pp % stage_count
            waiting -= kept_by_stage[-1 - backward_turn]  # Backward passes begin with the last stage.
    return most
