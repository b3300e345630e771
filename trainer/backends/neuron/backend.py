"""The neuron backend: NxD's process groups, layers and ZeRO-1 on lazy XLA tensors.

NxD's own initialisation, gradient norm, clipping and checkpoints are not used: in 2.28 each can be silently wrong.
"""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from pathlib import Path

# isort: off
import torch
import torch.distributed as dist
import torch_xla  # First: importing it sets up the Neuron runtime from torchrun's variables.
import torch_xla.core.xla_model as xm
import torch_xla.debug.metrics
import torch_xla.debug.profiler
import torch_xla.distributed.xla_backend
import torch_xla.runtime as xr
import torch_neuronx  # noqa: F401  Registers Neuron's lowerings.
import neuronx_distributed as nxd
from neuronx_distributed.parallel_layers import parallel_state

# isort: on
from trainer.backends.base import Backend, Shard, collective_timeout
from trainer.backends.neuron import subgraphs
from trainer.backends.neuron.adamw import DeviceAdamW, settings_vector
from trainer.backends.neuron.attention import DocumentBias, flash_takes_bias
from trainer.backends.neuron.ops import NeuronOps
from trainer.backends.neuron.pipeline import NeuronPipeline
from trainer.checkpoint.tensors import WEIGHT
from trainer.distributed.stop_agreement import LockstepGroup
from trainer.errors import InputError, TrainerError
from trainer.job import Job
from trainer.job.attention import flash_obstacle
from trainer.model.llama import Llama
from trainer.model.partition import Partition
from trainer.util import console


class NeuronBackend(Backend):
    reads_lag = 1  # Reading the newest step would idle the device while the host traces the next.

    def __init__(self, job: Job) -> None:
        layout = job.layout
        if not dist.is_initialized():  # Under torchrun, importing parts of transformers 4.56 makes the group.
            dist.init_process_group("xla", timeout=collective_timeout(job))
        _require_replication(layout.world_size)
        super().__init__(job, torch_xla.device())
        # This also makes the process groups.
        self.nxd_config = nxd.neuronx_distributed_config(
            tensor_parallel_size=layout.tp,
            pipeline_parallel_size=layout.pp,
            lnc_size=layout.lnc,
            optimizer_config={"zero_one_enabled": True, "grad_clipping": False},
            mixed_precision_config=dict.fromkeys(
                ("use_master_weights", "use_fp32_grad_acc", "use_master_weights_in_ckpt"), True
            ),
        )
        parallel_state.initialize_kv_group(layout.kv_copies)
        # Asked of NxD, never computed: its groups are not always consecutive ranks.
        self.dp_rank = parallel_state.get_data_parallel_rank()
        self.tp_groups = parallel_state.get_tensor_model_parallel_replica_groups()
        self.pp_groups = parallel_state.get_pipeline_model_parallel_replica_groups()
        self.kv_groups = parallel_state.get_kv_shared_replica_groups()
        place = head_rank(dist.get_rank(), self.tp_groups, self.kv_groups)
        self.partition = Partition(job.shape, layout.tp, parallel_state.get_tensor_model_parallel_rank(), place)

    @property
    def lockstep(self) -> LockstepGroup:
        """This rank's copy of the model. ZeRO-1's replicas meet only in the update, so they can drift apart."""
        return LockstepGroup(self.dp_rank, self.job.layout.tp * self.job.layout.pp)

    def build(self) -> None:
        config, layout = self.job.config, self.job.layout
        self.ops = ops = NeuronOps(
            partition=self.partition,
            dtype=self.dtype,
            lnc=layout.lnc,
            call=subgraphs.call if config.train.subgraphs else subgraphs.call_directly,
            keep_gathered=config.parallel.keep_gathered,
            sum_dtype=torch.float32 if config.parallel.tp_sums == "fp32" else self.dtype,
            recompute_mode=config.train.recompute,
            uses_flash=False,  # `set_up_passes` decides.
        )
        stages = layout.stages(self.job.shape)[parallel_state.get_pipeline_model_parallel_rank()]
        model = Llama(ops, config.train.recompute, stages)
        # Zeros are sent from the host here and below, since making them on the device would take a graph.
        for module in model.modules():
            for name, parameter in list(module.named_parameters(recurse=False)):
                setattr(
                    module, name, torch.nn.Parameter(self._zeros(parameter.shape, self.dtype), parameter.requires_grad)
                )
        self.model_part = model
        self.set_up_passes()
        self.parameters = {name: each for name, each in model.named_parameters() if each.requires_grad}

        trained = list(self.parameters.values())
        decayed = [self.job.shape.weights_in(name)[0].decay for name in self.parameters]
        self.zero = nxd.initialize_parallel_optimizer(self.nxd_config, DeviceAdamW, trained, decayed=decayed).optimizer
        self.optimizer = self.zero
        self.adamw: DeviceAdamW = self.zero.base_optimizer
        # ZeRO-1 would make its fp32 gradient sums in the first micro-batch, which would then be a graph of its own.
        self.gradient_sums = [self._zeros(parameter.shape) for parameter in self.parameters.values()]
        for shard, total in zip(self.adamw.shards, self.gradient_sums, strict=True):
            shard.main_grad = total

    def set_up_passes(self) -> None:
        self.ops.uses_flash = _choose_flash(self.job)
        self.ops.recompute_mode = self.job.config.train.recompute
        self.model_part.set_positions(self.job.config.data.seq_len, self.device)
        if self.job.layout.pp > 1:
            self.runner = NeuronPipeline(self)

    def documents(self, starts: torch.Tensor) -> DocumentBias | torch.Tensor:
        return self.ops.documents(starts.to(self.device))

    def zero_loss(self) -> torch.Tensor:
        return self._zeros(torch.Size([1]))  # Sent from the host, it lets all micro-batches share one graph.

    def shards(self) -> list[Shard]:
        return [
            Shard(name, self.zero.local_rank * len(shard), {WEIGHT: shard, **self.adamw.state[shard]})
            for name, shard in zip(self.parameters, self.adamw.shards, strict=True)
        ]

    def frozen_shards(self) -> list[Shard]:
        named = self.model_part.named_parameters()
        return [Shard(name, 0, {WEIGHT: parameter}) for name, parameter in named if not parameter.requires_grad]

    @torch.no_grad()
    def after_load(self, updates: int) -> None:
        self.adamw.updates = torch.full((1,), float(updates)).to(self.device)
        self.zero.allgather_weights_and_update_full_parameter()
        torch_xla.sync()

    def update(self, loss: torch.Tensor, lr: float) -> torch.Tensor:
        if self.job.layout.tp > 1:
            self._sum_replicated_gradients()
        settings = settings_vector(self.job.config.optim, lr, self.clip_norm).to(self.device)
        self.zero.step(settings=settings, clip_and_check=functools.partial(self.clip_and_check, loss))
        self.zero.zero_grad()
        self.end_micro_batch()
        return self.adamw.report

    def scale_gradients(self, factor: float) -> None:
        on_device = torch.tensor([factor]).to(self.device)  # As a number, each value would be a new graph.
        for total in self.gradient_sums:
            total.mul_(on_device)

    def sum_over_ranks(self, values: torch.Tensor) -> torch.Tensor:
        # One axis at a time, over groups that the run has anyway.
        for groups in (self.tp_groups, self.zero.sharding_groups, self.pp_groups):
            if len(groups[0]) > 1:
                values = xm.all_reduce(xm.REDUCE_SUM, values, groups=groups, pin_layout=False)
        return values

    def compilations(self) -> int:
        return torch_xla.debug.metrics.counter_value("UncachedCompile") or 0

    def end_micro_batch(self) -> None:
        with self.clock.timing("device"):  # It blocks while the device's queue is full.
            torch_xla.sync()

    def synchronize(self) -> None:
        xm.wait_device_ops()

    def peak_memory(self) -> int | None:
        try:
            return xm.get_memory_info(self.device)["peak_bytes_used"]
        except (RuntimeError, KeyError):  # Not every runtime keeps that count.
            return None

    @contextlib.contextmanager
    def profile(self, folder: Path) -> Iterator[None]:
        self.synchronize()
        torch_xla.debug.profiler.start_trace(folder)
        try:
            yield
            self.synchronize()
        finally:
            torch_xla.debug.profiler.stop_trace()

    def read(self, tensors: Sequence[torch.Tensor]) -> list[list[float]]:
        # One transfer. Stacking them would be a new graph for each number of tensors.
        return [values.tolist() for values in torch_xla._XLAC._xla_get_cpu_tensors(list(tensors))]

    def _squares_by_row(self, matrices: Sequence[torch.Tensor]) -> torch.Tensor:
        # XLA lowers a norm to powers, and an unused embedding row would then rest on the device's value of 0 ** 0.5.
        return torch.cat([(matrix * matrix).sum(1) for matrix in matrices])

    def _zeros(self, shape: torch.Size, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        return torch.zeros(shape, dtype=dtype).to(self.device)

    def _sum_replicated_gradients(self) -> None:
        """Sums over the ranks that hold copies of a weight or of a KV head. Each has a part of its gradient."""
        splits = [self.job.shape.weights_in(name)[-1].split for name in self.parameters]
        replicated = [total for split, total in zip(splits, self.gradient_sums, strict=True) if not split]
        xm.all_reduce(xm.REDUCE_SUM, replicated, groups=self.tp_groups, pin_layout=False)
        for split, total in zip(splits, self.gradient_sums, strict=True):
            if not (split and split.by == "KV heads" and self.partition.kv_copies > 1):
                continue
            if self.job.shape.lora:  # An adapter's B is not fused with that of the queries.
                xm.all_reduce(xm.REDUCE_SUM, [total], groups=self.kv_groups, pin_layout=False)
            else:
                queries, shared = total.tensor_split([self.partition.query_width])
                shared = xm.all_reduce(xm.REDUCE_SUM, shared, groups=self.kv_groups, pin_layout=False)
                total.copy_(torch.cat([queries, shared]))


def _choose_flash(job: Job) -> bool:
    """Returns whether a stage can use the flash kernel. If it cannot, says why."""
    obstacle = flash_obstacle(job)
    if obstacle:
        console.say(f"Using plain attention: the flash kernel needs {obstacle}.")
        return False
    if job.config.data.document_mask and not flash_takes_bias():
        console.warn(
            "Using plain attention for data.document_mask, because the installed flash kernels take no logit_bias. "
            "That needs more memory than planned."
        )
        return False
    return True


def _require_replication(world_size: int) -> None:
    """Makes sure that XLA knows of the other ranks.

    If it does not, its all-reduces silently do nothing. AWS's start-up code should have told it. If not, this does what
    init_method="xla://" would.
    """
    if xr.world_size() != world_size:
        xm.set_replication(torch_xla.device(), xm.get_xla_supported_devices())
        xr._WORLD_SIZE = None  # torch-xla 2.9 remembers its first answer.
    if (seen := (xr.global_ordinal(), xr.world_size())) != (dist.get_rank(), world_size):
        raise TrainerError(f"XLA takes rank {dist.get_rank()} of {world_size} for rank {seen[0]} of {seen[1]}.")


def head_rank(rank: int, tp_groups: list[list[int]], kv_groups: list[list[int]]) -> int:
    """Returns which share of the query heads a rank computes.

    The ranks of one of NxD's KV groups must hold one KV head, and the query heads that attend to it. They are
    neighbours on trn2 and strided on trn1. Listing them group by group gives the order of the query heads.
    """
    peers = set(next(group for group in tp_groups if rank in group))
    order = [member for group in kv_groups if peers.intersection(group) for member in group]
    if set(order) != peers:
        raise InputError(
            f"With parallel.tp={len(peers)} on this many ranks, NxD would sum KV gradients across different "
            "tensor-parallel groups. Choose a parallel.tp of 8 or more, or no more than the model's KV heads."
        )
    return order.index(rank)
