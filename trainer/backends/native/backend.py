"""The native backend: FSDP2 over the data- and context-parallel ranks, around the tensor-parallel layers."""

import contextlib
import resource
from collections.abc import Iterator
from pathlib import Path
from typing import Any, cast

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor

from trainer.backends.base import Backend, Shard, collective_timeout
from trainer.backends.native.context import Context
from trainer.backends.native.device import join, operations_on_the_cpu, set_timeout
from trainer.backends.native.document_mask import DocumentMask, choose_mask
from trainer.backends.native.master_weights import MasterWeights
from trainer.backends.native.ops import NativeOps
from trainer.backends.native.pipeline import NativePipeline
from trainer.checkpoint.tensors import WEIGHT
from trainer.distributed.cpu_group import silent_stdout
from trainer.distributed.stop_agreement import LockstepGroup
from trainer.job import Job
from trainer.model.llama import Llama
from trainer.model.partition import Partition
from trainer.optim.adamw import MOMENTS, make_adamw, step_fused, step_portable


class NativeBackend(Backend):
    def __init__(self, job: Job) -> None:
        layout = job.layout
        # From the outermost axis. "dp" is all ranks that FSDP shards over: each cp group is a run of its neighbours.
        sizes = {axis: size for axis, size in (("pp", layout.pp), ("replicas", layout.replicas)) if size > 1}
        sizes |= {"dp": layout.shards, "tp": layout.tp}
        with silent_stdout():
            device = join(job)
            self.mesh = init_device_mesh(device.type, tuple(sizes.values()), mesh_dim_names=tuple(sizes))
            self.context = self._join_context(job) if layout.cp > 1 else None
        for group in self.mesh.get_all_groups():  # NCCL's have a default of their own, of 10 minutes.
            set_timeout(collective_timeout(job), group)
        super().__init__(job, device)
        self.pp_rank, in_stage = divmod(self.global_rank, layout.world_size // layout.pp)
        self.dp_rank, tp_rank = in_stage // (layout.cp * layout.tp), in_stage % layout.tp
        self.replica, self.shard_rank = divmod(in_stage // layout.tp, layout.shards)
        self.partition = Partition(job.shape, layout.tp, tp_rank, tp_rank)

    @property
    def lockstep(self) -> LockstepGroup:
        """This rank's replica. Replicas meet only in the update, so they can drift apart."""
        return LockstepGroup(self.replica, self.job.layout.world_size // self.job.layout.replicas)

    @property
    def pins_batches(self) -> bool:
        return self.job.layout.kind.has_pinned_memory

    def build(self) -> None:
        config, layout = self.job.config, self.job.layout
        ops = NativeOps(self.partition, self.mesh["tp"] if layout.tp > 1 else None, self.context)
        model = Llama(ops, config.train.recompute, layout.stages(self.job.shape)[self.pp_rank])
        uses_fsdp = layout.shards > 1
        for parameter in model.parameters():
            is_master = uses_fsdp and parameter.requires_grad  # FSDP casts those as it gathers them.
            if not is_master:
                parameter.data = parameter.data.to(self.dtype)
        if config.train.compile:
            self._compile(model, ops)
        if uses_fsdp:
            self._shard(model)
        model.to_empty(device=self.device)
        self.model_part = model
        self.set_up_passes()

        # FSDP swaps gathered weights into the modules while they run; these are the shards that stay.
        self.parameters = {name: each for name, each in model.named_parameters() if each.requires_grad}
        self.frozen = {name: each for name, each in model.named_parameters() if not each.requires_grad}
        self.masters = None
        if not uses_fsdp and self.dtype != torch.float32:
            self.masters = MasterWeights(self.parameters)
            self.parameters = self.masters.by_name
        specs = [(self.job.shape.weights_in(name)[0], parameter) for name, parameter in self.parameters.items()]
        self.replicated = [parameter for spec, parameter in specs if not spec.split]
        decayed = [parameter for spec, parameter in specs if spec.decay]
        undecayed = [parameter for spec, parameter in specs if not spec.decay]
        self.optimizer = make_adamw(config.optim, decayed, undecayed, layout.kind.has_fused_adamw)

    def set_up_passes(self) -> None:
        seq_len, own = self.job.config.data.seq_len, None
        if self.context:
            self.context.seq_len = seq_len
            own = self.context.own_part(torch.arange(seq_len), 0)
        self.model_part.set_positions(seq_len, self.device, own)
        if self.job.config.data.document_mask:
            self._make_mask = choose_mask(self.job, self.device, self.dtype)
        if self.job.layout.pp > 1:
            self.runner = NativePipeline(self, self.mesh.get_group("pp"))
        if self.job.config.train.compile:  # Each stage's shapes count against a limit, beyond which blocks run eagerly.
            torch._dynamo.config.recompile_limit += 4

    def place(self, ids: torch.Tensor) -> torch.Tensor:
        return (self.context.own_part(ids, 1) if self.context else ids).to(self.device, non_blocking=self.pins_batches)

    def documents(self, starts: torch.Tensor) -> DocumentMask:
        return self._make_mask(starts, self.device, self.context)

    def zero_loss(self) -> torch.Tensor:
        return torch.zeros(1, device=self.device)  # A copy from the host would wait for the device's queue.

    def shards(self) -> list[Shard]:
        states = {name: self.optimizer.state[parameter] for name, parameter in self.parameters.items()}
        return [
            self._shard_of(name, {WEIGHT: parameter} | {kind: states[name][kind] for kind in MOMENTS})
            for name, parameter in self.parameters.items()
        ]

    def frozen_shards(self) -> list[Shard]:
        return [self._shard_of(name, {WEIGHT: parameter}) for name, parameter in self.frozen.items()]

    def _shard_of(self, name: str, tensors: dict[str, torch.Tensor]) -> Shard:
        first_row = self.shard_rank * -(-len(tensors[WEIGHT]) // self.job.layout.shards)
        return Shard(name, first_row, {kind: _local(tensor) for kind, tensor in tensors.items()})

    def shards_to_save(self) -> list[Shard]:
        """Gives each replica some rows of each shard, so that all nodes write as much."""
        parts, replicas = [], self.job.layout.replicas
        for index, shard in enumerate(self.shards()):
            rows, turn = len(shard.tensors[WEIGHT]), (self.replica + index) % replicas
            start, stop = rows * turn // replicas, rows * (turn + 1) // replicas
            tensors = {kind: tensor[start:stop] for kind, tensor in shard.tensors.items()}
            parts.append(Shard(shard.parameter, shard.first_row + start, tensors))
        return parts

    def after_load(self, updates: int) -> None:
        for state in self.optimizer.state.values():
            state["step"].fill_(updates)
        if self.masters:
            self.masters.copy_to_model()

    @torch.no_grad()
    def update(self, loss: torch.Tensor, lr: float) -> torch.Tensor:
        if self.job.layout.tp > 1:
            self._sum_replicated_gradients()
        gradients = [_local(parameter.grad) for parameter in self.parameters.values()]
        if self.job.layout.replicas > 1:
            self._average_over_replicas(gradients)
        report, divisor, finite = self.clip_and_check(loss, gradients, self.clip_norm)
        if self.job.layout.kind.honours_fused_hooks:
            step_fused(self.optimizer, lr, divisor, finite)
        else:  # While precompiling, a device may return anything, and the update has to be reached.
            step_portable(self.optimizer, lr, gradients, divisor, apply=bool(finite) or self.job.precompiling)
        if self.masters:
            self.masters.copy_to_model()
        return report

    @torch.no_grad()
    def scale_gradients(self, factor: float) -> None:
        for parameter in self.parameters.values():
            _local(parameter.grad).mul_(factor)

    def sum_over_ranks(self, values: torch.Tensor) -> torch.Tensor:
        if self.job.layout.world_size > 1:
            dist.all_reduce(values)
        return values

    def compilations(self) -> int:
        return torch._dynamo.utils.counters["stats"]["unique_graphs"]

    def operations_on_the_cpu(self) -> set[str]:
        return operations_on_the_cpu()

    def synchronize(self) -> None:
        torch.get_device_module(self.device).synchronize()

    def before_backward(self, is_last: bool) -> None:
        """Where FSDP keeps its weights, it also sums the gradients only in a step's last pass."""
        if self.job.gathers_once_a_step and isinstance(model := self.model_part, FSDPModule):
            model.set_requires_gradient_sync(is_last)
            model.set_is_last_backward(is_last)

    def peak_memory(self) -> int | None:
        if self.device.type == "cpu":
            return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        counter = getattr(torch.get_device_module(self.device), "max_memory_allocated", None)
        return counter() if counter else None

    @contextlib.contextmanager
    def profile(self, folder: Path) -> Iterator[None]:
        with torch.profiler.profile(record_shapes=True) as profiler:
            yield
            self.synchronize()
        profiler.export_chrome_trace(str(folder / f"rank-{self.global_rank}.pt.trace.json.gz"))

    def release_weights(self) -> None:
        for module in self.model_part.modules():
            if isinstance(module, FSDPModule):
                module.reshard()

    def _join_context(self, job: Job) -> Context:
        cp, tp = job.layout.cp, job.layout.tp
        groups = torch.arange(job.layout.world_size).view(-1, cp, tp).transpose(1, 2).flatten(0, 1).tolist()
        return Context(dist.new_subgroups_by_enumeration(groups, collective_timeout(job))[0], job.config.data.seq_len)

    def _compile(self, model: Llama, ops: NativeOps) -> None:
        layout = self.job.layout
        options: dict[str, Any] = {
            "backend": layout.kind.compile_backend,
            "dynamic": False,
            # Without a mask, attention over a shared sequence runs outside the graph.
            "fullgraph": layout.kind.needs_whole_graphs and layout.cp == 1,
        }
        for block in model.layers:
            block.compile(**options)
        ops.head_loss.compile(**options)

    def _shard(self, model: Llama) -> None:
        layout = self.job.layout
        policy = MixedPrecisionPolicy(self.dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
        keeping: dict[str, Any] = {"reshard_after_forward": False} if self.job.gathers_once_a_step else {}
        # The root takes the last norm and the head, and with it a tied embedding.
        has_own_embedding = model.stages[0].is_first and not self.job.shape.tie_word_embeddings
        for module in [*([model.embed_tokens] if has_own_embedding else []), *model.layers, model]:
            fully_shard(module, mesh=self.mesh["dp"], mp_policy=policy, **keeping)
            if not layout.kind.has_mean_reduction:
                cast(FSDPModule, module).set_force_sum_reduction_for_comms(True)
        if keeping:
            cast(FSDPModule, model).set_reshard_after_backward(False)

    def _average_over_replicas(self, gradients: list[torch.Tensor]) -> None:
        """FSDP's own replicas would meet in every micro-batch, or in a last one that a stop could leave half begun."""
        group = self.mesh.get_group("replicas")
        parts = [gradient.div_(self.job.layout.replicas) for gradient in gradients if gradient.numel()]
        for work in [dist.all_reduce(part, group=group, async_op=True) for part in parts]:
            work.wait()

    def _sum_replicated_gradients(self) -> None:
        """Sums over the tensor-parallel ranks, which each have a part of the gradient of a weight that is not split."""
        gradients = [_local(parameter.grad) for parameter in self.replicated]
        summed = torch.cat([gradient.flatten() for gradient in gradients])
        dist.all_reduce(summed, group=self.mesh.get_group("tp"))
        parts = zip(summed.split([gradient.numel() for gradient in gradients]), gradients, strict=True)
        torch._foreach_copy_(gradients, [part.view_as(gradient) for part, gradient in parts])


def _local(tensor: torch.Tensor | None) -> torch.Tensor:
    assert tensor is not None
    return tensor.detach().to_local() if isinstance(tensor, DTensor) else tensor  # type: ignore[attr-defined]
