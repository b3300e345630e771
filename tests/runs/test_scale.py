"""What several nodes ask of S3, of the hub and of each other's patience."""

import collections
import os
import shutil
import signal
import time
from pathlib import Path

import psutil
import pytest

from tests.support import fork_server
from tests.support.command import node_environments, wait_until
from tests.support.hub import COMMIT, serving_model
from tests.support.small import assert_same_curve, learnable_tokens, metrics, trained_steps, write_tokens
from trainer.checkpoint.locate import find_checkpoint
from trainer.tools.export import export

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("forked")]


def on_two_nodes(start, *settings, each=lambda node: [], env=None, **options):
    places = node_environments(2)
    return [start(*settings, *each(node), env=places[node] | (env or {}), **options) for node in range(2)]


def test_a_resume_reads_a_ranks_file_in_few_requests_and_the_index_on_one_rank(start, s3, unbroken):
    settings = [
        f"checkpoint.dir={s3.url}/run",
        "parallel.procs_per_node=4",
        "parallel.tp=2",
        "checkpoint.every_steps=0",
    ]
    start(*settings, "train.stop_after_steps=11").expect(0)
    s3.requests.clear()
    start(*settings).expect(0)
    reads = collections.Counter(path.rpartition("/")[2] for _, path in s3.requests if "step-00000011/" in path)
    # Once to verify and once for each kind of tensor. Rank 0's file also holds the norms of rank 1.
    assert (reads["__0_0.distcp"], reads["__1_0.distcp"], reads[".metadata"]) == (7, 4, 2)
    assert_same_curve("run", unbroken)


def test_the_hub_is_asked_once_for_one_revision_and_a_resume_needs_neither_hub_nor_cache(start, unbroken):
    export(find_checkpoint(str(unbroken)), Path("model"), tokenizer_files={})
    settings, asked = ["model.init_from=owner/model", "train.stop_after_steps=1"], []
    unforked = {fork_server.ADDRESS: ""}  # The hub's library reads its variables as it is imported.
    with serving_model(Path("model"), asked) as hub:
        for node in on_two_nodes(start, *settings, each=lambda node: [f"data.cache=cache-{node}"], env=hub | unforked):
            node.expect(0)
    assert [path for path in asked if path.startswith("/api/")] == [f"/api/models/owner/model/revision/{COMMIT}"]
    assert {path for path in asked if "safetensors" in path} == {f"/owner/model/resolve/{COMMIT}/model.safetensors"}
    assert len(list(Path().glob(f"cache-*/hub/*/snapshots/{COMMIT}/model.safetensors"))) == 2
    assert trained_steps()[0]["loss"] < metrics(unbroken)[0]["loss"] - 0.5
    for folder in ("cache-0", "cache-1"):
        shutil.rmtree(folder)
    assert "after step 1" in start(*settings).expect(0)


def test_a_node_that_waits_for_anothers_fetch_is_not_taken_for_hung(start, s3, small_config, unbroken):
    for path in Path(small_config).parent.glob("train.*"):
        s3.put(f"data/{path.name}", path.read_bytes())
    settings = [f"data.path={s3.url}/data", "data.fetch=copy", "run.compile_timeout_s=10", "train.stop_after_steps=2"]
    slow = {"slow_fetch": {"rank": 1, "seconds": 13}}
    for node in on_two_nodes(start, *settings, each=lambda node: [f"data.cache=cache-{node}"], faults=slow):
        node.expect(0)
    assert_same_curve("run", unbroken, steps=2)


def test_a_node_with_other_tokens_is_refused(start):
    tokens = learnable_tokens(200_000, seed=0)
    write_tokens("0/a", tokens)
    tokens[2000] ^= 1
    write_tokens("1/a", tokens % 67)
    for node in on_two_nodes(start, "parallel.procs_per_node=2", each=lambda node: [f"data.path={node}"]):
        assert "does not hold the same tokens on every node" in node.expect(2)


@pytest.mark.parametrize("then", ["replaced", "stopped"])
def test_a_node_that_is_lost_just_after_the_meeting_is_not_waited_for(start, unbroken, then):
    places, settings = node_environments(2), ["run.max_restarts=1", "train.stop_after_steps=1"]
    never_joins = Path("site/sitecustomize.py")
    never_joins.parent.mkdir()
    never_joins.write_text("import sys, time\nif 'trainer.torchrun' in sys.orig_argv:\n    time.sleep(600)\n")
    first = start(*settings, env=places[0])
    command = [str(part) for part in first.process.args]
    lost = psutil.Popen(command, env=os.environ | places[1] | {"PYTHONPATH": str(never_joins.parent.absolute())})
    wait_until(lost.children)
    time.sleep(0.5)
    processes = [lost, *lost.children()]
    try:
        if then == "stopped":  # Node 1 stays, and says nothing.
            first.process.send_signal(signal.SIGTERM)
            first.expect(75, timeout=60)
            assert lost.wait(60) == 75
    finally:
        for process in filter(psutil.Process.is_running, processes):
            process.kill()
    if then == "replaced":
        start(*settings, env=places[1]).expect(0, timeout=120)
        assert "Node 1 has failed, or is gone" in first.expect(0)
        assert_same_curve("run", unbroken, steps=1)
