"""The layouts that a workload could take on the job's devices, and what each costs in memory and time."""

from dataclasses import dataclass, replace
from typing import Any

from entrypoint.planning.graph_size import largest_workload, matrix_instructions, should_compile
from entrypoint.planning.memory import memory_needed
from entrypoint.planning.step_time import step_seconds
from entrypoint.planning.traffic import traffic_by_axis
from entrypoint.stacks import stack_of
from trainer.config.phases import config_at
from trainer.errors import InputError
from trainer.job import Job, hardware
from trainer.job.attention import attends_on_one_core
from trainer.job.layout import Layout
from trainer.job.workload import Workload

USABLE_SHARE = 0.9  # Of a device's memory. The runtime, its buffers and compiled code take the rest.
# Parameter count, chip, backend, tp and pp.
_PUBLISHED_BY_AWS = {
    (8_030_261_248, "trn1", "neuron", 32, 1),
    (8_030_261_248, "trn2", "neuron", 16, 1),
    (6_738_415_616, "trn1", "neuron", 8, 1),
    (70_553_706_496, "trn1", "neuron", 32, 8),
    (70_553_706_496, "trn2", "neuron", 32, 4),
    (8_030_261_248, "trn2", "native", 4, 1),
    (70_553_706_496, "trn2", "native", 4, 1),
}
_LARGEST_AXIS = 2**10
_CP_SIZES = (1, 2, 4, 8, 16, 32, 64)


@dataclass(frozen=True, kw_only=True)
class Candidate:
    """A layout and its costs, as `plan --json` lists them."""

    tp: int
    dp: int
    recompute: str
    memory_bytes: int
    traffic_bytes_per_token: int
    published_by_aws: bool
    matrix_instructions: int | None
    should_compile: bool
    pp: int
    virtual_stages: int
    cp: int
    bubble: float
    padded_heads: int
    attends_on_one_core: bool
    step_s: float  # Where the device's speed is not known, it serves only to compare candidates.

    @classmethod
    def of(cls, workload: Workload) -> "Candidate":
        layout = workload.layout
        as_published = (workload.shape.parameter_count, layout.chip, layout.backend, layout.tp, layout.pp)
        return cls(
            tp=layout.tp,
            dp=layout.dp,
            recompute=workload.config.train.recompute,
            memory_bytes=memory_needed(workload).total,
            traffic_bytes_per_token=traffic_per_token(workload),
            published_by_aws=as_published in _PUBLISHED_BY_AWS and layout.cp == 1,
            matrix_instructions=matrix_instructions(workload),
            should_compile=should_compile(workload),
            pp=layout.pp,
            virtual_stages=layout.virtual_stages,
            cp=layout.cp,
            bubble=layout.bubble,
            padded_heads=workload.padded_heads,
            attends_on_one_core=attends_on_one_core(workload),
            step_s=step_seconds(workload),
        )

    def settings(self) -> dict[str, Any]:
        """Returns the keys that put a job into this layout."""
        return {
            "parallel.tp": self.tp,
            "parallel.pp": self.pp,
            "parallel.virtual_stages": self.virtual_stages,
            "parallel.cp": self.cp,
            "train.recompute": self.recompute,
        }


def with_settings(job: Job, settings: dict[str, Any]) -> Job:
    """Returns the job with these settings. It raises an InputError if the model, a phase or the devices forbid."""
    config = job.config.updated(settings)
    layout = job.layout.on_same_devices(config_at(config, job.steps_done + 1), job.shape)
    changed = Job(config, job.shape, layout, steps_done=job.steps_done)
    changed.check_workloads()
    return changed


def should_run(job: Job) -> bool:
    """Whether the vendor documents the job's layout, and every phase should compile and fit."""
    if not stack_of(job.layout).is_documented_layout(job.layout):
        return False
    return should_compile(largest_workload(job)) and fits(fullest_workload(job)) is not False


def fullest_workload(job: Job) -> Workload:
    """Returns the workload of the phase that needs the most memory."""
    return max(job.workloads(), key=lambda workload: memory_needed(workload).total)


def fits(workload: Workload) -> bool | None:
    """Whether the workload should fit in the device's memory. Returns None where that memory's size is not known."""
    capacity = hardware.memory_capacity(workload.layout.chip, workload.layout.lnc)
    if capacity is None:
        return None
    return memory_needed(workload).total <= USABLE_SHARE * capacity


def verdict(workload: Workload) -> str:
    """Says whether a job should fit, by its fullest workload, and what to change if not."""
    needed_gib = memory_needed(workload).total / 2**30
    capacity = hardware.memory_capacity(workload.layout.chip, workload.layout.lnc)
    if capacity is None:
        return f"A rank needs an estimated {needed_gib:.2f} GiB. Set parallel.instance_type to learn whether that fits."
    sizes = f"a rank needs an estimated {needed_gib:.2f} GiB, and has {USABLE_SHARE:.0%} of {capacity / 2**30:.2f} GiB"
    if fits(workload):
        return f"The job should fit: {sizes}."
    return f"The job will not fit: {sizes}. {advice(workload, fitting_layouts(workload))}"


def traffic_per_token(workload: Workload) -> int:
    """Estimates the bytes that all ranks together send for one token of a step."""
    return sum(traffic_by_axis(workload).values())


def fitting_layouts(workload: Workload) -> list[Candidate]:
    """Lists each legal tp, pp and cp with the least recompute that fits.

    Those that should compile come first. Among them, those that pad no heads come first, each from the fastest.
    """
    layout = workload.layout
    candidates = []
    for tp in _divisors(layout.procs_per_node):
        for cp in {*_CP_SIZES, layout.cp} & set(_divisors(layout.world_size // tp)):
            for pp in _divisors(layout.world_size // (tp * cp)):
                fitting = _with_least_recompute(workload, tp=tp, pp=pp, cp=cp)
                if fitting:
                    candidates.append(Candidate.of(fitting))
    return sorted(candidates, key=lambda each: (not each.should_compile, bool(each.padded_heads), each.step_s))


def advice(workload: Workload, candidates: list[Candidate]) -> str:
    """Returns what to change where a workload does not fit. The candidates are the layouts in which it would."""
    layout = workload.layout
    if candidates:
        return _advise_a_candidate(layout, candidates)
    memory = memory_needed(workload)
    if memory.activations + memory.workspace > memory.total / 2:
        return "Lower train.micro_batch_size or data.seq_len."
    if layout.replicas > 1:
        return "Lower parallel.replicas, which splits the state further."
    if layout.backend == "neuron":
        return "Raise parallel.nodes, and split the weights over them with pipeline parallelism: parallel.pp."
    return "Raise parallel.nodes, which splits the state further."


def _advise_a_candidate(layout: Layout, candidates: list[Candidate]) -> str:
    """Prefers, in this order, one that should compile, keeps the present layout, pads no heads, or is AWS's own."""

    def objections(candidate: Candidate) -> tuple[bool, ...]:
        changes_layout = (candidate.tp, candidate.pp, candidate.cp) != (layout.tp, layout.pp, layout.cp)
        return (
            not candidate.should_compile,
            changes_layout,
            bool(candidate.padded_heads),
            not candidate.published_by_aws,
        )

    best = min(candidates, key=objections)
    changed_axes = [axis for axis in ("pp", "virtual_stages", "cp") if getattr(best, axis) != getattr(layout, axis)]
    sizes = " ".join(f"parallel.{axis}={getattr(best, axis)}" for axis in ("tp", *changed_axes))
    return f"Set {sizes} train.recompute={best.recompute}."


def _divisors(number: int) -> list[int]:
    return [size for size in range(1, min(number, _LARGEST_AXIS) + 1) if number % size == 0]


def _with_least_recompute(workload: Workload, *, tp: int, pp: int, cp: int) -> Workload | None:
    """Returns the workload in this layout, with the least recompute that fits. None if it is illegal, or none fits."""
    # Only the workload's own pp is interleaved.
    virtual_stages = workload.layout.virtual_stages if pp == workload.layout.pp else 1
    parallel = replace(workload.config.parallel, tp=tp, pp=pp, cp=cp, virtual_stages=virtual_stages)
    config = replace(workload.config, parallel=parallel)
    try:
        layout = workload.layout.on_same_devices(config, workload.shape)
    except InputError:
        return None
    if not stack_of(layout).is_documented_layout(layout):
        return None
    for recompute in ("none", "selective", "full"):
        train = replace(config.train, recompute=recompute)
        variant = Workload(replace(config, train=train), workload.shape, layout)
        if fits(variant) is not False:
            return variant
    return None
