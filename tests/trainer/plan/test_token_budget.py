"""`train.max_tokens` through stages, resumes, branches and rollbacks. A step of the small config has 128 tokens."""

import itertools
import json
import shutil
from pathlib import Path

import pytest
import yaml

from entrypoint.cli import main
from entrypoint.planning.foresight import foreseen
from tests.support import faults
from tests.support.command import ROOT
from tests.support.in_process import job_for, train_here
from tests.support.small import assert_same_curve, learnable_tokens, metrics, saved_steps, write_tokens
from trainer.errors import InputError, Status

STAGES = "stages=[{after_step: 2, train.global_batch_size: 16}, {after_step: 4, data.seq_len: 32}]"


def logged(key, run="run"):
    return [record[key] for record in metrics(run)]


@pytest.mark.parametrize("budget", [11 * 128 + 1, 12 * 128])
def test_a_budget_gives_the_run_of_as_many_steps(train, unbroken, budget, capsys):
    assert train(f"train.max_tokens={budget}") == Status.DONE
    assert f"train.max_tokens={budget:,} ends the run at step 12." in capsys.readouterr().out
    assert_same_curve("run", unbroken, tolerance=0)


def test_each_stage_counts_with_its_batch_and_length(train):
    train("train.max_tokens=2k", STAGES, "train.stop_after_steps=3")
    train("train.max_tokens=2k", STAGES)
    assert logged("tokens") == [128, 256, 512, 768, 1280, 1792, 2304]
    assert logged("lr")[-1] == pytest.approx(0.001)


def test_a_stage_beyond_the_budget_is_named_and_never_begins(train, capsys):
    train("train.max_tokens=768", STAGES)
    assert logged("tokens") == [128, 256, 512, 768]
    assert "no stage after step 4 begins" in capsys.readouterr().err


@pytest.mark.parametrize("resume", ["with the key", "without the key", "from the saved config"])
def test_a_resume_with_another_batch_keeps_the_budget(small_config, resume):
    config = yaml.safe_load(Path(small_config).read_text())
    del config["train"]["max_steps"]
    Path("open.yaml").write_text(yaml.safe_dump(config))
    train_here("open.yaml", "run.dir=run", "train.max_tokens=1024", "train.stop_after_steps=2")
    arguments = {
        "with the key": ["open.yaml", "train.max_tokens=1024"],
        "without the key": ["open.yaml"],
        "from the saved config": ["run/config.yaml", "train.stop_after_steps=null"],
    }
    train_here(*arguments[resume], "run.dir=run", "train.global_batch_size=16")
    assert logged("tokens") == [128, 256, 512, 768, 1024]


@pytest.mark.parametrize("schedule", ["cosine", "linear", "wsd"])
@pytest.mark.parametrize("batch", [2, 16])
def test_another_batch_makes_the_learning_rate_fall_on_from_where_it_was(train, schedule, batch):
    settings = [f"train.max_tokens={12 * 128}", f"optim.schedule={schedule}", "optim.decay_fraction=0.75"]
    train(*settings, "train.stop_after_steps=8")
    train(*settings, f"train.global_batch_size={batch}", "train.stop_after_steps=1")
    train(*settings, f"train.global_batch_size={batch}")
    reached, *rest = logged("lr")[7:]
    assert len(rest) == 4 * 8 // batch and rest[-1] == pytest.approx(0.001)
    assert all(earlier > later for earlier, later in itertools.pairwise([reached, *rest]))
    if schedule != "cosine":
        assert rest[0] == pytest.approx(reached - (reached - 0.001) / len(rest))


def test_a_recipes_length_does_not_replace_the_budget_at_a_resume():
    train_here("tiny", "train.max_tokens=1M", "train.stop_after_steps=1")
    assert job_for("tiny").config.train.max_tokens == 10**6
    assert job_for("tiny", "train.max_steps=7").config.train.max_tokens is None
    assert job_for("tiny", "run.dir=other").config.train.max_steps == 200


def test_a_finished_run_names_its_budget_and_goes_on_with_a_larger_one(train, capsys):
    train("train.max_tokens=200")
    assert train("train.max_tokens=200", "train.global_batch_size=2") == Status.DONE
    assert "finished, at step 2, with 256 tokens. To go on, raise train.max_tokens from 200." in capsys.readouterr().out
    train("train.max_tokens=500")
    assert logged("tokens") == [128, 256, 384, 512]

    assert main(["status", "run"]) == 0
    assert "512 of 500" in capsys.readouterr().out
    assert main(["status", "run", "--json"]) == 0
    assert '"max_tokens": 500' in capsys.readouterr().out


def test_a_run_of_release_0_1_0_takes_a_budget(train):
    fixture = ROOT / "tests/fixtures/format-1"
    shutil.copytree(fixture / "run", "run")
    train(
        f"model.config={fixture}", f"data.path={fixture / 'tokens'}", "data.val_path=", f"train.max_tokens={12 * 128}"
    )
    assert_same_curve("run", fixture / "unbroken", tolerance=1e-5)


def test_a_branch_counts_its_parents_tokens(train, unbroken):
    branch = f"checkpoint.resume={unbroken}/checkpoints/step-00000008"
    with pytest.raises(InputError, match="is 1,000, but the branch begins after step 8, with 1,024 tokens"):
        train(branch, "train.max_tokens=1k")
    train(branch, "train.max_tokens=1.5k", "train.global_batch_size=16")
    assert logged("tokens")[7:] == [1024, 1280, 1536]


def test_discarded_steps_use_up_no_budget(train, monkeypatch, capsys):
    faults.high_loss(range(43, 50), monkeypatch.setattr)
    data = write_tokens("tokens", learnable_tokens(16 * 4000 + 1, seed=3))
    settings = [f"data.path={data}", "train.global_batch_size=4", "train.micro_batch_size=4", "train.on_spike=rollback"]
    train(*settings, "optim.schedule=constant", "checkpoint.every_steps=10", f"train.max_tokens={60 * 64}")
    assert Path("run/checkpoints/rollback-1.json").exists()
    assert capsys.readouterr().out.count("That includes what a rollback has passed over.") == 1
    assert logged("tokens") == [64 * step for step in range(1, 61)] and saved_steps()[-1] == 60


def test_the_length_and_the_default_warm_up_are_foreseen_with_no_data():
    sizes = ["data.seq_len=100", "train.global_batch_size=10", "train.micro_batch_size=1", "train.max_tokens=5M"]
    job = foreseen(job_for("tiny", "data.path=/nowhere", "optim.warmup_steps=auto", *sizes))
    assert (job.config.train.max_steps, job.config.optim.warmup_steps) == (5000, 500)


def test_plan_counts_the_stages_of_a_recipe_with_no_data(capsys):
    assert main(["plan", "--config=llama3.1-8b-stages-trn1", "train.max_tokens=200B", "--json"]) == 0
    # 500 steps of 256 and 1,500 of 512 samples leave 192,659,968,000 tokens, for steps of 1,024 x 8,192.
    assert json.loads(capsys.readouterr().out)["config"]["train.max_steps"] == 2000 + 22967


@pytest.mark.parametrize(
    ("settings", "warmup_steps", "warns"),
    [
        ("train.max_tokens=20B", 238, False),
        ("train.max_tokens=1T", 2000, False),
        ("train.max_tokens=20B optim.warmup_steps=2000", 2000, True),
        ("train.max_steps=2385", 2000, True),
    ],
)
def test_a_recipes_warm_up_gives_way_to_a_budget_and_any_other_long_one_is_warned_of(
    capsys, settings, warmup_steps, warns
):
    assert main(["plan", "--config=llama3.1-8b-trn1", "--json", *settings.split()]) == 0
    output = capsys.readouterr()
    assert json.loads(output.out)["config"]["optim.warmup_steps"] == warmup_steps
    assert ("takes up most of the run's 2385 steps" in output.err) == warns


@pytest.mark.parametrize("length", ["train.max_tokens=1k", "train.max_steps=8"])
def test_plan_refuses_a_branch_that_has_no_step_left_as_a_start_does(small_config, unbroken, capsys, length):
    branch = ["run.dir=run", f"checkpoint.resume={unbroken}/checkpoints/step-00000008"]
    assert main(["plan", f"--config={small_config}", *branch, length]) == 2
    assert "but the branch begins after step 8" in capsys.readouterr().err


def test_a_stage_may_take_the_rate_at_which_the_run_would_have_ended(capsys):
    assert main(["plan", "--config=tiny", "--json", "stages=[{after_step: 100, optim.lr: 3e-4}]"]) == 0
    rates = json.loads(capsys.readouterr().out)["stages"][-1]["lr"]
    assert list(rates.values()) == pytest.approx([3e-4] * 3)
