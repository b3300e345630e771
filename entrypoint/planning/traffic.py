"""The bytes that all ranks together send for one token of a step, with ring collectives."""

from entrypoint.planning.activations import FP32_BYTES, local_widths, value_bytes
from entrypoint.planning.muon import muon_traffic
from trainer.job.workload import Workload

_REPEATED_GATHERS = {"none": 0, "selective": 1, "full": 2}  # Recompute repeats a block half's first gather.


def tokens_per_step(workload: Workload) -> int:
    return workload.config.train.global_batch_size * workload.config.data.seq_len


def traffic_by_axis(workload: Workload) -> dict[str, int]:
    """Muon's exchanges cross several axes, and have an entry of their own in a run that uses Muon."""
    traffic = {"tp": _tensor(workload), "cp": _context(workload), "pp": _pipeline(workload), "dp": _data(workload)}
    if workload.uses_muon:
        traffic["muon"] = round(muon_traffic(workload).total / tokens_per_step(workload))
    return traffic


def _tensor(workload: Workload) -> int:
    """Each half of a block gathers its input and sums its output, once in either pass."""
    shape = workload.shape
    parallel = workload.config.parallel
    is_nxd = workload.layout.backend == "neuron"
    gather_bytes = value_bytes(workload)
    sum_bytes = FP32_BYTES if is_nxd and parallel.tp_sums == "fp32" else gather_bytes
    if is_nxd and not (parallel.keep_gathered or shape.lora):
        extra_gathers = 2  # Each half gathers its input again, for recompute or for the weight's gradient.
    else:
        extra_gathers = _REPEATED_GATHERS[workload.config.train.recompute]
    per_block = 4 * (gather_bytes + sum_bytes) + extra_gathers * gather_bytes
    embedding_and_head = 3 * gather_bytes + sum_bytes
    per_value = shape.num_hidden_layers * per_block + embedding_and_head
    return (workload.layout.tp - 1) * shape.hidden_size * per_value


def _context(workload: Workload) -> int:
    """Each block gathers its keys and values, again if it is recomputed, and sums their gradients in fp32."""
    shape = workload.shape
    gathers = 2 if workload.config.train.recompute == "full" else 1
    keys = local_widths(workload).keys * workload.layout.tp
    values = shape.num_hidden_layers * 2 * keys
    return (workload.layout.cp - 1) * values * (gathers * value_bytes(workload) + FP32_BYTES)


def _pipeline(workload: Workload) -> int:
    """Hidden states go forth, and their gradients back. NxD's send is an all-gather, so as many zeros come back."""
    layout = workload.layout
    boundaries = layout.pp * layout.virtual_stages - 1
    transfers = 4 if layout.backend == "neuron" else 2
    return boundaries * transfers * workload.shape.hidden_size * value_bytes(workload) + _tied_embedding(workload)


def _tied_embedding(workload: Workload) -> int:
    """A pipeline sums the gradient of a tied embedding over its ranks, once a step."""
    shape = workload.shape
    if not (shape.tie_word_embeddings and shape.trains_head):
        return 0
    layout = workload.layout
    per_step = 2 * (layout.pp - 1) * layout.replicas * FP32_BYTES * shape.vocab_size * shape.hidden_size
    return round(per_step / tokens_per_step(workload))


def _data(workload: Workload) -> int:
    """Weights are gathered, and gradients are summed in fp32. That happens once a step, or in each micro-batch."""
    layout = workload.layout
    if workload.gathers_once_a_step:
        gathers = 1
        sums = 1
    else:
        gathers = 2 * layout.accumulation  # One is for each pass.
        sums = layout.accumulation
    gathered_bytes = gathers * value_bytes(workload)
    transfers = (layout.shards - 1) * layout.replicas
    among_shards = transfers * (gathered_bytes + sums * FP32_BYTES)
    per_step = among_shards * workload.shape.trained_count
    if workload.shape.lora and layout.backend == "native":  # FSDP gathers the frozen weights too.
        per_step += transfers * gathered_bytes * workload.shape.frozen_count
    return round(per_step / tokens_per_step(workload) + traffic_among_replicas(workload))


def traffic_among_replicas(workload: Workload) -> float:
    """Returns the replicas' part of the data-parallel traffic. They sum their gradients once a step."""
    per_step = 2 * (workload.layout.replicas - 1) * FP32_BYTES * workload.shape.trained_count
    return per_step / tokens_per_step(workload)
