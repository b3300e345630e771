"""Whole runs on several ranks, through the installed command, against one process."""

import json
import os
import pty
import re
import subprocess
from pathlib import Path

import pytest
import torch
from torch.distributed.checkpoint import FileSystemReader

from tests.support import faults
from tests.support.command import BIN, TRAINER, Started, node_environments, with_hooks
from tests.support.peer import assert_follows_transformers, one_process
from tests.support.small import assert_same_curve, metrics, stored_tensors
from tests.support.sockets import watched

pytestmark = pytest.mark.slow
LAST = "checkpoints/step-00000012"


def assert_close_state(run, reference):
    ours = stored_tensors(f"{run}/{LAST}")
    for name, values in stored_tensors(f"{reference}/{LAST}").items():
        assert (ours[name] - values).norm() <= 1e-3 * values.norm(), name


@pytest.mark.parametrize(
    "settings",
    [
        "parallel.procs_per_node=2 train.micro_batch_size=4",
        "parallel.procs_per_node=2 parallel.tp=2 train.recompute=selective",
        "parallel.procs_per_node=4 parallel.tp=2 train.micro_batch_size=1 train.recompute=full",
        "parallel.procs_per_node=8 train.micro_batch_size=1",
        "parallel.procs_per_node=16 parallel.tp=2 train.micro_batch_size=1",
    ],
)
def test_every_layout_follows_one_process(start, unbroken, settings, forked):
    output = start(
        *settings.split(),
        "checkpoint.grace_s=600",
        faults={"record_timeouts": {}, "record_connections": {}, "record_scans": {}},
    ).expect(0)
    assert Path("scans").read_text().split() == ["0", "0"]  # The training source and the held-out one.
    if "=16" in settings:  # A full mesh of the default group and the two on the host would be 45 for each rank.
        assert int(Path("connections-11").read_text()) < 30
    assert json.loads(Path("timeouts-1").read_text()) == [7260, 7260]  # run.compile_timeout_s, and a minute.
    assert_same_curve("run", unbroken)
    assert_close_state("run", unbroken)
    assert [record["step"] for record in metrics() if "val_loss" in record] == [5, 10, 12]
    lines = output.splitlines()
    assert sum(bool(re.match(r"step=\d+ loss=\S+ grad_norm=\S+ lr=\S+ tokens=\d+ ", line)) for line in lines) == 12
    ours = r"step=|Saved |Finished |The run takes |warning: (The data in|run.dir) |[\d,]+ parameters in "
    assert [line for line in lines if not re.match(ours, line)] == []


def test_tied_embeddings_and_a_nan_on_one_rank(start, train, monkeypatch, forked):
    tied = "model.overrides.tie_word_embeddings=true"
    faults.nan_loss([3], patch=monkeypatch.setattr)
    train("run.dir=alone", tied)
    poison = {"nan_loss": {"steps": [3], "rank": 3}}
    output = start(tied, "parallel.procs_per_node=4", "parallel.tp=2", faults=poison).expect(0)
    assert output.count("Step 3 was skipped") == 1
    assert_same_curve("run", "alone")
    assert_close_state("run", "alone")


def test_an_unknown_device_clips_and_skips_as_transformers_also_across_a_resume(start, train, monkeypatch, forked):
    peer, batches = one_process(train, monkeypatch)
    planted = {"as_an_unknown_device": {}, "nan_activations": {"steps": [3], "rank": 3}}
    for _ in range(2):
        start("parallel.procs_per_node=4", "parallel.tp=2", "train.stop_after_steps=6", faults=planted).expect(0)
    assert_follows_transformers(peer, batches, steps=12, skipped=[3])


def test_replicas_follow_one_process_and_their_checkpoints_hold_one_copy_for_any_layout(start, unbroken, forked):
    four = ["parallel.procs_per_node=4", "train.micro_batch_size=1", "checkpoint.keep=null"]
    stop = {"stop_inside": {"step": 4, "after": 1}}
    assert "dp 4 in 2 replicas" in start(*four, "parallel.replicas=2", faults=stop).expect(75)
    start(*four, "parallel.replicas=2", "parallel.tp=2", "train.stop_after_steps=3").expect(0)
    start(*four, "parallel.replicas=4", "train.stop_after_steps=3").expect(0)
    start("parallel.procs_per_node=2").expect(0)
    assert_same_curve("run", unbroken)
    assert_close_state("run", unbroken)
    sizes = [path.stat().st_size for path in Path("run/checkpoints/step-00000009").glob("*.distcp")]
    assert len(sizes) == 4 and max(sizes) < 1.1 * min(sizes)
    index = FileSystemReader("run/checkpoints/step-00000009").read_metadata()
    assert sum(place.length for place in index.storage_data.values()) == pytest.approx(sum(sizes), abs=100)
    for entry in index.state_dict_metadata.values():
        assert sum(chunk.sizes.numel() for chunk in entry.chunks) == entry.size.numel()


def test_unequal_token_counts_are_weighed_as_in_one_batch(start, forked):
    counts = {"count_only": {"tokens_by_sample": [1, 1, 15, 15, 16, 3, 0, 9]}}
    short = ["train.max_steps=3"]
    whole = start(*short, "run.dir=whole", "train.micro_batch_size=8", faults=counts)
    start(*short, "parallel.procs_per_node=2", faults=counts).expect(0)
    whole.expect(0)
    assert_same_curve("run", "whole")


def test_a_run_moves_through_layouts(start, train, unbroken, forked):
    for layout in ("parallel.procs_per_node=2", "parallel.procs_per_node=4", "parallel.procs_per_node=2 parallel.tp=2"):
        output = start(*layout.split(), "train.stop_after_steps=3").expect(0)
    assert "parallel.tp changed: 1 -> 2" in output
    train()
    assert_same_curve("run", unbroken)
    assert_close_state("run", unbroken)


def test_a_sharded_bf16_run_ends_bit_for_bit_alike_however_it_was_saved_and_resumed(start, forked):
    sharded = ["parallel.procs_per_node=2", "train.precision=bf16"]
    start(*sharded, "run.dir=whole", "checkpoint.every_steps=0").expect(0)
    start(*sharded, "checkpoint.every_steps=1", "train.stop_after_steps=5").expect(0)
    start(*sharded, "checkpoint.every_steps=1").expect(0)
    assert_same_curve("run", "whole", tolerance=0)
    ours = stored_tensors(f"run/{LAST}")
    assert all(torch.equal(ours[name], values) for name, values in stored_tensors(f"whole/{LAST}").items())


def test_the_entrypoint_is_a_rank_under_the_users_own_torchrun(small_config, unbroken):
    torchrun = [BIN / "torchrun", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2", "--no-python"]
    arguments = [TRAINER, "--config", small_config, "run.dir=run"]
    assert Started(arguments, program=torchrun).expect(0).count("step=12 ") == 1
    assert_same_curve("run", unbroken)


def test_nodes_that_share_no_checkpoint_folder_are_told_at_the_start(start, forked):
    token = {"TRAINER_JOB_TOKEN": "a secret"}  # Without it they would not even meet, as test_meeting.py shows.
    nodes = [
        start(f"run.dir=disk-{node['NODE_RANK']}", "run.max_restarts=3", env=node | token)
        for node in node_environments(2)
    ]
    for node in nodes:
        output = node.expect(2)
        assert "do not share that folder" in output and "step=" not in output and "Restarting" not in output


def test_nodes_with_different_settings_are_refused(start):
    nodes = [start(f"optim.lr=0.{node['NODE_RANK']}1", env=node) for node in node_environments(2)]
    assert all("optim.lr is 0.01 on node 0, but 0.11 on node 1" in node.expect(2) for node in nodes)


def test_precompile_fills_the_cache_that_training_then_uses(start, unbroken):
    assert "Precompiled into" in watched(start("mode=precompile", "data.path=", "train.recompute=selective")).expect(0)
    assert not Path("run").exists()
    compiled = set(Path("compile-cache").rglob("*.so"))
    output = start("train.compile=true", "train.recompute=selective").expect(0)
    assert "fits this run" in output and "after the warm-up" not in output
    assert compiled and set(Path("compile-cache").rglob("*.so")) == compiled
    assert_same_curve("run", unbroken)


def test_a_terminal_gets_a_progress_bar(small_config, forked):
    ours, theirs = pty.openpty()
    command = [TRAINER, "--config", small_config, "run.dir=run"]
    terminal = with_hooks(os.environ | {"TERM": "xterm", "COLUMNS": "120"})
    with subprocess.Popen(command, stdout=theirs, env=terminal) as process:
        os.close(theirs)
        shown = b""
        while b"Finished" not in shown:
            shown += os.read(ours, 2**16)
    os.close(ours)
    assert process.returncode == 0
    assert b"12/12" in shown and b"tokens/s" in shown and b" left" in shown and b"step=3 " not in shown
    assert json.loads(Path("run/metrics.jsonl").read_text().splitlines()[-1])["step"] == 12
