from types import SimpleNamespace

import pytest

from entrypoint.launch.hangs import hang_suspects
from trainer.job.layout import Layout


@pytest.mark.parametrize(
    ("nodes", "pp", "beats", "expected"),
    [
        (1, 1, [7, 6, 7, 7], "Rank 1 is furthest behind"),
        (2, 1, [7, 7, 7, 7], "perhaps for another node"),
        (1, 2, [8, 9, 5, 5], "Rank 0 is furthest behind"),  # The second stage only waits for it.
        (1, 4, [9, 8, 6, 5], "Within each stage"),
    ],
)
def test_a_rank_is_compared_only_with_those_of_its_stage(nodes, pp, beats, expected):
    heartbeats = {rank: SimpleNamespace(training=True, beats=count) for rank, count in enumerate(beats)}
    layout = Layout(
        device="cpu",
        nodes=nodes,
        procs_per_node=4,
        tp=1,
        accumulation=4,
        kv_copies=1,
        precision="fp32",
        chip="",
        lnc=1,
        backend="native",
        replicas=1,
        pp=pp,
        virtual_stages=1,
        cp=1,
    )
    assert expected in hang_suspects(layout, heartbeats, [])[1]
