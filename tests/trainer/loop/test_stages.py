"""Stages and branches, on one rank."""

import contextlib
import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from transformers import AutoConfig

from entrypoint.cli import main
from tests.support import faults
from tests.support.command import ROOT
from tests.support.in_process import QuietLink
from tests.support.peer import one_process
from tests.support.small import assert_same_curve, learnable_tokens, metrics, saved_steps, write_tokens
from tests.support.stages import assert_follows_a_loop_by_hand, staged_run, stages
from trainer.checkpoint.manifest import Manifest
from trainer.errors import InputError, Status
from trainer.storage.folder import open_folder


@pytest.fixture
def read(monkeypatch):
    """The samples that the runs of a test read, in order."""
    samples = []
    faults.before_step(
        lambda *call: samples.extend(map(tuple, call[2].tokens.flatten(0, 1).tolist())), monkeypatch.setattr
    )
    return samples


def test_three_stages_follow_transformers_wherever_the_run_is_killed_or_stopped(train, monkeypatch, tmp_path, capsys):
    settings = staged_run(tmp_path)
    peer, batches = one_process(train, monkeypatch, *settings)
    link, kills, stops = QuietLink(), [4, 5, 6, 8, 9, 10], [5, 9]

    def interrupt(step, module, _batch):
        if kills[:1] == [step]:
            faults.wait_for_the_save()
            raise ZeroDivisionError(kills.pop(0))
        link.stop_requested = stops[:1] == [step] and bool(stops.pop(0))

    faults.before_step(interrupt, monkeypatch.setattr)
    while kills:
        link.stop_requested = False
        with contextlib.suppress(ZeroDivisionError):
            assert train(*settings, link=link) == Status.STOPPED
    assert train(*settings) == Status.DONE and not stops
    assert_same_curve("run", "alone", tolerance=0)
    assert_follows_a_loop_by_hand(peer, batches)

    assert main(["export", "run", "--out=model"]) == 0
    exported = json.loads(Path("model/config.json").read_text())
    assert (exported["rope_theta"], exported["rope_scaling"]["factor"]) == (500, 2) and AutoConfig.from_pretrained(
        "model"
    )
    capsys.readouterr()
    assert main(["eval", "run", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["val_loss"] == pytest.approx(metrics()[-1]["val_loss"], abs=1e-5)


def test_a_branch_with_another_mix_reads_nothing_twice(train, read, capsys):
    web, code, new = (write_tokens(name, learnable_tokens(16 * 99 + 1, at)) for at, name in enumerate("abc"))
    train(f"data.path=[{web}, {code}]", "train.stop_after_steps=6")
    branch = ["run.dir=branch", "checkpoint.resume=run/checkpoints/step-00000006", "data.weights=[1, 2, 3]"]
    train(*branch, f"data.path=[{new}, {code}, {web}]", "data.names=[new, code, web]")
    assert len(set(read)) == len(read) == 96
    output = capsys.readouterr().out
    assert "web goes on after 384 tokens" in output and "new is read from its start" in output


def test_an_anneal_begins_at_the_rate_that_the_parent_had_reached(train, unbroken, capsys):
    branch = [f"checkpoint.resume={unbroken}/checkpoints/step-00000004", "train.max_steps=8"]
    anneal = stages({"after_step": 4, "optim.schedule": "linear", "optim.min_lr": 0})
    expected = [metrics(unbroken)[3]["lr"] * left / 4 for left in (3, 2, 1, 0)]
    assert main(["plan", "--json", f"--config={unbroken}/config.yaml", "run.dir=run", *branch, anneal]) == 0
    [planned] = json.loads(capsys.readouterr().out)["stages"]
    assert planned["lr"] == pytest.approx({"first": expected[0], "peak": expected[0], "last": 0})
    assert planned["tokens"] == 4 * 8 * 16 and list(planned["passes"].values()) == [pytest.approx(32 / 70)]
    train(*branch, anneal, "train.stop_after_steps=1")
    train(*branch, anneal)
    assert [record["lr"] for record in metrics()[4:]] == pytest.approx(expected)
    assert "jumps" not in capsys.readouterr().err


@pytest.mark.parametrize(
    ("change", "warning"),
    [
        ("optim.schedule=linear optim.min_lr=0 train.max_steps=6", r"The rate jumps from 0.00895 to 0.00333"),
        ("optim.warmup_steps=2", "optim.warmup_steps gives no warm-up"),
    ],
)
def test_a_resume_is_told_what_its_schedule_will_not_do(train, capsys, change, warning):
    train("train.stop_after_steps=4")
    train("train.stop_after_steps=1", *change.split())
    errors = capsys.readouterr().err
    assert warning in errors and "stages=[{after_step: 4" in errors


def test_a_source_keeps_its_name_through_a_pause_and_may_get_a_new_one(small_config, capsys):
    web, code = (write_tokens(name, learnable_tokens(999, at)) for at, name in enumerate("ab"))
    changes = [{"data.path": web}, {"data.path": [web, code]}, {"data.names": ["best", "code"]}]
    setting = stages(*({"after_step": 2 * at, **each} for at, each in enumerate(changes, 1)))
    first = [f"--config={small_config}", f"data.path=[{web}, {code}]", "data.names=[web, code]"]
    assert main(["plan", "--json", *first, setting]) == 0
    names = [list(stage["passes"]) for stage in json.loads(capsys.readouterr().out)["stages"]]
    assert names == [["web", "code"], ["web"], ["web", "code"], ["best", "code"]]


def test_only_stages_that_have_not_begun_may_change(train):
    first = {"after_step": 2, "train.global_batch_size": 4}
    train(stages(first, {"after_step": 6, "optim.lr": 0.5}), "train.stop_after_steps=4")
    for entries in ([], [first | {"train.global_batch_size": 2}], [first, {"after_step": 3, "optim.lr": 0.1}]):
        with pytest.raises(InputError, match="A stage that has begun cannot change"):
            train(stages(*entries))
    train(stages(first, {"after_step": 4, "optim.lr": 0.02, "optim.warmup_steps": 2, "optim.schedule": "constant"}))
    assert [record["lr"] for record in metrics()[4:]] == [0.01] + [0.02] * 7


@pytest.mark.parametrize("steps", [2, 3])
def test_a_stage_that_is_over_needs_neither_its_data_nor_a_layout(train, small_config, steps):
    old, new = (write_tokens(f"{name}/tokens", learnable_tokens(999, at)) for at, name in enumerate(("old", "new")))
    settings = [f"data.path={old}", stages({"after_step": 2, "data.path": new, "train.global_batch_size": 6})]
    train(*settings, f"train.stop_after_steps={steps}")
    shutil.rmtree("old")
    assert main(["doctor", f"--config={small_config}", "run.dir=run", *settings, "parallel.procs_per_node=3"]) == 0
    assert train(*settings) == Status.DONE and saved_steps()[-1] == 12


def test_every_length_holds_out_the_same_tokens(train, read):
    path = write_tokens("counting", range(67))
    settings = [f"data.path={path}", "data.val_path=", "data.val_fraction=0.3", "data.seq_len=12", "train.max_steps=4"]
    train(*settings, stages({"after_step": 1, "data.seq_len": 2}))
    assert max(map(max, read)) == 35  # Three of five samples. By itself, the shorter length would go on to 45.


def test_a_run_of_format_1_takes_on_a_stage(train, read):
    fixture = ROOT / "tests/fixtures/format-1"
    model = [f"model.config={fixture}", f"data.path={fixture / 'tokens'}", "data.val_path="]
    train(*model, "run.dir=first", "train.stop_after_steps=5")
    shutil.copytree(fixture / "run", "run")
    mix = [write_tokens("more", learnable_tokens(999, 9)), str(fixture / "tokens")]
    train(*model, stages({"after_step": 6, "data.path": mix, "data.weights": [23, 1]}), "train.stop_after_steps=7")
    assert len(set(read)) == len(read) == 96
    assert [each["loss"] for each in metrics()[:6]] == pytest.approx(
        [each["loss"] for each in metrics(fixture / "unbroken")[:6]], abs=1e-5
    )
    versions = [
        json.loads(Path(f"run/checkpoints/step-{n:08d}/manifest.json").read_text())["format_version"] for n in (6, 12)
    ]
    assert versions == [3, 3]


@pytest.mark.parametrize("other_is_there", [True, False])
def test_a_branch_of_format_1_that_drops_a_source_reads_nothing_twice(train, read, other_is_there):
    kept, other = (write_tokens(f"{name}/tokens", learnable_tokens(16 * 99 + 1, at)) for at, name in enumerate("ab"))
    train(f"data.path=[{other}, {kept}]", "train.stop_after_steps=4")
    folder = open_folder("run/checkpoints/step-00000004")
    replace(Manifest.read(folder), segments=[], format_version=1).write(folder)
    if not other_is_there:
        shutil.rmtree("b")
    train("run.dir=branch", f"checkpoint.resume={folder}", f"data.path={kept}")
    assert len(set(read)) == len(read) == 96
