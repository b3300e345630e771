"""Muon's exchanges on layouts of up to 30 ranks, with a thread for each."""

import collections
import itertools
from dataclasses import replace

import pytest
import torch

from entrypoint.planning.muon import muon_traffic
from tests.support.in_process import job_for
from tests.support.muon import MUON, update_by_pytorch, without_rounding
from tests.support.threaded_ranks import Meeting, Member, on_threads, patch_collectives
from trainer.backends.native.exchange import ExchangeAmongReplicas, exchange_in
from trainer.job.device_kinds import DEVICE_KINDS
from trainer.job.muon_work import block_batches
from trainer.model.partition import Partition, part_of
from trainer.optim import exchange, whole_matrices
from trainer.optim.muon import DataParallelGroup, Muon, MuonSettings, MuonShard
from trainer.optim.newton_schulz import orthogonalize
from trainer.optim.whole_matrices import TensorParallelGroup

CPU = torch.device("cpu")
ODD_MODEL = (
    "model.overrides={hidden_size: 6, intermediate_size: 13, head_dim: 2, num_attention_heads: 6, "
    "num_key_value_heads: 2, num_hidden_layers: 7}"
)


@pytest.fixture(autouse=True)
def _threads_as_ranks(monkeypatch):
    patch_collectives(monkeypatch)


@pytest.mark.parametrize("item_count", [1, 3, 5])
def test_gathering_brings_each_item_to_its_rank_and_back_unrounded_in_slices_of_bounded_size(monkeypatch, item_count):
    monkeypatch.setattr(exchange, "GATHERED_VALUES", 100)
    parts = torch.randn(5, item_count, 7, 11).bfloat16()  # By rank and item.
    meeting = Meeting(5)

    def there_and_back(rank):
        own = exchange_in(Member(meeting, rank), DEVICE_KINDS["neuron"], CPU)
        collected = own.collect(parts[rank])
        return collected, own.hand_back(-collected, item_count)

    for rank, (collected, returned) in enumerate(on_threads(there_and_back, range(5))):
        expected = parts[:, rank] if rank < item_count else torch.zeros_like(parts[:, 0])
        assert torch.equal(collected, expected)
        assert torch.equal(returned, -parts[rank])
    assert meeting.most_values <= 100


@pytest.mark.parametrize("device", ["cuda", "neuron"], ids=["all-to-all", "gathering"])
@pytest.mark.parametrize(
    ("tp", "shards", "replicas"), [(3, 1, 1), (8, 3, 1), (4, 2, 3), (1, 9, 1), (2, 1, 9), (2, 5, 3), (1, 2, 2)]
)
def test_each_matrix_is_orthogonalized_once_and_whole_and_plan_counts_the_bytes(
    monkeypatch, small_config, device, tp, shards, replicas
):
    """These layouts have padded heads, copied KV heads, empty shards, and more ranks or replicas than blocks."""
    workload = job_for(small_config, MUON, ODD_MODEL).workload_at(1)
    layout = replace(workload.layout, device=device, procs_per_node=tp * shards * replicas, tp=tp, replicas=replicas)
    shape = workload.shape
    gradients = {name: torch.randn(weight.shape) for name, weight in shape.weights.items() if "_proj" in name}
    with without_rounding():
        updates = {name: update_by_pytorch(gradient) for name, gradient in gradients.items()}

    orthogonalized = []
    monkeypatch.setattr(
        whole_matrices, "orthogonalize", lambda whole: orthogonalized.append(whole) or orthogonalize(whole)
    )
    partitions = [Partition(shape, tp, rank, head_rank=tp - 1 - rank) for rank in range(tp)]
    meetings = {}
    places = list(itertools.product(range(replicas), range(shards), range(tp)))
    for replica, shard, rank in places:
        meetings["tp", replica, shard] = Meeting(tp)
        meetings["shards", replica, rank] = Meeting(shards)
        meetings["replicas", shard, rank] = Meeting(replicas)

    def step_and_compare(place):
        replica, shard, rank = place
        partition = partitions[rank]
        in_tp = exchange_in(Member(meetings["tp", replica, shard], rank), layout.kind, CPU)
        in_dp = exchange_in(Member(meetings["shards", replica, rank], shard), layout.kind, CPU)
        if replicas > 1:
            in_dp = ExchangeAmongReplicas(Member(meetings["replicas", shard, rank], replica), shards, in_dp)
        batches = block_batches(shape, layout, layout.stages(shape)[0])
        groups = DataParallelGroup(shards, shard, in_dp), TensorParallelGroup(partitions, partition, in_tp)

        def own_rows(parameter, of_whole):
            rows, columns = partition.local_shape(parameter)
            held = part_of(rows, shards, shard).held
            values = torch.zeros(len(held), columns)
            for tile in partition.tiles(parameter, values, held.start):
                tile.values.copy_(of_whole[tile.name][tile.slices])
            return values

        own = {name: own_rows(name, gradients) for name in shape.base_by_parameter if "_proj" in name}
        state = {name: MuonShard(0 * gradient, 0 * gradient, gradient) for name, gradient in own.items()}
        one = torch.ones(())
        Muon(batches, *groups, CPU, torch.float32).step(state, MuonSettings(one, one, one, applies=one > 0))
        return [(each.weight, -own_rows(name, updates)) for name, each in state.items()]

    for weight, expected in itertools.chain(*on_threads(step_and_compare, places)):
        torch.testing.assert_close(weight, expected, rtol=0, atol=2e-3)
    assert sum(bool(whole.any()) for whole in orthogonalized) == len(gradients)

    sent = collections.Counter()
    for (axis, *_), meeting in meetings.items():
        sent[axis] += sum(meeting.sent_bytes)
    assert vars(muon_traffic(replace(workload, layout=layout))) == pytest.approx(dict(sent), rel=0.01)
