"""The pipeline on the native backend: torch.distributed.pipelining's 1F1B, plain or interleaved."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch.distributed.pipelining import PipelineStage as TorchStage
from torch.distributed.pipelining import Schedule1F1B, ScheduleInterleaved1F1B, schedules

from trainer.backends.pipeline import Pipeline
from trainer.job.workload import Workload
from trainer.model.stages import PipelineStage

if TYPE_CHECKING:
    from trainer.backends.base import Backend


class NativePipeline(Pipeline):
    """Lets PyTorch order the passes and the transfers, through a `_Stage` for each of this rank's stages."""

    def __init__(self, backend: "Backend", workload: Workload, group: dist.ProcessGroup) -> None:
        super().__init__(backend, workload)
        self.group = group
        ranks = dist.get_process_group_ranks(group)
        self.previous = ranks[group.rank() - 1]
        self.next = ranks[(group.rank() + 1) % len(ranks)]
        self._schedules: dict[int, Any] = {}  # By the number of micro-batches.
        self._sending: list[dist.Work] = []
        # NCCL connects a group at its first use, which needs all of its ranks. A stop could keep one from that.
        dist.all_reduce(backend.empty_tally(), group=group)

    def run_schedule(self) -> None:
        count = len(self.work)
        if count not in self._schedules:
            self._schedules[count] = self._make_schedule(count)
        self._schedule = self._schedules[count]
        self._schedule.step(target=torch.zeros(count))
        self._wait_for_sends()
        self.backend.release_weights()

    def backward(self, stage: PipelineStage, number: int) -> None:
        self.backend.before_backward(is_last=stage == self.stages[0] and number == len(self.work) - 1)
        super().backward(stage, number)

    def receive_hidden(self) -> torch.Tensor:
        hidden = self.new_buffer()
        dist.recv(hidden, self.previous, self.group)
        return hidden

    def send_hidden(self, hidden: torch.Tensor) -> None:
        dist.send(hidden.contiguous(), self.next, self.group)

    def new_buffer(self) -> torch.Tensor:
        return torch.empty(self.shape, dtype=self.backend.dtype, device=self.backend.device)

    def send(self, values: torch.Tensor, peer: int) -> list[dist.P2POp]:
        """Returns the operations that the schedule has to start."""
        operations = [dist.P2POp(dist.isend, values.detach().contiguous(), peer, self.group)]
        if not hasattr(self._schedule, "pipeline_order_with_comms"):
            return operations
        # This kind of schedule would keep all that it has sent until the step's end. It places each receive at the
        # time of its send, so waiting for the send before cannot deadlock.
        self._wait_for_sends()
        self._sending = schedules._batch_p2p(operations)
        return []

    def _make_schedule(self, count: int) -> Any:
        stages: list[Any] = [_Stage(self, stage) for stage in self.stages]
        options: dict[str, Any] = {"loss_fn": lambda output, _: output, "scale_grads": False}  # `forward` does both.
        if len(stages) == 1:
            return Schedule1F1B(stages[0], count, **options)
        return ScheduleInterleaved1F1B(stages, count, **options)

    def _wait_for_sends(self) -> None:
        while self._sending:
            self._sending.pop().wait()


def _if_admitted(method: Callable[..., list[dist.P2POp]]) -> Callable[..., list[dist.P2POp]]:
    """Makes a stage's method give no transfers for a micro-batch that a stop leaves out."""

    def transfers(stage: "_Stage", number: int) -> list[dist.P2POp]:
        return method(stage, number) if stage.pipeline.work.admits(number) else []

    return transfers


class _Stage(TorchStage):
    """What the schedule calls. PyTorch's own stage cannot leave micro-batches out, and has buffers for all at once.

    So that one is given empty tensors to plan with, and the pipeline does the work.
    """

    def __init__(self, pipeline: NativePipeline, stage: PipelineStage) -> None:
        layout = pipeline.workload.layout
        device = pipeline.backend.device
        self.pipeline = pipeline
        self.stage = stage
        self.nothing = torch.empty(0, device=device, requires_grad=True)
        stage_count = layout.pp * layout.virtual_stages
        super().__init__(
            torch.nn.Identity(), stage.index, stage_count, device, self.nothing, self.nothing, group=pipeline.group
        )

    @_if_admitted
    def get_fwd_recv_ops(self, number: int) -> list[dist.P2POp]:
        return [] if self.is_first else self._receive(self.pipeline.inputs, number, self.pipeline.previous)

    def forward_one_chunk(self, number: int, *_: Any, **__: Any) -> torch.Tensor:  # type: ignore[override]
        if self.pipeline.work.admits(number):
            self.pipeline.forward(self.stage, number)
        self.output_chunks = [self.nothing]
        return self.nothing

    @_if_admitted
    def get_fwd_send_ops(self, number: int) -> list[dist.P2POp]:
        return [] if self.is_last else self.pipeline.send(self.pipeline.outputs[self.stage, number], self.pipeline.next)

    @_if_admitted
    def get_bwd_recv_ops(self, number: int) -> list[dist.P2POp]:
        return [] if self.is_last else self._receive(self.pipeline.output_gradients, number, self.pipeline.next)

    def backward_one_chunk(self, number: int, *_: Any, **__: Any) -> None:  # type: ignore[override]
        if self.pipeline.work.admits(number):
            self.pipeline.backward(self.stage, number)

    @_if_admitted
    def get_bwd_send_ops(self, number: int) -> list[dist.P2POp]:
        if self.is_first:
            return []
        return self.pipeline.send(self.pipeline.input_gradients.pop((self.stage, number)), self.pipeline.previous)

    def _get_init_p2p_neighbors_ops(self) -> list[dist.P2POp]:
        return []  # The group is already connected. In torch 2.9 these send 8 bytes into 4, which crashes gloo.

    def _receive(self, into: dict[Any, torch.Tensor], number: int, peer: int) -> list[dist.P2POp]:
        buffer = self.pipeline.new_buffer()
        into[self.stage, number] = buffer
        return [dist.P2POp(dist.irecv, buffer, peer, self.pipeline.group)]
