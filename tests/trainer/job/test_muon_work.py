"""How the ranks share out Muon's matrices."""

import collections

import pytest

from entrypoint.host.devices import Devices
from tests.support.in_process import job_for
from trainer.job.muon_work import block_batches


@pytest.mark.parametrize("nodes", [1, 3, 16])
@pytest.mark.parametrize("axes", ["tp=1", "tp=8", "tp=2 pp=2 virtual_stages=2", "tp=2 replicas=4", "cp=2"])
def test_each_matrix_goes_to_one_rank_and_no_rank_takes_more_blocks_than_it_must(nodes, axes):
    settings = [f"parallel.{axis}" for axis in f"{axes} nodes={nodes}".split()]
    job = job_for("llama3.1-8b-gpu", *settings, "train.global_batch_size=768", devices=Devices("cuda", 8))
    layout = job.layout
    takers = layout.world_size // (layout.tp * layout.pp)

    times_done = collections.Counter()
    for stages in layout.stages(job.shape):
        batches = block_batches(job.shape, layout, stages)
        for batch in batches:
            assert batch.takers <= takers
            assert all(len(each.matrices) <= layout.tp for each in batch.rounds)
            matrices = [matrix for each in batch.rounds for matrix in each.matrices]
            for taker in range(batch.takers):
                layers = batch.layers[taker * batch.blocks_each :][: batch.blocks_each]
                real = [matrix for matrix in matrices if matrix.block < len(layers)]
                times_done.update(matrix.weight.name.replace(".0.", f".{layers[matrix.block]}.") for matrix in real)
        blocks = sum(len(stage.layers) for stage in stages)
        assert sum(batch.blocks_each for batch in batches) < blocks / takers + 1
    assert times_done == {name: 1 for name in job.shape.weights if name.endswith("_proj.weight")}
