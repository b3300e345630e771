"""The size of a micro-batch's graph on Trainium, against the limit of Neuron's compiler.

In a pipeline, each stage's forward and backward passes are graphs of their own.
"""

import math

from entrypoint.planning.memory import local_widths
from trainer.job import Job
from trainer.job.workload import Workload
from trainer.model.partition import Partition
from trainer.model.stages import Stage

INSTRUCTION_LIMIT = 5_000_000  # Beyond it the compiler fails, with NCC_EBVF030 or NCC_EXTP004.
# Only matrix instructions are counted, so half of the limit is left for transposes, copies and element-wise work.
# The largest of AWS's published graphs, Llama 2 7B at tp 8, has a third.
MATRIX_SHARE = 0.5
_FLOPS_PER_INSTRUCTION = 2 * 128 * 128 * 512  # The largest tile of the tensor engine.


def flops_per_micro_batch(workload: Workload) -> int:
    """Returns what the busiest rank computes, with its replicated KV heads and its recompute."""
    return max(sum(map(sum, passes)) for passes in _flops_by_rank(workload))


def _flops_by_rank(workload: Workload) -> list[list[tuple[int, int]]]:
    """Returns the FLOPs of the forward and of the backward pass, for each stage of each rank of a pipeline."""
    train, hidden, seq_len = workload.config.train, workload.shape.hidden_size, workload.config.data.seq_len
    queries, keys, ffn, vocab = local_widths(workload)
    # Multiply-adds for one token. Attention has two products over the sequence, and five in its backward pass.
    qkv, gate_up, scores = hidden * (queries + 2 * keys), 2 * hidden * ffn, seq_len * queries
    linear, head = qkv + hidden * queries + gate_up + hidden * ffn, hidden * vocab
    # Recompute leaves out the last product of each half.
    repeated = {"none": 0, "selective": gate_up, "full": gate_up + qkv + 2 * scores}[train.recompute]
    products = 1 if workload.shape.lora else 2  # In a layer's backward pass. A frozen weight needs no gradient.
    adapters = _adapter_values(workload)
    factor = 2 * train.micro_batch_size * seq_len // workload.layout.cp

    def passes(stage: Stage) -> tuple[int, int]:
        forward = len(stage.layers) * (linear + adapters + 2 * scores) + stage.is_last * head
        backward = len(stage.layers) * (products * linear + 2 * adapters + 5 * scores + repeated)
        backward += stage.is_last * products * head
        return factor * forward, factor * backward

    return [list(map(passes, stages)) for stages in workload.layout.stages(workload.shape)]


def _adapter_values(workload: Workload) -> int:
    """Returns the values in a rank's part of one block's adapters. That is at least their multiply-adds for a token."""
    partition = Partition(workload.shape, workload.layout.tp)
    factors = set(workload.shape.block_parameters) - set(workload.shape.base_by_parameter)
    return sum(math.prod(partition.local_shape(parameter)) for parameter in factors)


def matrix_instructions(workload: Workload) -> int | None:
    """Estimates the largest graph's matrix instructions on one physical NeuronCore. The native backend gives None."""
    if workload.layout.backend != "neuron":
        return None
    graphs = (
        max(stage) if workload.layout.pp > 1 else sum(stage) for rank in _flops_by_rank(workload) for stage in rank
    )
    return max(graphs) // _FLOPS_PER_INSTRUCTION // workload.layout.lnc


def largest_workload(job: Job) -> Workload:
    """Returns the workload of the phase that has the largest graph."""
    return max(job.workloads(), key=lambda workload: matrix_instructions(workload) or 0)


def should_compile(workload: Workload) -> bool:
    return (matrix_instructions(workload) or 0) <= MATRIX_SHARE * INSTRUCTION_LIMIT


def describe(workload: Workload) -> str:
    millions = (matrix_instructions(workload) or 0) / 1e6
    size = (
        f"A micro-batch's largest graph has an estimated {millions:.1f} million matrix "
        f"instructions, and the compiler takes {INSTRUCTION_LIMIT / 1e6:g} million of all kinds."
    )
    if should_compile(workload):
        return f"{size} It should compile."
    return (
        f"{size} It may not compile. Raise parallel.tp or parallel.pp, or lower train.micro_batch_size or data.seq_len."
    )
