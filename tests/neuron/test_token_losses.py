"""The loss of each token, on the real NxD."""

import pytest

from tests.neuron.simulation import NEURON, needs_nxd, simulated
from tests.support.peer import initial_peer
from tests.support.token_losses import assert_records_follow

pytestmark = [*needs_nxd, pytest.mark.usefixtures("forked")]


def test_token_losses_follow_transformers_under_tensor_parallelism(start, train):
    peer = initial_peer(train)
    settings = ["parallel.procs_per_node=2", "parallel.tp=2", "train.max_steps=1", "data.val_path="]
    start(*NEURON, *settings, env=simulated(), faults={"record_token_losses": {}}).expect(0)
    assert_records_follow(peer, ranks=2)
