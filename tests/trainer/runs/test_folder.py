"""A run's files: whose they are, and that its records stay whole."""

import json
import os
import shutil
from pathlib import Path

import pytest

from entrypoint.cli import main
from tests.support import faults
from tests.support.small import assert_same_curve, metrics
from trainer.config.schema import Config
from trainer.errors import InputError
from trainer.runs.folder import RunFolder, read_saved_config
from trainer.runs.records import RecordFile
from trainer.storage.folder import open_folder

FIXTURES = Path(__file__).parents[2] / "fixtures"


@pytest.mark.parametrize(
    "harm",
    [
        lambda: shutil.rmtree("run"),
        lambda: Path("run").rename("moved"),
        lambda: Path("run/metrics.jsonl").unlink(),
        lambda: os.truncate("run/metrics.jsonl", 10),
    ],
    ids=["deleted", "moved", "one file deleted", "cut short"],
)
def test_checkpoints_and_the_folder_get_all_records_whatever_happens_to_it(train, unbroken, monkeypatch, harm):
    faults.before_step(lambda step, *_: step == 3 and harm(), monkeypatch.setattr)
    train("checkpoint.dir=store")
    for folder in ("store/step-00000012", "run"):
        assert_same_curve(folder, unbroken, tolerance=0)
        assert RunFolder(folder).events()[0]["event"] == "started" and main(["status", folder, "--out=page"]) == 0
    assert len(metrics("store/step-00000004")) == 4


def test_metrics_that_no_disk_took_are_in_the_checkpoint_and_are_written_later(train, unbroken, monkeypatch, capsys):
    full, write = os.open("/dev/full", os.O_WRONLY), os.pwrite

    def fill_in_steps_2_to_5(step, module, _batch):
        faults.wait_for_the_save()
        monkeypatch.setattr(os, "pwrite", (lambda _, *rest: write(full, *rest)) if 2 <= step <= 5 else write)

    faults.before_step(fill_in_steps_2_to_5, monkeypatch.setattr)
    train()
    assert capsys.readouterr().err.count("metrics.jsonl: No space left") == 1
    assert len(metrics("run/checkpoints/step-00000004")) == 4
    assert_same_curve("run", unbroken, tolerance=0)


@pytest.mark.parametrize("mine", ["a config", "a copy of a run's config", "a run's config with a comment"])
def test_a_users_config_in_the_folder_stays_as_it_is(train, unbroken, mine):
    if mine == "a run's config with a comment":
        train("train.stop_after_steps=1")
        text = Path("run/config.yaml").read_text() + "# My note.\n"
    else:
        text = "model: {config: tiny}\n" if mine == "a config" else (unbroken / "config.yaml").read_text()
    Path("run").mkdir(exist_ok=True)
    Path("run/config.yaml").write_text(text)
    for _ in range(2):
        train("train.stop_after_steps=1")
    assert Path("run/config.yaml").read_text() == text and main(["status", "run"]) == 0
    assert "stop_after_steps: 1" in Path("run/config.resolved.yaml").read_text()


@pytest.mark.parametrize("stages", ["[]", "[{after_step: 3, optim.lr: 0.005}]"])
def test_a_resume_brings_the_runs_own_config_up_to_date(train, stages):
    for steps in (1, 2):
        train(f"stages={stages}", f"train.stop_after_steps={steps}", "log.mlflow_experiment=try #2")
    assert "stop_after_steps: 2" in Path("run/config.yaml").read_text()
    assert not Path("run/config.resolved.yaml").exists()


def begin_in_a_run_that_has(config):
    Path("run").mkdir()
    Path("run/events.jsonl").touch()
    Path("run/config.yaml").write_bytes(config)
    RunFolder("run").begin(Config().updated({"run.dir": "run", "run.seed": 77}), None)
    assert read_saved_config(open_folder("run"))["run"]["seed"] == "77"


@pytest.mark.parametrize(
    "run", ["format-1/run", "format-2/run", "defaults-0.2.0/lora", "format-3/run", "muon-0.3.0/run"]
)
def test_the_config_that_any_release_saved_is_the_trainers_own(run):
    begin_in_a_run_that_has((FIXTURES / run / "config.yaml").read_bytes())
    assert not Path("run/config.resolved.yaml").exists()


@pytest.mark.parametrize(
    "edit",
    [
        lambda _: b"mode: auto\nrun:\n  dir: run\n",
        lambda _: b"",
        lambda _: b"run: [\n",
        lambda _: b"\xff",
        lambda saved: saved.replace(b"\nmodel:", b"\nmodel:  # Mine."),
        lambda saved: saved + b"written: 2024-13-01\n",
        lambda saved: saved.replace(b"\nmodel:", b"\n\nmodel:"),
    ],
    ids=["few keys", "empty", "no YAML", "no text", "a comment", "a bad date", "an empty line"],
)
def test_a_config_that_a_person_put_into_a_started_run_is_not_overwritten(edit):
    mine = edit((FIXTURES / "format-3/run/config.yaml").read_bytes())
    begin_in_a_run_that_has(mine)
    assert Path("run/config.yaml").read_bytes() == mine


@pytest.mark.parametrize("name", ["metrics.jsonl", "events.jsonl"])
@pytest.mark.parametrize("text", ['{"step": 1, "loss": 2.5}\n', "step,loss"])
def test_another_tools_records_are_refused_by_name(train, name, text):
    Path("run").mkdir()
    Path("run", name).write_text(text)
    with pytest.raises(InputError, match=f"{name} was not written by the trainer"):
        train()
    assert [path.read_text() for path in Path("run").iterdir()] == [text]


def test_status_does_not_overwrite_another_page(unbroken):
    shutil.copytree(unbroken, "run")
    assert main(["status", "run"]) == main(["status", "run"]) == 0
    Path("run/status.html").write_text("Mine.")
    assert main(["status", "run"]) == 2 and Path("run/status.html").read_text() == "Mine."


@pytest.mark.parametrize("count", [0, 1, 30_000])
def test_a_long_file_is_searched_and_sampled_as_if_it_had_been_parsed(count):
    records = [
        {"step": step, "pad": "x" * (step % 7) ** 4} | ({} if step % 997 else {"val_loss": 1}) for step in range(count)
    ]
    Path("records").write_text("".join(json.dumps(record) + "\n" for record in records) + '{"step": 1, "val_loss')
    with Path("records").open("rb") as stream:
        file = RecordFile(stream)
        assert list(file) == file.overview(10**6) == records
        for first in (0, 1, count // 2, count - 1, count):
            assert (
                list(file.starting_with(lambda record, first=first: record["step"] >= first))
                == records[max(first, 0) :]
            )
        shown = file.overview(1000, samples=100)
    assert len(shown) <= 350 and shown == [records[step] for step in sorted({record["step"] for record in shown})]
    assert shown[:1] + shown[-50:] == records[:1] + records[-50:]
    assert [record for record in shown if "val_loss" in record] == records[::997]


def test_a_start_and_status_parse_no_more_of_a_long_run_than_a_sample(train, monkeypatch, capsys):
    train("train.stop_after_steps=1")
    first, parsed = metrics()[0], []
    with Path("run/metrics.jsonl").open("w") as stream:
        stream.writelines(
            json.dumps(first | {"step": step} | ({"skipped": True} if step == 77 else {})) + "\n"
            for step in range(60_000)
        )
    faults.before(json, "loads", lambda *_, **__: parsed.append(1), monkeypatch.setattr)
    assert main(["status", "run"]) == 0 and "1, the last at step 77" in capsys.readouterr().out
    # A start sets the file back to the checkpoint's, so the run's own folder stands in for the checkpoint.
    begin = RunFolder.begin
    monkeypatch.setattr(RunFolder, "begin", lambda run, config, _: begin(run, config, open_folder("run")))
    train("train.stop_after_steps=1")
    assert 4000 < len(parsed) < 10_000
