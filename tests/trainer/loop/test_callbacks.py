"""`train.callbacks`: Lightning callbacks in a run."""

import json
import shutil
import sys
from pathlib import Path

import pytest

from entrypoint.cli import main
from tests.support.command import ROOT
from tests.support.small import metrics
from trainer.errors import InputError

pytestmark = pytest.mark.versions

MODULE = "tests.support.callbacks"
DIARY = f"train.callbacks=[{MODULE}.Diary]"


def with_arguments(class_path, **arguments):
    return f"train.callbacks={json.dumps([{'class_path': class_path, 'init_args': arguments}])}"


def diary(name="diary", rank=0):
    return [json.loads(line) for line in Path(f"{name}-{rank}.jsonl").read_text().splitlines()]


def saved_steps():
    return sorted(int(folder.name.removeprefix("step-")) for folder in Path("run/checkpoints").glob("step-*"))


def test_a_callback_sees_the_runs_step_and_metrics_and_keeps_its_state_across_a_resume(train):
    train(DIARY, "train.max_steps=6", "train.stop_after_steps=4")
    train(DIARY, "train.max_steps=6")
    assert [line["global_step"] for line in diary()] == [1, 2, 3, 4, 5, 6]
    assert [line["scaled_count"] for line in diary()] == [1, 2, 3, 4, 5, 6]
    for name in ("step", "loss", "grad_norm", "lr"):
        assert [line[name] for line in diary()] == [record[name] for record in metrics()]
    assert diary()[-1]["val_loss"] == metrics()[-1]["val_loss"]


def test_a_callback_changes_no_loss(train):
    train("run.dir=plain", "train.max_steps=3")
    train(DIARY, "train.max_steps=3")
    assert [record["loss"] for record in metrics()] == [record["loss"] for record in metrics("plain")]


def test_arguments_are_numbers_unless_the_callback_declares_text(train):
    train(
        f"train.callbacks=[{{class_path: {MODULE}.Diary, init_args: {{name: 007, scale: 5e-1}}}}]", "train.max_steps=2"
    )
    assert [line["scaled_count"] for line in diary("007")] == [0.5, 1.0]


def test_early_stopping_ends_the_run_with_a_checkpoint_and_counts_across_a_resume(train):
    """No evaluation improves by `min_delta`, so the third ends the run."""
    early = with_arguments("pytorch_lightning.callbacks.EarlyStopping", monitor="val_loss", patience=2, min_delta=100)
    assert train(early, "eval.every_steps=2", "train.stop_after_steps=4") == 0
    assert train(early, "eval.every_steps=2") == 0
    assert metrics()[-1]["step"] == 6
    assert saved_steps()[-1] == 6


@pytest.mark.slow
def test_a_stop_on_one_rank_ends_all_ranks_after_that_step(start, forked):
    stop = with_arguments(f"{MODULE}.StopOnOneRank", rank=1, step=3)
    output = start(stop, "parallel.procs_per_node=2", "log.every_steps=10", env={"PYTHONPATH": str(ROOT)}).expect(0)
    assert "A callback has asked to stop after step 3." in output
    assert "Stopped after step 3." in output
    manifest = json.loads(Path("run/checkpoints/step-00000003/manifest.json").read_text())
    assert manifest["updates"] == 3


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("train.callbacks=no_such_module.Callback", "cannot be imported.*PYTHONPATH"),
        ("train.callbacks=os.system", "no subclass of pytorch_lightning.Callback"),
        ("train.callbacks=[{_target_: a.B}]", "Entry 1 of train.callbacks.*class_path"),
        ("train.callbacks=pytorch_lightning.callbacks.ModelCheckpoint", "the trainer itself saves"),
        ("train.callbacks=pytorch_lightning.callbacks.LearningRateMonitor", "Lightning cannot run.*no logger"),
        (f"train.callbacks={MODULE}.LogsGradients", "never calls its on_before_optimizer_step"),
        (f"train.callbacks={MODULE}.KeepsAPath", "state_dict of KeepsAPath"),
        (with_arguments(f"{MODULE}.Diary", nmae="x"), "cannot be made.*nmae"),
    ],
)
def test_a_callback_that_cannot_work_is_refused_before_the_first_step(train, setting, message):
    with pytest.raises(InputError, match=message):
        train(setting)
    assert not Path("run/checkpoints/step-00000001").exists()


def test_no_code_is_imported_because_a_checkpoint_names_it(train, monkeypatch, capsys):
    Path("strangers.py").write_text(f"open('imported', 'w').close()\nfrom {MODULE} import Diary\n")
    monkeypatch.syspath_prepend(Path.cwd())
    train("train.callbacks=strangers.Diary", "train.stop_after_steps=2")
    Path("imported").unlink()
    monkeypatch.delitem(sys.modules, "strangers")
    shutil.copytree("run/checkpoints/step-00000002", "theirs")

    train("train.stop_after_steps=1")
    train("run.dir=branch", "checkpoint.resume=theirs", "train.stop_after_steps=1")
    train("run.dir=fresh", "model.init_from=theirs", "train.stop_after_steps=1")
    assert main(["eval", "theirs"]) == 0
    assert main(["train", "--config=theirs/config.yaml"]) == 2
    assert "names code to import: strangers.Diary" in capsys.readouterr().err
    assert main(["plan", "--config=theirs/config.yaml", "train.callbacks=[]"]) == 0
    assert not Path("imported").exists()
