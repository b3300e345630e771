"""What `plan` counts for Muon. tests/neuron/test_muon.py compares its FLOPs and traffic with a traced step's."""

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from entrypoint.cli import main
from entrypoint.host.devices import Devices
from entrypoint.planning.muon import muon_workspace
from tests.support.in_process import built_backend, job_for
from tests.support.muon import MUON
from tests.support.peak_memory import PeakMemory
from tests.support.threaded_ranks import Meeting, Member
from trainer.backends.native.exchange import ExchangeAmongReplicas, exchange_in
from trainer.job.muon_work import block_batches
from trainer.model.partition import Partition
from trainer.optim.muon import DataParallelGroup, Muon, MuonSettings, MuonShard
from trainer.optim.whole_matrices import TensorParallelGroup

MATRIX_VALUES = 32 * (2 * 4096 * 4096 + 2 * 1024 * 4096 + 3 * 14336 * 4096)  # In the blocks of Llama 3.1 8B.


@pytest.mark.parametrize(("recipe", "ranks"), [("llama3.1-8b-trn1", 512), ("llama3.1-8b-gpu", 128)])
def test_it_has_one_tensor_less_for_each_matrix_and_takes_a_little_longer(plan, recipe, ranks):
    adamw = plan(recipe, "parallel.nodes=16")
    muon = plan(recipe, "parallel.nodes=16", MUON)
    assert adamw["muon"] is None
    assert adamw["checkpoint_bytes"] - muon["checkpoint_bytes"] == 4 * MATRIX_VALUES
    saved = adamw["memory_bytes"]["optimizer"] - muon["memory_bytes"]["optimizer"]
    copies = 1.12 if ranks == 512 else 1  # At tp 32, each KV head is on four ranks.
    assert saved == pytest.approx(4 * MATRIX_VALUES * copies / ranks, rel=0.01)
    assert 1 < muon["layouts"][0]["step_s"] / adamw["layouts"][0]["step_s"] < 1.05


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_its_flops_and_workspace_are_those_of_a_real_update(plan, precision):
    settings = [MUON, f"train.precision={precision}", "parallel.device=cpu"]
    planned = plan("tiny", *settings)["muon"]
    one = torch.ones(())
    with built_backend(job_for("tiny", *settings)) as backend, torch.no_grad():
        gradients = [torch.ones_like(shard.tensors["weight"]) for shard in backend.shards()]
        with FlopCounterMode(display=False) as flops, PeakMemory() as memory:
            backend.step_muon(gradients, MuonSettings(lr=one, kept=one, divisor=one, applies=one > 0))
    assert planned["flops_per_rank"] == flops.get_total_flops()
    assert planned["workspace_bytes"] == pytest.approx(memory.peak, rel=0.25)


@pytest.mark.parametrize(("tp", "replicas"), [(1, 1), (8, 1), (1, 16), (8, 16), (1, 128)])
def test_its_workspace_is_that_of_an_8b_update_on_16_nodes(monkeypatch, tp, replicas):
    """The update runs on tensors with no values, and its collectives do nothing."""
    settings = [MUON, "parallel.nodes=16", f"parallel.tp={tp}", f"parallel.replicas={replicas}"]
    workload = job_for("llama3.1-8b-gpu", *settings, devices=Devices("cuda", 8)).workload_at(1)
    shape, layout = workload.shape, workload.layout
    [stages] = layout.stages(shape)
    meta = torch.device("meta")
    for collective in ("all_to_all_single", "broadcast"):
        monkeypatch.setattr(torch.distributed, collective, lambda *_, **__: None)

    partitions = [Partition(shape, tp, rank, rank) for rank in range(tp)]
    in_tp = exchange_in(Member(Meeting(tp), 0), layout.kind, meta)
    in_dp = exchange_in(Member(Meeting(layout.shards), 0), layout.kind, meta)
    if replicas > 1:
        in_dp = ExchangeAmongReplicas(Member(Meeting(replicas), 0), layout.shards, in_dp)
    groups = DataParallelGroup(layout.shards, 0, in_dp), TensorParallelGroup(partitions, partitions[0], in_tp)
    muon = Muon(block_batches(shape, layout, stages), *groups, meta, torch.bfloat16)

    shards = {}
    for parameter in filter(workload.is_by_muon, shape.base_by_parameter):
        rows, columns = partitions[0].local_shape(parameter)
        shard = torch.empty(rows // layout.shards, columns, device=meta)
        shards[parameter] = MuonShard(shard, shard, shard)
    one = torch.ones((), device=meta)
    with PeakMemory() as memory:
        muon.step(shards, MuonSettings(lr=one, kept=one, divisor=one, applies=one > 0))
    assert muon_workspace(workload, stages) == pytest.approx(memory.peak, rel=0.3)


def test_a_workspace_beyond_the_activations_adds_to_the_total(plan):
    found = plan("tiny", MUON, "data.seq_len=2", "parallel.device=cpu")
    memory = found["memory_bytes"]
    assert memory["update"] > 0
    assert memory["update"] + memory["activations"] + memory["workspace"] == found["muon"]["workspace_bytes"]


@pytest.mark.parametrize(
    ("arguments", "verdict"),
    [
        (["--config=llama3.1-8b-muon-trn1"], "It should compile."),
        (["--config=llama3.1-70b-trn1", MUON], "It may not compile. One matrix alone is too large"),
        (["--config=llama3.1-8b-muon-trn1", "model.overrides.num_hidden_layers=72"], "It may not compile. Raise"),
    ],
)
def test_it_says_when_the_update_is_the_largest_graph(capsys, arguments, verdict):
    assert main(["plan", *arguments]) == 0
    [line] = [line for line in capsys.readouterr().out.splitlines() if "matrix instructions" in line]
    assert line.startswith("Muon's update is the largest graph.")
    assert verdict in line
