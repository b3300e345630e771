"""The loss of each token, on several ranks."""

import pytest

from tests.support.peer import initial_peer
from tests.support.token_losses import assert_records_follow

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("forked")]


def test_token_losses_follow_transformers_under_tensor_and_context_parallelism(start, train):
    peer = initial_peer(train)
    layout = ["parallel.procs_per_node=4", "parallel.tp=2", "parallel.cp=2"]
    start(*layout, "train.max_steps=1", faults={"record_token_losses": {}}).expect(0)
    assert_records_follow(peer, ranks=4)
