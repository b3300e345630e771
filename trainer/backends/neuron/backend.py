"""The neuron backend: NxD's layers and ZeRO-1 on lazy XLA tensors.

NxD's own initialisation, gradient norm, clipping and checkpoints are not used: in 2.28 each can be silently wrong.
"""

import contextlib
import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

# isort: off
import torch
import torch_xla  # First: importing it sets up the Neuron runtime from torchrun's variables.
import torch_xla.core.xla_model as xm
import torch_xla.debug.metrics
import torch_xla.debug.profiler
import neuronx_distributed as nxd

# isort: on
from trainer.backends.base import Backend, Shard
from trainer.backends.loss_tally import TALLY_SIZE
from trainer.backends.neuron import subgraphs
from trainer.backends.neuron.adamw import DeviceAdamW, Traits, settings_vector
from trainer.backends.neuron.attention import flash_takes_bias
from trainer.backends.neuron.exchange import exchange_in
from trainer.backends.neuron.ops import NeuronOps
from trainer.backends.neuron.pipeline import NeuronPipeline
from trainer.backends.runner import MicroBatchRunner
from trainer.checkpoint.tensors import WEIGHT
from trainer.job.attention import flash_obstacle
from trainer.job.workload import Workload
from trainer.model.llama import Llama
from trainer.model.partition import Partition
from trainer.optim.clip import Clipping
from trainer.optim.muon import DataParallelGroup
from trainer.optim.whole_matrices import TensorParallelGroup
from trainer.util import console
from trainer.util.stopwatch import Stopwatch

if TYPE_CHECKING:
    from trainer.backends.neuron.groups import NeuronGroups


class NeuronBackend(Backend):
    """Trains on Trainium through torch-xla. The host traces a graph for each micro-batch, and one for the update."""

    reads_lag = 1  # Reading the newest step would idle the device while the host traces the next.

    def __init__(self, groups: "NeuronGroups", workload: Workload, clock: Stopwatch) -> None:
        self._groups = groups
        self._clock = clock
        layout = workload.layout
        partition = Partition(workload.shape, layout.tp, groups.tp_rank, groups.head_rank, layout.pp, groups.pp_rank)
        super().__init__(workload, partition, groups.device)

    def _build_model(self) -> Llama:
        config = self._workload.config
        layout = self._workload.layout
        self.ops = NeuronOps(
            partition=self.partition,
            dtype=self.dtype,
            lnc=layout.lnc,
            call=subgraphs.call if config.train.subgraphs else subgraphs.call_directly,
            keep_gathered=config.parallel.keep_gathered,
            sum_dtype=torch.float32 if config.parallel.tp_sums == "fp32" else self.dtype,
            recompute_mode=config.train.recompute,
            uses_flash=False,  # `_set_up_passes` decides.
        )
        stages = layout.stages(self._workload.shape)[self._groups.pp_rank]
        model = Llama(self.ops, config.train.recompute, stages)
        for module in model.modules():
            for name, parameter in list(module.named_parameters(recurse=False)):
                on_device = self._zeros(parameter.shape, self.dtype)
                setattr(module, name, torch.nn.Parameter(on_device, parameter.requires_grad))
        return model

    def _set_up_passes(self) -> MicroBatchRunner:
        config = self._workload.config
        self.ops.uses_flash = _choose_flash(self._workload)
        self.ops.recompute_mode = config.train.recompute
        self.model_part.set_positions(config.data.seq_len, self.device)
        if self._workload.layout.pp > 1:
            return NeuronPipeline(self, self._workload)
        return MicroBatchRunner(self, self._workload)

    def _build_optimizer(self) -> torch.optim.Optimizer:
        named = self.model_part.named_parameters()
        self.parameters = {name: parameter for name, parameter in named if parameter.requires_grad}
        trained = list(self.parameters.values())
        traits = [self._traits_of(name) for name in self.parameters]
        wrapper = nxd.initialize_parallel_optimizer(self._groups.nxd_config, DeviceAdamW, trained, traits=traits)
        self.zero = wrapper.optimizer
        self.adamw: DeviceAdamW = self.zero.base_optimizer
        # ZeRO-1 would make its fp32 gradient sums in the first micro-batch, which would then be a graph of its own.
        self.gradient_sums = [self._zeros(parameter.shape) for parameter in trained]
        for shard, total in zip(self.adamw.shards, self.gradient_sums, strict=True):
            shard.main_grad = total
        return self.zero

    def _traits_of(self, parameter: str) -> Traits:
        shape = self._workload.shape
        return Traits(
            is_decayed=shape.weights_in(parameter)[0].decay,
            is_vocabulary=shape.is_vocabulary(parameter),
            is_by_muon=self._workload.is_by_muon(parameter),
        )

    def _data_parallel_group(self) -> DataParallelGroup:
        exchange = exchange_in(self.zero.sharding_groups, self.device)
        return DataParallelGroup(self._workload.layout.shards, self.zero.local_rank, exchange)

    def _tensor_parallel_group(self) -> TensorParallelGroup:
        partitions = [
            replace(self.partition, rank=rank, head_rank=head_rank)
            for rank, head_rank in enumerate(self._groups.head_ranks())
        ]
        return TensorParallelGroup(partitions, self.partition, exchange_in(self._groups.tp_groups, self.device))

    def empty_tally(self) -> torch.Tensor:
        return self._zeros(torch.Size([TALLY_SIZE]))  # Sent from the host, it lets all micro-batches share one graph.

    def shards(self) -> list[Shard]:
        return [
            Shard(name, self.zero.local_rank * len(shard), {WEIGHT: shard, **self.adamw.state[shard]})
            for name, shard in zip(self.parameters, self.adamw.shards, strict=True)
        ]

    def frozen_shards(self) -> list[Shard]:
        named = self.model_part.named_parameters()
        return [Shard(name, 0, {WEIGHT: parameter}) for name, parameter in named if not parameter.requires_grad]

    def _set_step_counts(self, of_vocabulary: int, of_the_rest: int) -> None:
        self.adamw.updates = torch.tensor([of_vocabulary, of_the_rest], dtype=torch.float32).to(self.device)

    def _after_load(self) -> None:
        self.zero.allgather_weights_and_update_full_parameter()
        torch_xla.sync()

    def update(self, tally: torch.Tensor, lr: float) -> torch.Tensor:
        if self._workload.layout.tp > 1:
            self._sum_replicated_gradients()
        workload = self._workload
        settings = settings_vector(workload.config.optim, lr, self.clip_norm, workload.updates_all).to(self.device)
        clip_and_check = functools.partial(self._finish_gradients, tally)
        self.zero.step(settings=settings, clip_and_check=clip_and_check, step_muon=self.step_muon)
        self.zero.zero_grad()
        self.end_micro_batch()
        return self.adamw.report

    def _finish_gradients(
        self, tally: torch.Tensor, gradients: Sequence[torch.Tensor], clip_norm: torch.Tensor
    ) -> Clipping:
        """The optimizer calls this once ZeRO-1 has summed the shards' gradients over the data-parallel ranks."""
        self.sum_tied_gradients(dict(zip(self.parameters, gradients, strict=True)))
        return self.clip_and_check(tally, gradients, clip_norm)

    def scale_gradients(self, factor: float) -> None:
        on_device = torch.tensor([factor]).to(self.device)  # As a number, each value would be a new graph.
        for total in self.gradient_sums:
            total.mul_(on_device)

    def sum_over_ranks(self, values: torch.Tensor) -> torch.Tensor:
        # One axis at a time, over groups that the run has anyway.
        for groups in (self._groups.tp_groups, self.zero.sharding_groups, self._groups.pp_groups):
            if len(groups[0]) > 1:
                values = xm.all_reduce(xm.REDUCE_SUM, values, groups=groups, pin_layout=False)
        return values

    def _sum_over_pipeline(self, values: torch.Tensor) -> None:
        xm.all_reduce(xm.REDUCE_SUM, [values], groups=self._groups.pp_groups, pin_layout=False)

    def _rows_in_a_shard(self, rows: int) -> int:
        return math.ceil(rows / self._workload.layout.shards)  # ZeRO-1 pads the last shards.

    def compilations(self) -> int:
        return torch_xla.debug.metrics.counter_value("UncachedCompile") or 0

    def end_micro_batch(self) -> None:
        with self._clock.timing("device"):  # It blocks while the device's queue is full.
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

    def read(self, tensors: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
        # One transfer. Stacking them would be a new graph for each number of tensors.
        return torch_xla._XLAC._xla_get_cpu_tensors(list(tensors))

    def _squares_by_row(self, matrices: Sequence[torch.Tensor]) -> torch.Tensor:
        # XLA lowers a norm to powers, and an unused embedding row would then rest on the device's value of 0 ** 0.5.
        return torch.cat([(matrix * matrix).sum(1) for matrix in matrices])

    def _zeros(self, shape: torch.Size, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        """They are sent from the host, since making them on the device would take a graph."""
        return torch.zeros(shape, dtype=dtype).to(self.device)

    def _sum_replicated_gradients(self) -> None:
        """Sums over the ranks that hold copies of a weight or of a KV head. Each has a part of its gradient."""
        splits = [self._workload.shape.weights_in(name)[-1].split for name in self.parameters]
        replicated = [total for split, total in zip(splits, self.gradient_sums, strict=True) if not split]
        xm.all_reduce(xm.REDUCE_SUM, replicated, groups=self._groups.tp_groups, pin_layout=False)
        for name, total in zip(self.parameters, self.gradient_sums, strict=True):
            first_copied_row = self.partition.first_copied_row(name)
            if first_copied_row == 0:  # An adapter's B is not fused with that of the queries.
                xm.all_reduce(xm.REDUCE_SUM, [total], groups=self._groups.kv_groups, pin_layout=False)
            elif first_copied_row:
                queries, shared = total.tensor_split([first_copied_row])
                shared = xm.all_reduce(xm.REDUCE_SUM, shared, groups=self._groups.kv_groups, pin_layout=False)
                total.copy_(torch.cat([queries, shared]))


def _choose_flash(workload: Workload) -> bool:
    """Returns whether a phase can use the flash kernel. If it cannot, says why."""
    obstacle = flash_obstacle(workload)
    if obstacle:
        console.say(f"Using plain attention: the flash kernel needs {obstacle}.")
        return False
    if workload.masks and not flash_takes_bias():
        console.warn(
            f"Using plain attention for {workload.mask_cause}, because the installed flash kernels take no logit_bias. "
            "That needs more memory than planned."
        )
        return False
    return True
