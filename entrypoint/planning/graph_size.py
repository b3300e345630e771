"""The size of the graphs on Trainium, against the limit of Neuron's compiler.

A micro-batch is one graph. In a pipeline, each stage's forward and backward passes are graphs of their own. The update
is another graph, which has matrix products only under Muon.
"""

import math
from typing import NamedTuple

from entrypoint.planning.activations import Widths, local_widths
from entrypoint.planning.muon import flops_of_largest_matrix, muon_flops
from trainer.job import Job
from trainer.job.attention import attends_on_one_core
from trainer.job.workload import Workload
from trainer.model.partition import Partition
from trainer.model.stages import PipelineStage

INSTRUCTION_LIMIT = 5_000_000  # Beyond it the compiler fails, with NCC_EBVF030 or NCC_EXTP004.
# Only matrix instructions are counted, so half of the limit is left for transposes, copies and element-wise work.
# The largest of AWS's published graphs, Llama 2 7B at tp 8, has a third.
MATRIX_SHARE = 0.5
FLOPS_PER_INSTRUCTION = 2 * 128 * 128 * 512  # The largest tile of the tensor engine.


class _Flops(NamedTuple):
    """What one stage computes for one micro-batch."""

    forward: int
    backward: int

    @property
    def total(self) -> int:
        return self.forward + self.backward


def flops_per_micro_batch(workload: Workload) -> int:
    """Returns what the busiest rank computes, with its replicated KV heads, its padding and its recompute."""
    return _flops_of_busiest_rank(workload, local_widths(workload))


def padding_cost(workload: Workload) -> float:
    """Returns the share by which padded heads raise a rank's FLOPs."""
    if not workload.padded_heads:
        return 0.0
    shape = workload.shape
    layout = workload.layout
    padded = local_widths(workload)
    even = padded._replace(
        queries=shape.num_attention_heads * shape.head_dim // layout.tp,
        keys=shape.num_key_value_heads * shape.head_dim * layout.kv_copies // layout.tp,
    )
    return _flops_of_busiest_rank(workload, padded) / _flops_of_busiest_rank(workload, even) - 1


def _flops_of_busiest_rank(workload: Workload, widths: Widths) -> int:
    return max(sum(stage.total for stage in stages) for stages in _flops_by_rank(workload, widths))


def _flops_by_rank(workload: Workload, widths: Widths) -> list[list[_Flops]]:
    """Returns the FLOPs of each stage, for each rank of a pipeline."""
    train = workload.config.train
    hidden_size = workload.shape.hidden_size
    seq_len = workload.config.data.seq_len

    # These are the multiply-adds for one token.
    qkv = hidden_size * (widths.queries + 2 * widths.keys)
    gate_up = 2 * hidden_size * widths.mlp
    linear = qkv + hidden_size * widths.queries + gate_up + hidden_size * widths.mlp
    scores = seq_len * widths.queries
    if attends_on_one_core(workload):  # That core has the instructions of both, and takes as much longer.
        scores *= workload.layout.lnc
    head = hidden_size * widths.vocab
    adapters = _adapter_values(workload)
    # Recompute leaves out the last product of each half.
    repeated = {"none": 0, "selective": gate_up, "full": gate_up + qkv + 2 * scores}[train.recompute]
    backward_products = 1 if workload.shape.lora else 2  # A frozen weight needs no gradient.
    head_backward_products = 2 if workload.shape.trains_head else 1
    # Attention has two products over the sequence, and five in its backward pass.
    block_forward = linear + adapters + 2 * scores
    block_backward = backward_products * linear + 2 * adapters + 5 * scores + repeated
    flops_per_multiply_add = 2 * train.micro_batch_size * seq_len // workload.layout.cp  # For all of a rank's tokens.

    def flops_of(stage: PipelineStage) -> _Flops:
        forward = len(stage.layers) * block_forward
        backward = len(stage.layers) * block_backward
        if stage.is_last:
            forward += head
            backward += head_backward_products * head
        return _Flops(flops_per_multiply_add * forward, flops_per_multiply_add * backward)

    return [[flops_of(stage) for stage in stages] for stages in workload.layout.stages(workload.shape)]


def _adapter_values(workload: Workload) -> int:
    """Returns the values in a rank's part of one block's adapters. That is at least their multiply-adds for a token."""
    partition = Partition(workload.shape, workload.layout.tp)
    adapters = set(workload.shape.block_parameters) - set(workload.shape.base_by_parameter)
    return sum(math.prod(partition.local_shape(parameter)) for parameter in adapters)


def matrix_instructions(workload: Workload) -> int | None:
    """Estimates the largest graph's matrix instructions on one physical NeuronCore. The native backend gives None."""
    layout = workload.layout
    if layout.backend != "neuron":
        return None
    largest_graph = max(_flops_of_largest_pass(workload), muon_flops(workload))
    return largest_graph // FLOPS_PER_INSTRUCTION // layout.lnc


def _flops_of_largest_pass(workload: Workload) -> int:
    stages = [stage for of_rank in _flops_by_rank(workload, local_widths(workload)) for stage in of_rank]
    if workload.layout.pp > 1:
        return max(max(stage.forward, stage.backward) for stage in stages)
    return max(stage.total for stage in stages)


def largest_workload(job: Job) -> Workload:
    """Returns the workload of the phase that has the largest graph."""
    return max(job.workloads(), key=lambda workload: matrix_instructions(workload) or 0)


def should_compile(workload: Workload) -> bool:
    return (matrix_instructions(workload) or 0) <= MATRIX_SHARE * INSTRUCTION_LIMIT


def describe(workload: Workload) -> str:
    """Says whether the workload should compile, and what to change if not."""
    millions = (matrix_instructions(workload) or 0) / 1e6
    if muon_flops(workload) > _flops_of_largest_pass(workload):
        graph = "Muon's update is the largest graph. It"
        remedy = _remedy_for_muon(workload)
    else:
        graph = "A micro-batch's largest graph"
        remedy = "Raise parallel.tp or parallel.pp, or lower train.micro_batch_size or data.seq_len."
    size = (
        f"{graph} has an estimated {millions:.1f} million matrix instructions, "
        f"and the compiler takes {INSTRUCTION_LIMIT / 1e6:g} million of all kinds."
    )
    if should_compile(workload):
        return f"{size} It should compile."
    return f"{size} It may not compile. {remedy}"


def _remedy_for_muon(workload: Workload) -> str:
    one_matrix = flops_of_largest_matrix(workload) // FLOPS_PER_INSTRUCTION // workload.layout.lnc
    if one_matrix > MATRIX_SHARE * INSTRUCTION_LIMIT:
        return "One matrix alone is too large, on any layout. Try mode=precompile, or use optim.name=adamw."
    return "Raise parallel.tp or parallel.pp, or use more nodes."
