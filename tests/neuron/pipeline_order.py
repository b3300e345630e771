"""Traces one rank through NxDPPModel and through our pipeline, and prints the graphs of both in their order, as JSON.

It takes what tests.neuron.trace takes. A graph is given as the work that was traced into it, and as the groups of the
all-gathers that it really holds.
"""

import json
import os
import re
from dataclasses import replace

import torch
from torch import nn

from tests.neuron import trace
from tests.support import faults
from trainer.backends.neuron.groups import NeuronGroups
from trainer.backends.pipeline import Pipeline
from trainer.backends.runner import StepWork
from trainer.batches import Batch
from trainer.util.stopwatch import Stopwatch

# isort: split
from neuronx_distributed.parallel_layers import parallel_state
from neuronx_distributed.pipeline import comm, scheduler
from neuronx_distributed.pipeline import model as reference

work, graphs = [], []


class Layer(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)


class Toy(nn.Module):
    def __init__(self, layers):
        super().__init__()
        self.layers = nn.ModuleList(Layer() for _ in range(layers))

    def forward(self, hidden):
        for layer in self.layers:
            hidden = layer(hidden)
        return hidden.sum()


def cut(*_, **__):
    before = len(trace.found["order"])
    trace.record_live_tensors()
    hlo = "".join(trace.found["graphs"][name] for _, name in trace.found["order"][before:])
    pairs = [parallel_state.get_next_rank_replica_groups(), parallel_state.get_prev_rank_replica_groups()]
    listed = re.findall(r" all-gather\(.*replica_groups=(\S+?\}\})", hlo)
    gathers = [json.loads(groups.replace("{", "[").replace("}", "]")) for groups in listed]
    if (transfers := [groups for groups in gathers if groups in pairs]) or work:
        graphs.append([list(work), transfers])
    work.clear()


def recorded(run):
    run()  # NxDPPModel's first run also learns the shapes.
    cut()
    graphs.clear()
    run()
    return list(graphs)


def watch():
    trace.XLA._xla_step_marker = cut
    for module in (comm, reference):
        faults.before(module, "send", lambda _, send_next=True, **__: work.append(f"send next={send_next}"))
        faults.before(module, "recv_from", lambda _, recv_prev=True, **__: work.append(f"receive previous={recv_prev}"))
    for name, task in (("forward", scheduler.ForwardStepTask), ("backward", scheduler.BackwardStepTask)):

        def of_theirs(model, name=name, run=reference.NxDPPModel._INSTRUCTION_MAP[task]):
            stage = model.get_current_stage(model.current_model_chunk)
            work.append(f"{name} {stage} {model.current_mb}" if model.training else name)
            run(model)

        reference.NxDPPModel._INSTRUCTION_MAP[task] = of_theirs
        faults.before(Pipeline, name, lambda _, stage, number, name=name: work.append(f"{name} {stage.index} {number}"))
    faults.before(Pipeline, "_forward", lambda *_: torch.is_grad_enabled() or work.append("forward"))


def theirs(layout, count):
    toy = Toy(layout.pp * layout.virtual_stages)
    options = {"input_names": ["hidden"], "tracer_cls": "torch", "auto_partition": True, "return_loss_on_cpu": False}
    model = reference.NxDPPModel(toy, Layer, count, layout.virtual_stages, True, use_zero1_optimizer=True, **options)
    outline, _, shapes = model.serialization_manager.serialize(torch.zeros(1, 4, requires_grad=True))
    reference.send_python_object, reference.recv_python_object = lambda *_, **__: None, lambda **_: (shapes, outline)
    found = {"train": recorded(lambda: model.run_train(hidden=torch.zeros(count, 4)))}
    if layout.virtual_stages == 1:  # It cannot evaluate interleaved stages.
        found["evaluate"] = recorded(lambda: model.run_eval(hidden=torch.zeros(count, 4)))
    return found


def ours(backend, count):
    batch = Batch.of_zeros(count, 1, backend.runner.workload.config.data.seq_len, masked=False)
    found = {"train": recorded(lambda: backend.runner.train(StepWork(batch, 1.0, lambda _: True, lambda: None)))}
    if backend.runner.workload.layout.virtual_stages == 1:
        with torch.no_grad():
            found["evaluate"] = recorded(lambda: list(backend.runner.evaluate(list(batch), lambda: None)))
    return found


def main():
    job = trace.begin()
    groups = NeuronGroups(job)
    found = {"theirs": {}, "ours": {}}
    watch()
    for virtual_stages in (1, 2):
        layout = replace(job.layout, virtual_stages=virtual_stages)
        backend = groups.build_backend(replace(job.workload_at(1), layout=layout), Stopwatch())
        for count in (job.layout.pp, 3 * job.layout.pp):
            name = f"{virtual_stages} virtual stages, {count} micro-batches"
            found["ours"][name], found["theirs"][name] = ours(backend, count), theirs(layout, count)
    print(json.dumps(found), flush=True)
    os._exit(0)


if __name__ == "__main__":
    main()
