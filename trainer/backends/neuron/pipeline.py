"""The pipeline on Trainium: NxD's schedules and sends, in the order and with the graphs of its NxDPPModel.

A send is an all-gather of two ranks, and both must load a graph with it before either can go on. So each task is a
graph of its own, and a different order would hang the cluster. tests/neuron/test_pipeline_order.py holds that order.
"""

import torch
from neuronx_distributed.pipeline import comm, scheduler
from neuronx_distributed.utils.serialization import TensorMeta

from trainer.backends.pipeline import Pipeline
from trainer.model.stages import PipelineStage


class NeuronPipeline(Pipeline):
    """Works through the tasks of NxD's schedule, one graph for each."""

    def run_schedule(self) -> None:
        for tasks in self._schedule():
            for task in tasks:
                # ZeRO-1 sums the gradients, in the update.
                if not isinstance(task, scheduler.ReduceGradsTask) and self.work.admits(task.mb):
                    self._run(task, self.stages[task.model_chunk], task.mb)

    def receive_hidden(self) -> torch.Tensor:
        return self._receive(from_previous=True)

    def send_hidden(self, hidden: torch.Tensor) -> None:
        self._send(hidden, to_next=True)

    def _schedule(self) -> scheduler.PipeSchedule:
        count = len(self.work)
        ranks = self.workload.layout.pp
        rank = self.stages[0].index
        if len(self.stages) == 1:
            return scheduler.Train1F1BSchedule(count, ranks, rank)
        return scheduler.TrainInterleavedSchedule(
            count, len(self.stages), ranks, rank, use_odd_even_scheduler=count == ranks
        )

    def _run(self, task: scheduler.PipelineTask, stage: PipelineStage, number: int) -> None:
        match task:
            case scheduler.ForwardPreprocessTask() if not stage.is_first:
                self.inputs[stage, number] = self.receive_hidden()
            case scheduler.ForwardStepTask():
                with torch.autograd.graph.saved_tensors_hooks(_without_base, lambda saved: saved):
                    self.forward(stage, number)
                self.backend.end_micro_batch()
            case scheduler.ForwardPostprocessTask():
                self.send_hidden(self.outputs[stage, number].detach())
            case scheduler.BackwardPreprocessTask():
                self.output_gradients[stage, number] = self._receive(from_previous=False)
            case scheduler.BackwardStepTask():
                self.backward(stage, number)
                self.backend.end_micro_batch()
            case scheduler.BackwardPostprocessTask():
                self._send(self.input_gradients.pop((stage, number)), to_next=False)

    def _receive(self, from_previous: bool) -> torch.Tensor:
        received = comm.recv_from(
            TensorMeta(-1, self.backend.dtype, self.shape, False, self.backend.device), from_previous
        )
        self.backend.end_micro_batch()
        return received

    def _send(self, values: torch.Tensor, to_next: bool) -> None:
        alive = comm.send(values, to_next).sum()  # XLA runs only what a living tensor depends on.
        self.backend.end_micro_batch()
        del alive


def _without_base(saved: torch.Tensor) -> torch.Tensor:
    """Cuts an activation that is a view off from the tensors that it was made from.

    A view keeps those alive, and on XLA each living tensor becomes an array of its own when the forward graph ends.
    """
    is_view = saved._base is not None and not isinstance(saved._base, torch.nn.Parameter)
    return saved.clone() if is_view and saved.requires_grad else saved
