"""Traces one rank of a large job through the product's own loop, and prints what it found as JSON.

    RANK=5 WORLD_SIZE=64 python -m tests.neuron.trace RECIPE key=value ...

The state is really allocated, and the graphs hold real collectives. Nothing is compiled or run: the step marker records
the pending graph and drops it, through private calls of torch-xla 2.9. A copy to the host records the graph that it
would have had to run, so a save is traced up to the writing of its files.

TEST_STOP_AT=STEP asks for a stop in that step's first micro-batch. TEST_HLO_DIR gets each graph as a protocol buffer.
TEST_COUNT_KEPT asks for the bytes that a pipeline's first forward pass leaves on the device.
"""

import functools
import gc
import json
import os
import re
import resource
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch_xla
import torch_xla.runtime as xr
from torch_xla.debug import metrics

from entrypoint.host import neuron_cores
from entrypoint.host.devices import Devices
from entrypoint.planning.graph_size import flops_per_micro_batch, matrix_instructions
from entrypoint.planning.memory import memory_by_stage
from entrypoint.planning.muon import muon_flops, muon_traffic
from entrypoint.planning.traffic import traffic_by_axis
from tests.neuron.hlo import describe, total_bytes
from tests.neuron.hlo_proto import without_float64
from tests.support import faults
from tests.support.in_process import QuietLink, job_for
from trainer.backends.neuron.backend import NeuronBackend
from trainer.backends.neuron.groups import NeuronGroups
from trainer.backends.neuron.pipeline import NeuronPipeline
from trainer.checkpoint.saver import Saver
from trainer.distributed import cpu_group
from trainer.loop import open_model, precompile, train
from trainer.loop.train_step import TrainStep
from trainer.loop.training_loop import TrainingLoop
from trainer.model.weights import SeededWeights
from trainer.util import console

XLA = torch_xla._XLAC
RANK, WORLD = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
found = {"graphs": {}, "order": [], "reads": [], "saved": []}
phase = "start"


def record(tensors):
    """The graph that would compute these tensors, unless they have their values."""
    due = XLA._check_tensor_need_materialization(tensors)
    if pending := [tensor for tensor, is_due in zip(tensors, due, strict=True) if is_due]:
        name = XLA._get_graph_hash(pending).hex()
        found["order"].append([phase, name])
        if name not in found["graphs"]:
            found["graphs"][name] = XLA._get_xla_tensors_hlo(pending)
            if folder := os.environ.get("TEST_HLO_DIR"):
                Path(folder, f"{name}.pb").write_bytes(without_float64(XLA._get_xla_tensors_hlo_proto(pending)))


def record_live_tensors(*_, **__):
    tensors = [item for item in gc.get_objects() if type(item) in (torch.Tensor, torch.nn.Parameter)]
    by_id = {XLA._xla_get_tensor_id(tensor): tensor for tensor in tensors if tensor.device.type == "xla"}
    record([by_id[number] for number in sorted(by_id)])
    XLA._clear_pending_irs(str(torch_xla.device()))


def count_kept_bytes():
    """Asks torch-xla for the living tensors that are yet to be computed, since autograd hides some from Python."""

    def count(*_, **__):
        report = XLA._xla_tensors_report(1, str(torch_xla.device()))
        found["kept_bytes"] = total_bytes(" ".join(re.findall(r"Tensor: id=\d+, shape=(\S+)", report)))
        XLA._xla_step_marker = record_live_tensors
        record_live_tensors()

    faults.before(
        NeuronPipeline, "forward", lambda *_: "kept_bytes" in found or setattr(XLA, "_xla_step_marker", count)
    )


def pretend_read(tensors):
    record(tensors)
    found["reads"].append(phase)
    return [torch.ones(tensor.shape) for tensor in tensors]


def pretend_copy(tensor, to_host=torch.Tensor.cpu):
    if phase != "save":
        return to_host(tensor)
    record([tensor])
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")


def pretend_write(_saver, snapshot):
    values = sum(tile.values.numel() for tile in snapshot.tiles)
    found["saved"].append({"step": snapshot.progress.step, "updates": snapshot.progress.updates, "values": values})


def in_phase(owner, method, name):
    original = getattr(owner, method)

    @functools.wraps(original)
    def wrapped(*arguments, **options):
        global phase
        outer, phase = phase, name
        result = original(*arguments, **options)
        phase = outer
        return result

    setattr(owner, method, wrapped)


def act_alone():
    dist.init_process_group = functools.partial(
        dist.init_process_group, store=dist.HashStore(), rank=RANK, world_size=WORLD
    )
    cpu_group.CpuGroup.__init__ = lambda group, timeout: vars(group).update(rank=0, size=1)
    cpu_group.CpuGroup.start_sum = lambda group, values: lambda: [value * WORLD for value in values]
    xr.global_ordinal = lambda: RANK
    xr.world_size = xr.global_device_count = lambda: WORLD


def note_start(*_):
    global phase
    phase = "between steps"
    found["peak_bytes_at_start"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    metrics.clear_all()


def begin():
    """Returns the job that the arguments describe. From here on this process traces, and acts alone."""
    gc.freeze()
    console.set_muted(True)
    cores, chip, lnc = neuron_cores.cores_of(os.environ["TEST_CHIP"], 16, {})
    cores = min(cores, WORLD)
    job = job_for(*sys.argv[1:], f"parallel.nodes={WORLD // cores}", devices=Devices("neuron", cores, chip, lnc))
    os.environ |= {"LOCAL_RANK": str(RANK % cores), "LOCAL_WORLD_SIZE": str(cores)}
    XLA._xla_step_marker, XLA._xla_get_cpu_tensors = record_live_tensors, pretend_read
    torch.Tensor.cpu, Saver._write = pretend_copy, pretend_write
    act_alone()
    return job


def main():
    job = begin()
    in_phase(TrainStep, "run", "micro-batch")
    in_phase(NeuronBackend, "update", "update")
    in_phase(TrainStep, "evaluate", "evaluation")
    in_phase(NeuronBackend, "snapshot", "save")
    steps_begin = (precompile, "_reach_all_graphs") if job.precompiling else (TrainingLoop, "begin")
    faults.before(*steps_begin, note_start)
    built = []
    faults.before(NeuronBackend, "load_state", lambda backend, *_, **__: built.append(backend))

    if os.environ.get("TEST_SKIP_WEIGHTS"):  # No graph depends on their values.
        SeededWeights.fill = lambda *_: None
        open_model.open_first_weights = lambda *_: None

    if os.environ.get("TEST_COUNT_KEPT"):
        count_kept_bytes()

    link, stop_at = QuietLink(), int(os.environ.get("TEST_STOP_AT", 0))
    faults.before_micro_batch(lambda step, _: setattr(link, "stop_requested", step == stop_at))
    rank_groups = NeuronGroups(job)
    (precompile.precompile_steps if job.precompiling else train.train)(job, rank_groups, link)
    [backend] = built
    workload = job.workload_at(1)
    axes = {"tp": rank_groups.tp_groups, "pp": rank_groups.pp_groups}
    groups = {axis: next(set(group) for group in of_axis if RANK in group) for axis, of_axis in axes.items()}
    logits = job.config.train.micro_batch_size * job.config.data.seq_len * backend.partition.vocab_rows
    seq_len = job.config.data.seq_len
    found["graphs"] = {name: describe(hlo, WORLD, groups, logits, seq_len) for name, hlo in found["graphs"].items()}
    state = [*backend.model_part.parameters(), *backend.gradient_sums]
    state += [tensor for shard in backend.shards() for tensor in shard.tensors.values()]
    found["device_bytes"] = sum(tensor.numel() * tensor.element_size() for tensor in state)
    planned = memory_by_stage(workload)[backend.model_part.stages[0].index]
    found["planned_activations"] = planned.activations
    found["planned_bytes"] = planned.weights + planned.gradients + planned.optimizer
    found["planned_weight_bytes"] = planned.weights
    found["planned_flops"] = flops_per_micro_batch(workload)
    found["planned_tp_bytes"] = traffic_by_axis(workload)["tp"]
    found["planned_muon_flops"] = muon_flops(workload)
    found["planned_muon_bytes"] = muon_traffic(workload).total
    found["planned_instructions"] = matrix_instructions(workload)
    found["model_flops"] = job.shape.flops_per_token(job.config.data.seq_len)
    found["fallbacks"] = [name for name in metrics.counter_names() if name.startswith("aten::")]
    found["other_device_work"] = [
        name for name in ("TransferFromDeviceTime", "ExecuteTime") if metrics.metric_data(name)
    ]
    print(json.dumps(found), flush=True)
    os._exit(0)


if __name__ == "__main__":
    main()
