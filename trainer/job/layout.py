"""How a job is spread over its devices, and the arithmetic that has to work out for it."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from trainer.config.schema import Config
from trainer.errors import InputError
from trainer.job.device_kinds import DeviceKind, device_kind
from trainer.model.partition import Partition
from trainer.model.shape import ModelShape
from trainer.model.stages import PipelineStage, split_model

_SEARCH_BEYOND = 64  # How far above an invalid size to look for a valid one.


@dataclass(frozen=True, kw_only=True)
class Layout:
    """The job's ranks, and the size of each axis of parallelism. `derive_layout` makes one that is valid."""

    device: str  # A PyTorch device type. "neuron" is Trainium, on either backend.
    nodes: int
    procs_per_node: int
    tp: int
    accumulation: int
    kv_copies: int
    precision: str
    chip: str  # "trn1", "trn2", "trn3", or a GPU's name. Empty on a CPU.
    lnc: int  # Physical NeuronCores behind one rank.
    backend: str  # "neuron" or "native".
    replicas: int
    pp: int
    virtual_stages: int
    cp: int

    @property
    def kind(self) -> DeviceKind:
        return device_kind(self.device)

    @property
    def world_size(self) -> int:
        return self.nodes * self.procs_per_node

    @property
    def dp(self) -> int:
        return self.world_size // (self.tp * self.pp * self.cp)

    @property
    def shards(self) -> int:
        """The data- and context-parallel ranks that share one copy of the state."""
        return self.dp * self.cp // self.replicas

    @property
    def bubble(self) -> float:
        """The share of a step in which a rank waits for its pipeline to fill and to drain."""
        return (self.pp - 1) / (self.accumulation * self.virtual_stages + self.pp - 1)

    def stages(self, shape: ModelShape) -> list[tuple[PipelineStage, ...]]:
        """Returns the stages of each rank of a pipeline."""
        stages = split_model(shape, self.pp * self.virtual_stages)
        return [stages[rank :: self.pp] for rank in range(self.pp)]

    def on_same_devices(self, config: Config, shape: ModelShape) -> "Layout":
        """Returns the layout that another config or model takes on these devices, with this backend."""
        return derive_layout(
            config,
            shape,
            device=self.device,
            nodes=self.nodes,
            procs_per_node=self.procs_per_node,
            chip=self.chip,
            lnc=self.lnc,
            backend=self.backend,
        )

    def describe_axes(self) -> str:
        """Names the axes, as in `tp 8, pp 4, dp 2`. It leaves out cp and pp where they are 1."""
        axes = [f"tp {self.tp}"]
        if self.cp > 1:
            axes.append(f"cp {self.cp}")
        if self.pp > 1:
            virtual = f" x {self.virtual_stages} virtual stages" if self.virtual_stages > 1 else ""
            axes.append(f"pp {self.pp}{virtual}")
        replicas = f" in {self.replicas} replicas" if self.replicas > 1 else ""
        axes.append(f"dp {self.dp}{replicas}")
        return ", ".join(axes)


def derive_layout(
    config: Config,
    shape: ModelShape,
    *,
    device: str,
    nodes: int,
    procs_per_node: int,
    chip: str,
    lnc: int,
    backend: str,
) -> Layout:
    """Spreads a config's job over these devices. If it does not fit, the error names the nearest size that does."""
    parallel = config.parallel
    ranks = nodes * procs_per_node
    tp = parallel.tp
    cp = parallel.cp
    pp = parallel.pp
    seq_len = config.data.seq_len
    _refuse_unsupported(config, device, backend, nodes)

    def tp_obstacle(size: int) -> str | None:
        return _tp_obstacle(size, seq_len, procs_per_node) or _link_obstacle(size, backend, chip, lnc)

    _require("tp", tp, tp_obstacle)
    _require("cp", cp, lambda size: _cp_obstacle(size, tp, seq_len, ranks))
    _require("pp", pp, lambda size: _pp_obstacle(size, shape, backend, ranks, tp * cp))
    _require("virtual_stages", parallel.virtual_stages, lambda size: _virtual_stages_obstacle(size, pp, shape))

    dp = ranks // (tp * cp * pp)
    _check_replicas(parallel.replicas, dp)
    precision = config.train.precision
    if precision == "auto":
        precision = "fp32" if device == "cpu" else "bf16"
    return Layout(
        device=device,
        nodes=nodes,
        procs_per_node=procs_per_node,
        tp=tp,
        accumulation=_accumulation(config, dp),
        kv_copies=Partition(shape, tp).kv_copies,
        precision=precision,
        chip=chip,
        lnc=lnc,
        backend=backend,
        replicas=parallel.replicas,
        pp=pp,
        virtual_stages=parallel.virtual_stages,
        cp=cp,
    )


def _refuse_unsupported(config: Config, device: str, backend: str, nodes: int) -> None:
    parallel = config.parallel
    if parallel.pp > 1 and (device, backend, nodes) == ("neuron", "native", 1):
        raise InputError(
            f"parallel.pp is {parallel.pp}, but TorchNeuron sends between two ranks only over EFA, which a job on one "
            "node does not set up. Use parallel.pp=1."
        )
    for key, size in (("replicas", parallel.replicas), ("cp", parallel.cp)):
        if size > 1 and backend == "neuron":
            raise InputError(f"parallel.{key} is {size}, but needs parallel.backend=native.")
    if config.data.document_mask and not device_kind(device).has_document_mask:
        raise InputError(
            f"data.document_mask does not run on the {device} device, which would compile attention anew for each "
            "length of a document."
        )


def _require(key: str, size: int, obstacle: Callable[[int], str | None]) -> None:
    """Refuses the size of an axis if `obstacle` gives a reason against it."""
    reason = obstacle(size)
    if reason:
        valid = (other for other in range(1, size + _SEARCH_BEYOND + 1) if not obstacle(other))
        closest = min(valid, key=lambda other: abs(other - size))
        raise InputError(f"parallel.{key} is {size}, but {reason}. The nearest valid parallel.{key} is {closest}.")


def _check_replicas(replicas: int, dp: int) -> None:
    if dp % replicas:
        divisors = (size for size in range(1, dp + 1) if dp % size == 0)
        closest = min(divisors, key=lambda size: abs(size - replicas))
        raise InputError(
            f"parallel.replicas is {replicas}, but must divide the {dp} data-parallel ranks. The nearest is {closest}."
        )


def _accumulation(config: Config, dp: int) -> int:
    """Returns a data-parallel rank's micro-batches in a step. A pipeline needs at least one for each of its ranks."""
    batch_size = config.train.global_batch_size
    pp = config.parallel.pp
    is_interleaved = config.parallel.virtual_stages > 1
    samples_at_once = dp * config.train.micro_batch_size
    smallest = pp * samples_at_once
    multiple = smallest if is_interleaved else samples_at_once
    if batch_size % multiple == 0 and batch_size >= smallest:
        return batch_size // samples_at_once

    sizes = f"train.micro_batch_size ({config.train.micro_batch_size}) x {dp} data-parallel ranks"
    if batch_size % samples_at_once:
        reason = f"not a multiple of {sizes}"
    else:
        needed = f"a multiple of {pp}, with virtual stages" if is_interleaved else f"at least {pp}"
        reason = f"which is {batch_size // samples_at_once} x {sizes}. parallel.pp={pp} needs {needed}"
    closest = max(smallest, round(batch_size / multiple) * multiple)
    raise InputError(f"train.global_batch_size is {batch_size}, {reason}. The nearest valid size is {closest}.")


def _tp_obstacle(tp: int, seq_len: int, procs_per_node: int) -> str | None:
    """The model is never one: `Partition` pads the heads and features that tp does not divide."""
    for name, size in [("data.seq_len", seq_len), ("parallel.procs_per_node", procs_per_node)]:
        if size % tp:
            return f"it must divide {name}, which is {size}"
    return None


def _link_obstacle(tp: int, backend: str, chip: str | None, lnc: int) -> str | None:
    if (backend, chip, lnc, tp) == ("native", "trn2", 2, 8):
        return "trn2 cannot connect that: FSDP would gather over every other chip, and those have no direct link"
    return None


def _cp_obstacle(cp: int, tp: int, seq_len: int, ranks: int) -> str | None:
    if ranks % (tp * cp):
        return f"it must divide the {ranks // tp} ranks that parallel.tp={tp} leaves of {ranks}"
    # A rank takes two chunks of the sequence, and its tensor-parallel group shares those out.
    parts = cp * math.lcm(2, tp)
    if cp > 1 and seq_len % parts:
        return f"data.seq_len is {seq_len}, and would have to be a multiple of {parts}"
    return None


def _pp_obstacle(pp: int, shape: ModelShape, backend: str, ranks: int, stage_ranks: int) -> str | None:
    if ranks % (stage_ranks * pp):
        return (
            f"{pp} stages of {stage_ranks} ranks need a multiple of {pp * stage_ranks} ranks, and the job has {ranks}"
        )
    if pp > shape.num_hidden_layers:
        return f"the model has only {shape.num_hidden_layers} layers"
    if pp > 1 and pp % 2 and backend == "neuron":
        return "NxD sends between pairs of ranks, and needs an even number"
    return None


def _virtual_stages_obstacle(size: int, pp: int, shape: ModelShape) -> str | None:
    if size > 1 and pp == 1:
        return "parallel.pp is 1, so there is no pipeline"
    if size * pp > shape.num_hidden_layers:
        return f"the model's {shape.num_hidden_layers} layers do not fill {size * pp} stages"
    return None
