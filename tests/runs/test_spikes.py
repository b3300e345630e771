"""Spikes and their absence, on real text."""

import argparse
import shutil
from pathlib import Path

import numpy as np
import pytest

from entrypoint.cli import main
from tests.support.command import Started
from tests.support.in_process import job_for, train_here
from tests.support.small import metrics
from tests.support.stages import stages
from trainer.data.corpus import Corpus
from trainer.data.local_copies import PYDOC, make_local_copies
from trainer.runs.folder import RunFolder

pytestmark = pytest.mark.slow
SMALL = ["model.overrides={hidden_size: 64, intermediate_size: 128, num_hidden_layers: 2}", "data.seq_len=64"]
SMALL += ["data.path=prose", "data.val_fraction=0.03", "eval.every_steps=0", "log.tensorboard_dir=null"]


@pytest.fixture(autouse=True)
def _prose():
    shutil.copytree(make_local_copies(job_for("tiny").config)[PYDOC], "prose")


def test_a_run_that_meets_garbage_rolls_back_through_a_kill_and_ends_as_well_as_a_clean_one(forked):
    settings = [*SMALL, "train.max_steps=380", "train.micro_batch_size=16", "checkpoint.every_steps=50"]
    settings += ["train.on_spike=rollback"]
    train_here("tiny", *settings, "run.dir=clean")
    order, tokens = Corpus(job_for("tiny", *settings).config, 258).order, np.memmap("prose/tokens.bin", "<u2")
    for _, sample in map(order.__getitem__, range(16 * 160, 16 * 175)):  # What steps 161 to 175 read.
        tokens[64 * sample + 1 : 64 * sample + 64] = np.random.default_rng(sample).integers(0, 256, 63)
    tokens.flush()
    arguments = ["--config=tiny", *settings, "run.dir=run", "parallel.device=cpu"]
    output = Started(arguments, faults={"crash_once_in_a_rollback": {}}).expect(0)
    assert "spiked at step 161" in output and "died during building the model" in output
    assert {event["to_step"] for event in RunFolder("run").events() if event["event"] == "rollback"} == {150}
    assert max(record["loss"] for record in metrics()[150:]) < 3 and len(metrics()) == 380
    ours, clean = (metrics(run)[-1]["val_loss"] for run in ("run", "clean"))
    print(f"Held-out loss {ours:.4f}, and {clean:.4f} with no garbage.")
    assert ours == pytest.approx(clean, rel=0.02)


@pytest.mark.parametrize(
    ("batch_size", "warm_up", "change"),
    [
        (1, 50, {"train.global_batch_size": 4}),
        (2, 0, {"data.path": ["prose", "code"], "data.weights": [1, 9]}),
        (16, 20, {"train.global_batch_size": 1}),
        (4, 20, {"data.seq_len": 256, "model.overrides.rope_theta": 100}),
        (8, 10, {"optim.lr": 6e-3, "optim.warmup_steps": 10}),
    ],
)
def test_a_healthy_run_raises_no_alarm(batch_size, warm_up, change):
    assert main(["prepare", argparse.__file__, "--tokenizer=bytes", "--out=code"]) == 0
    sizes = [f"train.global_batch_size={batch_size}", f"train.micro_batch_size={min(batch_size, 16)}"]
    change = {
        "after_step": 100,
        "train.micro_batch_size": 1 if "train.global_batch_size" in change else batch_size,
    } | change
    train_here(
        "tiny", *SMALL, *sizes, f"optim.warmup_steps={warm_up}", "run.dir=run", "train.on_spike=stop", stages(change)
    )
    assert len(metrics()) == 200 and "spike" not in Path("run/events.jsonl").read_text()
