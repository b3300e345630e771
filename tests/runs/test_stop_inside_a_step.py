"""A stop in a step that is far longer than any grace period."""

import collections
import signal
from pathlib import Path

import pytest
import torch

from tests.support.command import STOPPING, reached, release
from tests.support.small import assert_same_curve, saved_steps, stored_tensors

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("forked")]
LONG_STEPS = [
    "train.global_batch_size=1000",
    "train.micro_batch_size=1",
    "train.max_steps=3",
    "model.overrides.num_hidden_layers=1",
]


def micro_batches_of(step):
    """How many each rank has begun since this was last asked."""
    counts = []
    for path in Path().glob("micro-batches-*"):
        counts.append(collections.Counter(path.read_text().split())[str(step)])
        path.unlink()
    return counts


def test_with_1000_micro_batches_a_stop_waits_for_few_and_the_resume_is_exact(start, tmp_path):
    start(*LONG_STEPS, "run.dir=whole").expect(0)
    counted = {"record_micro_batches": {"folder": str(tmp_path)}}

    # Under torchrun, the rank gets the signal during the 400th micro-batch.
    output = start(*LONG_STEPS, faults=counted | {"stop_inside": {"step": 2, "after": 400}}).expect(75)
    assert micro_batches_of(2) == [400]
    assert saved_steps() == [1] and "Dropped the unfinished step 2" in output

    # Ray resumes from there, and its driver gets the signal.
    held = {"wait_inside": {"step": 3, "after": 7, "folder": str(tmp_path)}}
    job = start(*LONG_STEPS, "mode=ray", faults=counted | held).wait_for(reached(3))
    job.process.send_signal(signal.SIGTERM)
    job.wait_for(STOPPING)
    release()
    job.expect(75)
    assert micro_batches_of(3) == [7] and saved_steps() == [1, 2]

    start(*LONG_STEPS).expect(0)
    assert_same_curve("run", "whole", tolerance=0)
    ours, unbroken = (stored_tensors(f"{run}/checkpoints/step-00000003") for run in ("run", "whole"))
    torch.testing.assert_close(ours, unbroken, rtol=0, atol=0)


def test_sharded_ranks_stop_within_a_micro_batch_of_the_one_that_was_signalled(start, tmp_path):
    settings = ["train.global_batch_size=100", "train.micro_batch_size=1", "parallel.procs_per_node=2"]
    planted = {"record_micro_batches": {"folder": str(tmp_path)}, "stop_inside": {"step": 2, "after": 5, "rank": 1}}
    start(*settings, faults=planted).expect(75)
    assert micro_batches_of(2) in ([5, 5], [6, 6]) and saved_steps() == [1]
