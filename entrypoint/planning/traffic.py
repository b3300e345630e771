"""The bytes that all ranks together send for one token of a step, with ring collectives."""

from entrypoint.planning.memory import value_bytes
from trainer.job.workload import Workload


def traffic_by_axis(workload: Workload) -> dict[str, int]:
    return {"tp": _tensor(workload), "cp": _context(workload), "pp": _pipeline(workload), "dp": _data(workload)}


def gathers_each_micro_batch(workload: Workload) -> bool:
    """Whether FSDP gathers weights and sums gradients for every micro-batch. Otherwise that happens once a step."""
    return not workload.gathers_once_a_step


def _tensor(workload: Workload) -> int:
    size, neuron = value_bytes(workload), workload.layout.backend == "neuron"
    recomputed = {"none": 0, "selective": 1, "full": 2}[workload.config.train.recompute]
    # Each half of a block gathers and sums once in either pass, and recompute repeats its first gather.
    summed = 4 if neuron and workload.config.parallel.tp_sums == "fp32" else size
    # NxD's other halves gather their input again for the weight's gradient.
    regathers = neuron and not (workload.config.parallel.keep_gathered or workload.shape.lora)
    per_block = 4 * (size + summed) + size * (2 if regathers else recomputed)
    per_value = workload.shape.num_hidden_layers * per_block + 3 * size + summed  # With the embedding and the head.
    return (workload.layout.tp - 1) * workload.shape.hidden_size * per_value


def _context(workload: Workload) -> int:
    """Each block gathers its keys and values, again if it is recomputed, and sums their gradients in fp32."""
    shape, gathers = workload.shape, 2 if workload.config.train.recompute == "full" else 1
    values = shape.num_hidden_layers * 2 * shape.num_key_value_heads * shape.head_dim
    return (workload.layout.cp - 1) * values * (gathers * value_bytes(workload) + 4)


def _pipeline(workload: Workload) -> int:
    """Hidden states go forth, and their gradients back. NxD's send is an all-gather, so as many zeros come back."""
    layout = workload.layout
    transfers = (layout.pp * layout.virtual_stages - 1) * (4 if layout.backend == "neuron" else 2)
    return transfers * workload.shape.hidden_size * value_bytes(workload)


def _data(workload: Workload) -> int:
    layout, size = workload.layout, value_bytes(workload)
    per_parameter = (2 * size + 4) * layout.accumulation if gathers_each_micro_batch(workload) else size + 4
    # Replicas sum their fp32 gradients once a step.
    across = (layout.shards - 1) * layout.replicas * per_parameter + 2 * (layout.replicas - 1) * 4
    total = across * workload.shape.trained_count
    if workload.shape.lora and layout.backend == "native":  # FSDP gathers the frozen weights too.
        gathers = 2 * layout.accumulation if gathers_each_micro_batch(workload) else 1
        total += (layout.shards - 1) * layout.replicas * gathers * size * workload.shape.parameter_count
    return round(total / (workload.config.train.global_batch_size * workload.config.data.seq_len))
