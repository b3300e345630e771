"""The value that a sweep proposes beyond an edge."""

import pytest

from entrypoint.sweep.axes import read_axes
from entrypoint.sweep.edges import _edge_of


@pytest.mark.parametrize(
    ("vary", "best", "proposed"),
    [
        ("train.global_batch_size=12,16", 12, 8),
        ("train.global_batch_size=12,16", 16, 20),
        ("train.global_batch_size=16,32", 16, 8),
        ("train.global_batch_size=1,2", 1, None),
        ("model.overrides.hidden_size=96,128", 128, 160),
        ("model.overrides.num_hidden_layers=1,2", 1, None),
        ("optim.warmup_steps=1,10", 1, 0),
        ("optim.warmup_steps=100,1000", 100, 10),
        ("optim.warmup_steps=0,10", 0, None),
        ("optim.warmup_steps=0,10", 10, 30),
    ],
)
def test_a_whole_number_stays_as_divisible_as_the_grid(vary, best, proposed):
    [axis] = read_axes([vary])
    edge = _edge_of(axis, best, among={})
    assert (edge.next_value if edge else None) == proposed
