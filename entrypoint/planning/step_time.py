"""How long one step takes in a layout. Every estimate of time, and every ranking of layouts, starts from here."""

from entrypoint.planning.graph_size import flops_per_micro_batch
from entrypoint.planning.muon import muon_flops, muon_traffic
from entrypoint.planning.speeds import speeds_of
from entrypoint.planning.traffic import tokens_per_step, traffic_among_replicas, traffic_by_axis
from trainer.job import hardware
from trainer.job.layout import Layout
from trainer.job.workload import Workload

_EAGER_SHARE = 0.86  # Of the compiled speed. torchtitan publishes 5,762 and 6,667 tokens/s for Llama 3.1 8B.
_UNKNOWN_PEAK_FLOPS = 1e14  # It serves to compare layouts where the device's speed is not known.


def known_peak_flops(layout: Layout) -> float | None:
    """Returns the FLOP/s that one rank could reach, if that is known."""
    return hardware.peak_flops_per_rank(layout.chip, layout.lnc)


def model_flops_per_step(workload: Workload) -> int:
    """Returns the FLOPs that MFU counts, which leave out recompute and padding."""
    return tokens_per_step(workload) * workload.shape.flops_per_token(workload.config.data.seq_len)


def step_seconds(workload: Workload, mfu: float | None = None, peak_flops: float | None = None) -> float:
    """Estimates a step as its compute, the traffic that it waits for, the pipeline's bubble, and Muon's update.

    An `mfu` replaces them all. `peak_flops` stands in for a rank's listed peak.
    """
    layout = workload.layout
    peak_flops = peak_flops or known_peak_flops(layout) or _UNKNOWN_PEAK_FLOPS
    if mfu:
        return model_flops_per_step(workload) / (mfu * peak_flops * layout.world_size)

    compute_s = layout.accumulation * flops_per_micro_batch(workload) / (_compute_share(workload) * peak_flops)
    traffic_s = _traffic_seconds(workload)
    if _shards_send_in_the_background(workload):
        traffic_s["shards"] = max(0, traffic_s["shards"] - compute_s)
    passes_s = (compute_s + sum(traffic_s.values())) / (1 - layout.bubble)
    return passes_s + _muon_seconds(workload, peak_flops)


def _muon_seconds(workload: Workload, peak_flops: float) -> float:
    """Nothing overlaps with the update, so all of its traffic counts."""
    layout = workload.layout
    traffic = muon_traffic(workload)
    tokens = tokens_per_step(workload)
    compute_s = muon_flops(workload) / (_compute_share(workload) * peak_flops)
    tp_s = _sending_seconds(workload, traffic.tp / tokens, size=layout.tp, stride=1)
    shards_s = _sending_seconds(
        workload,
        traffic.shards / tokens,
        size=layout.shards,
        stride=layout.tp,
        in_a_ring=not layout.kind.has_all_to_all,
    )
    replica_size = layout.tp * layout.shards
    replicas_s = _sending_seconds(workload, traffic.replicas / tokens, size=layout.replicas, stride=replica_size)
    return compute_s + tp_s + shards_s + replicas_s


def _compute_share(workload: Workload) -> float:
    share = speeds_of(workload.layout).compute_share
    is_compiled = workload.layout.backend == "neuron" or workload.config.train.compile
    return share if is_compiled else share * _EAGER_SHARE


def _shards_send_in_the_background(workload: Workload) -> bool:
    """FSDP gathers the next block while it computes one. On TorchNeuron, only the host's collectives do that."""
    if workload.gathers_once_a_step:
        return False
    return workload.layout.device != "neuron" or workload.config.parallel.host_collectives


def _traffic_seconds(workload: Workload) -> dict[str, float]:
    """Returns how long a rank sends in a step, for each kind of group that it belongs to."""
    layout = workload.layout
    by_axis = traffic_by_axis(workload)
    among_replicas = traffic_among_replicas(workload)
    among_shards = by_axis["dp"] - among_replicas
    return {
        "tp": _sending_seconds(workload, by_axis["tp"], size=layout.tp, stride=1),
        "cp": _sending_seconds(workload, by_axis["cp"], size=layout.cp, stride=layout.tp),
        "shards": _sending_seconds(workload, among_shards, size=layout.shards, stride=layout.tp),
        "replicas": _sending_seconds(workload, among_replicas, size=layout.replicas, stride=layout.tp * layout.shards),
        "pp": _sending_seconds(workload, by_axis["pp"], size=layout.pp, stride=layout.world_size // layout.pp),
    }


def _sending_seconds(
    workload: Workload, bytes_per_token: float, *, size: int, stride: int, in_a_ring: bool = True
) -> float:
    """Times a step's traffic in groups of `size` ranks, whose numbers lie `stride` apart."""
    layout = workload.layout
    speeds = speeds_of(layout)
    bytes_per_rank = bytes_per_token * tokens_per_step(workload) / layout.world_size
    link_s = bytes_per_rank / speeds.link_bytes_per_s
    if size * stride <= layout.procs_per_node:
        return link_s
    # A node's senders share its network. A group's ring leaves a node once, while in an all-to-all every rank does.
    senders_on_a_node = min(stride, layout.procs_per_node) if in_a_ring else layout.procs_per_node
    network_s = senders_on_a_node * bytes_per_rank / speeds.network_bytes_per_s
    return max(link_s, network_s)
