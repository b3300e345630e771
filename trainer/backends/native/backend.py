"""The native backend: FSDP2 over the data- and context-parallel ranks, around the tensor-parallel layers."""

import contextlib
import resource
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import torch
import torch.distributed as dist
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor

from trainer.backends.base import Backend, Shard
from trainer.backends.loss_tally import TALLY_SIZE
from trainer.backends.native.device import operations_on_the_cpu
from trainer.backends.native.document_mask import choose_mask
from trainer.backends.native.exchange import ExchangeAmongReplicas, exchange_in
from trainer.backends.native.master_weights import MasterWeights
from trainer.backends.native.ops import NativeOps
from trainer.backends.native.pipeline import NativePipeline
from trainer.backends.runner import MicroBatchRunner
from trainer.checkpoint.tensors import WEIGHT
from trainer.job.optimizer_state import MOMENTS, MOMENTUM
from trainer.job.workload import Workload
from trainer.model.llama import Llama
from trainer.model.partition import Partition, part_of
from trainer.optim.adamw import make_adamw, step_fused, step_portable
from trainer.optim.clip import Clipping
from trainer.optim.muon import DataParallelGroup, MuonSettings
from trainer.optim.whole_matrices import TensorParallelGroup

if TYPE_CHECKING:
    from trainer.backends.native.groups import NativeGroups


class NativeBackend(Backend):
    """Trains with PyTorch's own distributed code, on a CPU, a GPU or TorchNeuron."""

    def __init__(self, groups: "NativeGroups", workload: Workload) -> None:
        self._groups = groups
        layout = workload.layout
        partition = Partition(workload.shape, layout.tp, groups.tp_rank, groups.tp_rank, layout.pp, groups.pp_rank)
        super().__init__(workload, partition, groups.device)

    def _build_model(self) -> Llama:
        config = self._workload.config
        layout = self._workload.layout
        tp_mesh = self._groups.mesh["tp"] if layout.tp > 1 else None
        self.ops = NativeOps(self.partition, tp_mesh, self._groups.context)
        stages = layout.stages(self._workload.shape)[self._groups.pp_rank]
        model = Llama(self.ops, config.train.recompute, stages)

        uses_fsdp = layout.shards > 1
        for parameter in model.parameters():
            is_master = uses_fsdp and parameter.requires_grad  # FSDP casts those as it gathers them.
            if not is_master:
                parameter.data = parameter.data.to(self.dtype)
        if config.train.compile:
            self._compile(model)
        if uses_fsdp:
            self._shard(model)
        return model.to_empty(device=self.device)

    def _set_up_passes(self) -> MicroBatchRunner:
        config = self._workload.config
        seq_len = config.data.seq_len
        context = self._groups.context
        own_positions = None
        if context:
            context.seq_len = seq_len
            own_positions = context.own_part(torch.arange(seq_len), 0)
        self.model_part.set_positions(seq_len, self.device, own_positions)
        if self._workload.masks or self._workload.packs_requests:
            self.ops.make_mask = choose_mask(self._workload, self.device, self.dtype)
        if config.train.compile:  # Each phase's shapes count against a limit, beyond which blocks run eagerly.
            torch._dynamo.config.recompile_limit += 6
        if self._workload.layout.pp > 1:
            return NativePipeline(self, self._workload, self._groups.mesh.get_group("pp"))
        return MicroBatchRunner(self, self._workload)

    def _build_optimizer(self) -> torch.optim.Optimizer:
        layout = self._workload.layout
        # FSDP swaps gathered weights into the modules while they run; these are the shards that stay.
        named = dict(self.model_part.named_parameters())
        self.parameters = {name: parameter for name, parameter in named.items() if parameter.requires_grad}
        self.frozen = {name: parameter for name, parameter in named.items() if not parameter.requires_grad}
        self.masters = None
        if layout.shards == 1 and self.dtype != torch.float32:
            self.masters = MasterWeights(self.parameters)
            self.parameters = self.masters.by_name

        self.replicated = []
        self._momenta: dict[str, torch.Tensor] = {}  # Muon's, by parameter.
        decayed: list[torch.Tensor] = []
        undecayed: list[torch.Tensor] = []
        for name, parameter in self.parameters.items():
            spec = self._workload.shape.weights_in(name)[0]
            if not spec.split:
                self.replicated.append(parameter)
            if self._workload.is_by_muon(name):
                self._momenta[name] = torch.empty_like(_local(parameter))
            elif spec.decay:
                decayed.append(parameter)
            else:
                undecayed.append(parameter)
        return make_adamw(self._workload.config.optim, decayed, undecayed, layout.kind.has_fused_adamw)

    def _data_parallel_group(self) -> DataParallelGroup:
        layout = self._workload.layout
        mesh = self._groups.mesh
        exchange = exchange_in(mesh.get_group("dp"), layout.kind, self.device)
        if layout.replicas > 1:
            exchange = ExchangeAmongReplicas(mesh.get_group("replicas"), layout.shards, exchange)
        return DataParallelGroup(layout.shards, self._groups.shard_rank, exchange)

    def _tensor_parallel_group(self) -> TensorParallelGroup:
        layout = self._workload.layout
        partitions = [replace(self.partition, rank=rank, head_rank=rank) for rank in range(layout.tp)]
        exchange = exchange_in(self._groups.mesh.get_group("tp"), layout.kind, self.device)
        return TensorParallelGroup(partitions, self.partition, exchange)

    def own_positions(self, values: torch.Tensor) -> torch.Tensor:
        context = self._groups.context
        return context.own_part(values, 1) if context else values

    def to_device(self, values: torch.Tensor) -> torch.Tensor:
        return values.to(self.device, non_blocking=self._workload.layout.kind.has_pinned_memory)

    def empty_tally(self) -> torch.Tensor:
        return torch.zeros(TALLY_SIZE, device=self.device)  # A copy from the host would wait for the device's queue.

    def shards(self) -> list[Shard]:
        shards = []
        for name, parameter in self.parameters.items():
            if name in self._momenta:
                state = {MOMENTUM: self._momenta[name]}
            else:
                state = {kind: self.optimizer.state[parameter][kind] for kind in MOMENTS}
            shards.append(self._shard_of(name, {WEIGHT: parameter, **state}))
        return shards

    def frozen_shards(self) -> list[Shard]:
        return [self._shard_of(name, {WEIGHT: parameter}) for name, parameter in self.frozen.items()]

    def _shard_of(self, name: str, tensors: dict[str, torch.Tensor]) -> Shard:
        first_row = self._own_rows(len(tensors[WEIGHT])).start
        return Shard(name, first_row, {kind: _local(tensor) for kind, tensor in tensors.items()})

    def _own_rows(self, rows: int) -> range:
        """Returns the rows of this rank's shard, in a parameter with so many. The last shards may be short or empty."""
        return part_of(rows, self._workload.layout.shards, self._groups.shard_rank).held

    def _rows_in_a_shard(self, rows: int) -> int:
        return len(self._own_rows(rows))

    def shards_to_save(self) -> list[Shard]:
        """Gives each replica some rows of each shard, so that all nodes write as much."""
        replicas = self._workload.layout.replicas
        parts = []
        for index, shard in enumerate(self.shards()):
            rows = len(shard.tensors[WEIGHT])
            turn = (self._groups.replica + index) % replicas
            start = rows * turn // replicas
            stop = rows * (turn + 1) // replicas
            tensors = {kind: tensor[start:stop] for kind, tensor in shard.tensors.items()}
            parts.append(Shard(shard.parameter, shard.first_row + start, tensors))
        return parts

    def _set_step_counts(self, of_vocabulary: int, of_the_rest: int) -> None:
        for name, parameter in self.parameters.items():
            count = of_vocabulary if self._workload.shape.is_vocabulary(name) else of_the_rest
            if name not in self._momenta:  # Muon counts no steps.
                self.optimizer.state[parameter]["step"].fill_(count)

    def _after_load(self) -> None:
        if self.masters:
            self.masters.copy_to_model()

    @torch.no_grad()
    def update(self, tally: torch.Tensor, lr: float) -> torch.Tensor:
        if self._workload.layout.tp > 1:
            self._sum_replicated_gradients()
        gradients = [_local(parameter.grad) for parameter in self.parameters.values()]
        if self._workload.layout.replicas > 1:
            self._average_over_replicas(gradients)
        by_parameter = dict(zip(self.parameters, gradients, strict=True))
        self._sum_copied_kv_gradients(by_parameter)
        self.sum_tied_gradients(by_parameter)
        clipping = self.clip_and_check(tally, gradients, self.clip_norm)

        if self._workload.uses_muon and self._workload.updates_all:
            self.step_muon(gradients, self._muon_settings(lr, clipping))
        self._step_adamw(lr, clipping)
        if self.masters:
            self.masters.copy_to_model()
        return clipping.report

    def _muon_settings(self, lr: float, clipping: Clipping) -> MuonSettings:
        kept = 1 - lr * self._workload.config.optim.weight_decay
        on_device = self.to_device(torch.tensor([lr, kept]))
        return MuonSettings(lr=on_device[0], kept=on_device[1], divisor=clipping.divisor, applies=clipping.finite)

    def _step_adamw(self, lr: float, clipping: Clipping) -> None:
        """Updates the weights that AdamW has, and clears all gradients."""
        gradients = []
        for name, parameter in self.parameters.items():
            if self._workload.updates(name) and name not in self._momenta:
                gradients.append(_local(parameter.grad))
            else:
                parameter.grad = None  # AdamW then passes over it.
        if self._workload.layout.kind.honours_fused_hooks:
            step_fused(self.optimizer, lr, clipping.divisor, clipping.finite)
        else:  # While precompiling, a device may return anything, and the update has to be reached.
            applies = bool(clipping.finite) or self._workload.config.mode == "precompile"
            step_portable(self.optimizer, lr, gradients, clipping.divisor, apply=applies)

    @torch.no_grad()
    def scale_gradients(self, factor: float) -> None:
        for parameter in self.parameters.values():
            _local(parameter.grad).mul_(factor)

    def sum_over_ranks(self, values: torch.Tensor) -> torch.Tensor:
        if self._workload.layout.world_size > 1:
            dist.all_reduce(values)
        return values

    def _sum_over_pipeline(self, values: torch.Tensor) -> None:
        dist.all_reduce(values, group=self._groups.mesh.get_group("pp"))

    def compilations(self) -> int:
        return torch._dynamo.utils.counters["stats"]["unique_graphs"]

    def operations_on_the_cpu(self) -> set[str]:
        return operations_on_the_cpu()

    def synchronize(self) -> None:
        torch.get_device_module(self.device).synchronize()

    def before_backward(self, is_last: bool) -> None:
        """Where FSDP keeps its weights, it also sums the gradients only in a step's last pass."""
        model = self.model_part
        if self._workload.gathers_once_a_step and isinstance(model, FSDPModule):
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
        profiler.export_chrome_trace(str(folder / f"rank-{dist.get_rank()}.pt.trace.json.gz"))

    def release_weights(self) -> None:
        for module in self.model_part.modules():
            if isinstance(module, FSDPModule):
                module.reshard()

    def _compile(self, model: Llama) -> None:
        layout = self._workload.layout
        options: dict[str, Any] = {
            "backend": layout.kind.compile_backend,
            "dynamic": False,
            # Without a mask, attention over a shared sequence runs outside the graph.
            "fullgraph": layout.kind.needs_whole_graphs and layout.cp == 1,
        }
        for block in model.layers:
            block.compile(**options)
        self.ops.head_loss.compile(**options)

    def _shard(self, model: Llama) -> None:
        layout = self._workload.layout
        policy = MixedPrecisionPolicy(self.dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
        keeping: dict[str, Any] = {"reshard_after_forward": False} if self._workload.gathers_once_a_step else {}
        # The root takes the last norm and the head, and with it a tied embedding.
        has_own_embedding = model.stages[0].is_first and not self._workload.shape.tie_word_embeddings
        embedding = [model.embed_tokens] if has_own_embedding else []
        for module in [*embedding, *model.layers, model]:
            fully_shard(module, mesh=self._groups.mesh["dp"], mp_policy=policy, **keeping)
            if not layout.kind.has_mean_reduction:
                cast(FSDPModule, module).set_force_sum_reduction_for_comms(True)
        if keeping:
            cast(FSDPModule, model).set_reshard_after_backward(False)

    def _average_over_replicas(self, gradients: list[torch.Tensor]) -> None:
        """Averages the gradients once a step.

        FSDP's own replicas would meet in every micro-batch, or in a last one that a stop could leave half begun.
        """
        group = self._groups.mesh.get_group("replicas")
        parts = [gradient for gradient in gradients if gradient.numel()]
        for part in parts:
            part.div_(self._workload.layout.replicas)
        under_way = [dist.all_reduce(part, group=group, async_op=True) for part in parts]
        for reduction in under_way:
            reduction.wait()

    def _sum_replicated_gradients(self) -> None:
        """Sums over the tensor-parallel ranks, which each have a part of the gradient of a weight that is not split."""
        gradients = [_local(parameter.grad) for parameter in self.replicated]
        summed = torch.cat([gradient.flatten() for gradient in gradients])
        dist.all_reduce(summed, group=self._groups.mesh.get_group("tp"))
        parts = zip(summed.split([gradient.numel() for gradient in gradients]), gradients, strict=True)
        torch._foreach_copy_(gradients, [part.view_as(gradient) for part, gradient in parts])

    def _sum_copied_kv_gradients(self, gradients: dict[str, torch.Tensor]) -> None:
        """Sums over the ranks that hold copies of a KV head. Each has the gradient from its own query heads.

        The whole tensor-parallel group takes part, with a slot for each KV head, since every device can connect it.
        """
        partition = self.partition
        for name, gradient in gradients.items():
            first_copied_row = partition.first_copied_row(name)
            if first_copied_row is None:
                continue
            first_row = self._own_rows(len(self.parameters[name])).start
            copied = gradient[max(0, first_copied_row - first_row) :]
            if not copied.numel():  # The whole group has this rank's rows, and so skips alike.
                continue
            slots = copied.new_zeros(partition.tp // partition.kv_copies, *copied.shape)
            slots[partition.kv_part] = copied
            dist.all_reduce(slots, group=self._groups.mesh.get_group("tp"))
            copied.copy_(slots[partition.kv_part])


def _local(tensor: torch.Tensor | None) -> torch.Tensor:
    assert tensor is not None
    return tensor.detach().to_local() if isinstance(tensor, DTensor) else tensor  # type: ignore[attr-defined]
