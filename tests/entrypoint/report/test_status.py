import json
import re
from pathlib import Path

import pytest

from entrypoint.cli import main
from entrypoint.report import page
from entrypoint.report.summary import Summary
from tests.support import faults
from tests.support.in_process import train_here
from tests.support.languages import forgetting_run
from tests.support.small import metrics
from tests.support.tasks import with_quiz, write_tokenizer
from trainer.checkpoint.rollbacks import Rollback


@pytest.fixture
def status(capsys):
    def status(run="run"):
        capsys.readouterr()
        assert main(["status", run]) == 0
        return dict(re.split(r"  +", line) for line in capsys.readouterr().out.splitlines())

    return status


def test_a_run_is_followed_from_running_through_stopped_to_finished(train, status, monkeypatch):
    seen = []
    faults.nan_loss([2], patch=monkeypatch.setattr)
    faults.before_step(lambda step, *_: step == 3 and seen.append(status()), monkeypatch.setattr)
    train("train.stop_after_steps=5")
    assert (seen[0]["State"], seen[0]["Step"], seen[0]["Last good checkpoint"]) == ("running", "2 of 12", "none")
    stopped = status()
    assert (stopped["State"], stopped["Tokens"], stopped["Restarts"]) == ("stopped", "640", "0")
    assert stopped["Last good checkpoint"].endswith("step-00000005") and "Time left" in stopped

    events = [json.loads(line) for line in Path("run/events.jsonl").read_text().splitlines()]
    Path("run/events.jsonl").write_text(
        "".join(json.dumps(item | {"time": item["time"] - 7200}) + "\n" for item in events)
    )
    train()
    finished = status()
    assert (finished["State"], finished["Restarts"], finished["Skipped steps"]) == (
        "finished",
        "1",
        "1, the last at step 2",
    )
    assert finished["Time lost"].startswith("2:00:")
    text = Path(finished["Report"]).read_text()
    assert text.count("<svg") == text.count('<path class="restart"') == 5 and not re.search("<script|http|src=", text)


def test_the_time_left_counts_each_stages_own_batch_and_length(train, capsys):
    sizes = ["train.max_steps=12", "train.global_batch_size=8", "data.seq_len=16"]
    stages = "stages=[{after_step: 4, train.global_batch_size: 16}, {after_step: 9, data.seq_len: 32}]"
    train(*sizes, stages, "train.stop_after_steps=2")
    capsys.readouterr()
    assert main(["status", "run", "--json"]) == 0
    [found] = json.loads(capsys.readouterr().out)
    tokens_left = 2 * 8 * 16 + 5 * 16 * 16 + 3 * 16 * 32
    assert found["seconds_left"] * found["tokens_per_s"] == pytest.approx(tokens_left, abs=10)  # The mean is rounded.


def test_a_run_is_read_from_s3_and_its_name_stays_text(train, status, s3):
    train("run.dir=<b>&", f"checkpoint.dir={s3.url}/run")
    found = status(f"{s3.url}/run")
    assert (found["State"], found["Step"]) == ("finished", "12 of 12")
    assert "<b>" not in Path(found["Report"]).read_text()
    assert main(["status", "nowhere"]) == 2


def test_runs_are_compared_side_by_side(train, unbroken, capsys):
    train("train.stop_after_steps=5", "optim.lr=0.02")
    rows = rows_of(capsys, "run", str(unbroken))
    assert rows["optim.lr"] == ["0.02", "0.01"] and "optim.schedule" not in rows
    assert rows["Step"] == ["5 of 12", "12 of 12"] and rows["Checkpoint 12"][0] == "-"
    assert Path(*rows["Report"]).read_text().count("<polyline") == 2 * 5
    assert main(["status", "run", str(unbroken), "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert [run["loss"] for run in found] == [metrics(each)[-1]["loss"] for each in ("run", unbroken)]


def rows_of(capsys, *runs):
    capsys.readouterr()
    assert main(["status", *runs]) == 0
    return {
        label: values for label, *values in (re.split("  +", line) for line in capsys.readouterr().out.splitlines())
    }


def plots_in(path):
    """Returns each plot's picture by its title."""
    return dict(re.findall(r"<h3>(.*?)</h3>(.*?)</section>", Path(path).read_text()))


def test_the_answer_comes_first_and_each_source_and_task_has_a_plot(train, status):
    train(*forgetting_run(train), *with_quiz(), "optim.warmup_steps=0", "optim.schedule=constant")
    found = status()
    assert list(found)[:7] == ["Run", "Model", "Parameters", "Data", "State", "Step", "Tokens"]
    assert list(found)[7:10] == ["Since the start", "Worse", "Better"]
    assert found["Model"] == f"continued from {Path('base').absolute()}" and found["Data"] == "down"
    assert found["Since the start"] == "mixed, from step 0 to step 12"
    assert found["Worse"].split(", ")[0] == "up" and found["Better"].split(", ")[0] == "down"
    first, last = (metrics()[index]["val_loss_by_source"]["up"] for index in (0, -1))
    assert found["Loss on up"].startswith(f"{last:.4f} ({last - first:+.4f})") and "+/-" in found["quiz: acc"]

    plots = plots_in(found["Report"])
    assert plots.keys() >= {"up: Validation loss", "down: Validation loss", "quiz: Accuracy"}
    assert "worse than at step 0" in plots["up: Validation loss"] and "<polygon" in plots["quiz: Accuracy"]
    assert all(">step</text>" in plot and "rotate(-90)" in plot for plot in plots.values())
    heights = set(re.findall(r'cy="([\d.]+)"', plots["Learning rate"]))
    assert len(heights) == 1, "Step 0 must not look like the start of a warm-up."


def test_a_branch_does_not_answer_with_its_parents_scores(train, status, unbroken):
    train(f"checkpoint.resume={unbroken}/checkpoints/step-00000008", "train.stop_after_steps=1")
    assert status()["Since the start"].startswith("not known") and "a branch from step 8" in status()["Model"]
    train(f"checkpoint.resume={unbroken}/checkpoints/step-00000008")
    assert status()["Since the start"].endswith("from step 8 to step 12")


def test_a_run_that_an_earlier_release_logged_is_compared_with_its_first_evaluation(train, status):
    train(*forgetting_run(train))
    plain = [{key: value for key, value in each.items() if key not in ("changes", "worse")} for each in metrics()]
    Path("run/metrics.jsonl").write_text("".join(json.dumps(record) + "\n" for record in plain))
    assert (status()["Worse"], status()["Better"]) == ("up", "down")


def test_runs_with_different_tokenizers_are_compared_in_bits_per_byte_for_each_source(capsys):
    for run, tokenizer in (("bytes", "bytes"), ("characters", write_tokenizer())):
        for name, text in (("words", "many words. "), ("digits", "0123456789 ")):
            Path(f"{name}.txt").write_text(text * 30)
            assert main(["prepare", f"{name}.txt", f"--tokenizer={tokenizer}", f"--out=by-{run}/{name}"]) == 0
        sources = f"data.path=[by-{run}/words, by-{run}/digits]"
        train_here("tiny", f"run.dir={run}", sources, "data.val_fraction=0.2", "data.seq_len=16", "train.max_steps=2")
    rows = rows_of(capsys, "bytes", "characters")
    bits = [next(iter(metrics(run)[-1]["val_bits_per_byte_by_source"].values())) for run in ("bytes", "characters")]
    assert rows["Loss on words"] == [f"{value:.4f} bits per byte" for value in bits]
    assert "data.path" in rows and not rows.keys() & {"Loss", "Validation loss", "run.dir", "data.seq_len"}
    plots = plots_in(*rows["Report"])
    assert [plots[f"{name}: Bits per byte"].count("<polyline") for name in ("words", "digits")] == [2, 2]
    assert not [title for title in plots if "loss" in title]


def test_the_page_of_a_million_steps_is_small_and_readable_after_a_spike():
    steps = range(1, 10**6 + 1, 20)
    records = [{"step": step, "loss": 45 if step > 700_000 else 2 + 9 / step**0.5} for step in steps]
    events = [{"event": "started", "step": step, "time": 0} for step in range(0, 700_000, 100)]
    events += [{"event": "stage", "step": 5000}, {"event": "spike", "step": 700_001}]
    summary = Summary(
        name="long",
        state="stopped",
        max_steps=10**6,
        tokens_per_step=1,
        metrics=records,
        events=events,
        checkpoint=None,
        skipped=[],
        saved=[],
        rollbacks=[Rollback(1, 9, 1, 10)],
    )
    text = page.render(summary)
    levels = [float(level) for level in re.findall(r'text-anchor="end">([\d.]+)<', text)]
    assert len(text) < 30_000 and max(levels) < 3 and "The highest is 45" in text
    assert all(f'<path class="{kind}"' in text for kind in ("stage", "spike", "rollback", "restart"))
