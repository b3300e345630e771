"""Where the time goes, on several ranks. The planted delays are far above any noise."""

import gzip
import json
from pathlib import Path

import pytest

from tests.support.axes import FIVE_LAYERS, pass_through
from tests.support.command import node_environments, trainer
from tests.support.small import assert_same_curve

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("forked")]


def test_a_steadily_slow_rank_is_named_with_its_node(start):
    """With two micro-batches, the other replicas wait for it at the vote."""
    settings = ["parallel.procs_per_node=2", "parallel.replicas=4", "train.max_steps=17", "train.global_batch_size=16"]
    planted = {"slow_rank": {"rank": 3, "seconds": 0.3}}
    output, _ = (node.expect(0) for node in [start(*settings, env=n, faults=planted) for n in node_environments(2)])
    assert output.count("steadily slower") == 1 and "Rank 3 on node 1 (" in output
    assert "3 on node 1" in trainer("status", "run")


def test_keeping_the_gathered_weights_saves_collectives_and_changes_no_number(start, train):
    settings = [*FIVE_LAYERS, "train.max_steps=6", "train.global_batch_size=24", "train.profile_steps=[2,4]"]
    train("run.dir=alone", *settings)
    pass_through(start, ["tp=1", "keep_gathered=true"], *settings)
    keeping = [*settings, "parallel.procs_per_node=4", "parallel.keep_gathered=true", "parallel.tp=2"]
    start(*keeping, faults={"stop_inside": {"step": 6, "after": 2}}).expect(75)
    start(*keeping, "train.precision=fp32", "parallel.replicas=2").expect(0)
    assert_same_curve("run", "alone")

    def gathers(step):
        [trace] = Path(f"run/profiles/step-{step:08d}").iterdir()
        names = [event["name"] for event in json.loads(gzip.decompress(trace.read_bytes()))["traceEvents"]]
        return sum(name.startswith("c10d::") and "allgather" in name for name in names)

    assert (gathers(2), gathers(4)) == (3 * (7 + 6), 7)  # The root, and twice the embedding and five blocks.
