"""A stop in a step that is far longer than any grace period."""

import collections
import signal
from pathlib import Path

import pytest
import torch

from tests.support.command import STOPPING, reached, release
from tests.support.small import assert_same_curve, learnable_tokens, saved_steps, stored_tensors, write_tokens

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


def begun_by(rank, step):
    path = Path(f"micro-batches-{rank}")
    return path.read_text().split().count(str(step)) if path.exists() else 0


def evaluated_by(rank):
    return len(Path(f"evaluated-{rank}").read_text())


def stop_and_release(job):
    job.process.send_signal(signal.SIGTERM)
    job.wait_for(STOPPING)
    release()
    job.expect(75)


KEEPING_WEIGHTS = ["parallel.procs_per_node=2", "parallel.keep_gathered=true"]
TWO_PIPELINES = ["parallel.procs_per_node=4", "parallel.pp=2"]
TWENTY_EACH = ["train.global_batch_size=40", "train.micro_batch_size=1", "train.max_steps=3"]


@pytest.mark.parametrize("layout", [KEEPING_WEIGHTS, TWO_PIPELINES], ids=["keep_gathered", "pipeline"])
def test_a_shard_that_is_far_behind_stops_where_it_is_if_the_weights_are_gathered_once(start, layout):
    """Rank 0 is held in its 15th micro-batch, and rank 1 in its 3rd. In a pipeline, both have the first stage."""
    start(*TWENTY_EACH, *layout, "run.dir=whole").expect(0)
    held = {"wait_inside_each": {"step": 2, "after": [15, 3], "folder": "."}, "record_micro_batches": {"folder": "."}}
    job = start(*TWENTY_EACH, *layout, faults=held)
    stop_and_release(job.wait_for(lambda: (begun_by(0, step=2), begun_by(1, step=2)) == (15, 3)))
    assert begun_by(1, step=2) in (3, 4)  # A pipeline's next stage may have begun to receive one more.
    assert saved_steps() == [1]

    start(*TWENTY_EACH, *layout).expect(0)
    assert_same_curve("run", "whole", tolerance=0)


@pytest.mark.parametrize("layout", [KEEPING_WEIGHTS, TWO_PIPELINES], ids=["keep_gathered", "pipeline"])
def test_a_shard_catches_up_with_one_that_has_begun_to_sum_the_gradients(start, layout):
    held = {"record_micro_batches": {"folder": "."}, "wait_inside": {"step": 2, "after": 3, "folder": ".", "rank": 1}}
    job = start(*TWENTY_EACH, *layout, faults=held)
    stop_and_release(job.wait_for(lambda: reached(2)() and begun_by(0, step=2) == 20))
    assert (begun_by(1, step=2), saved_steps()) == (20, [2])


@pytest.mark.parametrize("layout", [KEEPING_WEIGHTS, TWO_PIPELINES], ids=["keep_gathered", "pipeline"])
def test_a_shard_that_is_far_behind_in_an_evaluation_stops_where_it_is(start, layout, tmp_path):
    held_out = write_tokens(tmp_path / "held-out", learnable_tokens(16 * 200, seed=2))
    settings = [*layout, f"data.val_path={held_out}", "train.micro_batch_size=1", "eval.every_steps=2"]
    job = start(*settings, faults={"wait_in_evaluation": {"after": 3, "folder": ".", "rank": 1}})
    stop_and_release(job.wait_for(lambda: reached(0)() and evaluated_by(0) > 10))
    assert evaluated_by(1) in (3, 4)
    assert saved_steps() == [2]


def test_no_shard_begins_a_parcel_from_s3_that_a_slow_one_would_have_to_reach(start, s3, tmp_path):
    """Rank 1 is held early in the third parcel. By then the readers are ahead, so the data holds no rank back."""
    held_out = write_tokens(tmp_path / "held-out", learnable_tokens(16 * 100, seed=2))
    for suffix in ("bin", "idx"):
        s3.put(f"held-out.{suffix}", Path(f"{held_out}.{suffix}").read_bytes())
    settings = [*KEEPING_WEIGHTS, f"data.val_path={s3.url}/held-out", "train.micro_batch_size=1", "eval.every_steps=2"]
    planted = {"small_parcels": {"samples": 8}, "slow_rank": {"rank": 1, "seconds": 0.02}}
    planted |= {"wait_in_evaluation": {"after": 18, "folder": ".", "rank": 1}}
    job = start(*settings, faults=planted).wait_for(lambda: reached(0)() and evaluated_by(0) >= 24)
    stop_and_release(job)
    assert (evaluated_by(0), evaluated_by(1), saved_steps()) == (24, 18, [2])
