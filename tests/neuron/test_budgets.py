"""A budget in tokens and a deadline on the real NxD."""

import pytest

from tests.neuron.simulation import NEURON, needs_nxd, simulated
from tests.support.deadlines import STOP_AT, clock_jumps
from tests.support.small import assert_same_curve, saved_steps

pytestmark = [*needs_nxd, pytest.mark.usefixtures("forked")]


def test_a_run_stops_for_its_deadline_and_then_reaches_its_budget(start, train, unbroken):
    budget = f"train.max_tokens={12 * 128}"
    on_neuron = [*NEURON, "parallel.procs_per_node=2", "parallel.tp=2"]
    start(budget, *on_neuron, STOP_AT, clock_jumps(rank=1, step=3), env=simulated()).expect(75)
    assert saved_steps() == [3]
    train(budget)
    assert_same_curve("run", unbroken)
