"""`trainer sweep`, through the installed command. tests/entrypoint/sweep has the tests that start no ranks."""

import json
import shlex
import signal
import tempfile
from pathlib import Path

import pytest
import torch

from entrypoint.cli import main
from tests.support.command import ROOT, Started, held_at, node_environments, reached, release, trainer
from tests.support.deadlines import STOP_AT, clock_jumps
from tests.support.ray_cluster import RayCluster
from tests.support.sagemaker import small_job, write_tree
from tests.support.small import assert_same_curve, metrics, saved_steps, stored_tensors

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("forked")]
GOOD = "optim.lr=0.01"  # The small config's own, so its run is the `unbroken` one.
SLOW = "optim.lr=0.001"
QUICK_TO_GIVE_UP = "train.max_skipped_in_a_row=2"


@pytest.fixture
def sweep(start_command, small_config):
    def sweep(*arguments, **options):
        return start_command(["sweep", "--config", small_config, "run.dir=runs/s", *arguments], **options)

    return sweep


def result(folder="runs/s"):
    return json.loads(Path(folder, "sweep.json").read_text())


def states(folder="runs/s"):
    return [run["state"] for run in result(folder)["runs"]]


def test_its_runs_are_plain_runs_and_the_printed_command_trains_only_the_new_one(sweep, unbroken, train, capsys):
    output = sweep("--vary", "optim.lr=1e-3,1e-2").expect(0)
    train(SLOW)
    for name, plain in ((GOOD, unbroken), (SLOW, Path("run"))):
        assert_same_curve(f"runs/s/{name}", plain, tolerance=0)
        weights, expected = (stored_tensors(f"{run}/checkpoints/step-00000012") for run in (f"runs/s/{name}", plain))
        assert weights.keys() == expected.keys() and all(torch.equal(weights[key], expected[key]) for key in expected)

    slow, good = result()["runs"]
    assert (good["values"], good["folder"]) == ({"optim.lr": 0.01}, str(Path("runs/s", GOOD).absolute()))
    assert (good["val_loss"], good["tokens"]) == (metrics(unbroken)[-1]["val_loss"], 12 * 8 * 16)
    assert (result()["best"], good["rank"], slow["rank"]) == (GOOD, 1, 2)
    assert good["seconds"] > good["training_seconds"] > 0
    assert "The best is optim.lr=1e-2" in output and "optim.lr lies at the edge: it is the largest" in output

    capsys.readouterr()
    assert main(["status", "runs/s"]) == 0
    assert output.endswith(capsys.readouterr().out.partition("\nReport:")[0]) and Path("runs/s/status.html").exists()
    assert main(["status", "runs/s", "--json"]) == 0 and json.loads(capsys.readouterr().out) == result()
    assert main(["export", good["folder"], "--out=model"]) == main(["status", good["folder"]]) == 0

    wider = trainer(*shlex.split(output.splitlines()[-1])[1:])
    assert wider.count("\nRun ") == 1 and "Run 3 of 3: optim.lr=0.1\n" in wider and states() == ["finished"] * 3


def test_it_goes_on_after_each_kind_of_stop(sweep, unbroken):
    def command(*settings, **options):
        return sweep("--vary", "optim.lr=1e-2,1e-3", *settings, **options)

    assert "No run is named the best until" in command("train.stop_after_steps=2").expect(0)
    assert [(run["state"], run["step"]) for run in result()["runs"]] == [("stopped", 2)] * 2
    assert (result()["complete"], result()["best"]) == (False, None)

    with tempfile.TemporaryDirectory() as scratch:  # `trainer stop` finds only the trainers that share this.
        running = command(env={"TMPDIR": scratch}, faults=held_at(4)).wait_for(reached(4))
        stop = Started(["stop"], {"TMPDIR": scratch})
        running.wait_for("saving the last whole step")
        release()
        assert "Run 2" not in running.expect(75) and "Stopped 1" in stop.expect(0)

    command(faults=held_at(10)).wait_for(reached(10)).kill()
    release()

    output = command().expect(0)
    assert_same_curve(f"runs/s/{GOOD}", unbroken, tolerance=0, may_drop_evaluations=True)
    assert states() == ["finished"] * 2 and "The best is optim.lr=1e-2" in output


def test_a_deadline_begins_no_further_run(sweep):
    running = sweep("--vary=optim.lr=1e-2,1e-3", STOP_AT, clock_jumps(rank=0, step=2), env={"PYTHONPATH": str(ROOT)})
    assert "Run 2" not in running.expect(75) and states() == ["stopped", "waiting"]


def test_a_last_evaluation_that_a_stop_has_dropped_is_made_up_for(sweep, unbroken):
    command = ["--vary", "optim.lr=1e-2,1e-3"]
    in_the_last = {"stop_in_evaluation": {"after": 9}}  # Each of the three evaluations has 4 passes.
    sweep("--vary=optim.lr=1e-2", faults=in_the_last).expect(0)
    assert "val_loss" not in metrics(f"runs/s/{GOOD}")[-1]
    assert "Run 1" not in sweep(*command).expect(0)
    assert result()["runs"][0]["val_loss"] == pytest.approx(metrics(unbroken)[-1]["val_loss"], abs=1e-5)
    assert result()["best"] == GOOD


@pytest.mark.parametrize(
    ("settings", "faults", "reason"),
    [
        ([QUICK_TO_GIVE_UP], {"nan_loss": {"steps": [2, 3]}}, "Steps 2 to 3 all had a loss or gradient that was not"),
        (["checkpoint.every_steps=1", "optim.weight_decay=1e42"], {}, "is not finite at step 1"),
        (["train.on_spike=stop"], {"nan_loss": {"steps": [5, 6, 7, 8]}}, "train.on_spike is stop"),
        ([], {"nan_loss": {"steps": [*range(6, 13)]}}, "no better than a blind guess"),
    ],
    ids=["skipped steps", "weights", "spike", "to the last step"],
)
def test_a_divergence_is_a_row_that_is_not_tried_again_and_all_diverged_is_a_failure(sweep, settings, faults, reason):
    command = ["--vary=optim.lr=1e-2", "run.max_restarts=3", *settings]
    first = sweep(*command, faults=faults).expect(1)
    assert "Restarting" not in first and states() == ["diverged"] and reason in result()["runs"][0]["message"]
    again = sweep(*command).expect(1)
    assert "Run 1" not in again and reason in again and "No run of the sweep has finished" in again


def test_another_failure_ends_the_sweep_and_is_tried_again(sweep):
    output = sweep("--vary=optim.lr=1e-2,1e-3", faults={"crash_once_at": {"steps": [6]}}).expect(1)
    assert "diverged" not in output and states() == ["failed", "waiting"]
    sweep("--vary=optim.lr=1e-2").expect(0)
    assert states() == ["finished"]


@pytest.mark.parametrize("mistake", ["data.path={data},missing", "train.global_batch_size=8,7"])
def test_a_mistake_in_the_last_run_is_refused_before_the_first_and_leaves_nothing(sweep, small_config, mistake):
    output = sweep("--vary", mistake.format(data=Path(small_config).with_name("train"))).expect(2)
    assert f"The later run {mistake.partition('=')[0]}=" in output and not list(Path().iterdir())


def test_two_nodes_with_their_own_disks_agree_through_a_divergence_a_lack_of_memory_and_a_replacement(sweep, unbroken):
    environments = node_environments(2)
    grid = ["--vary=optim.lr=1e30,1e-2", "--vary=train.micro_batch_size=2,4", QUICK_TO_GIVE_UP]
    no_memory = {"out_of_memory": {"micro_batch_size": 4, "rank": 1}}

    def node(rank, *settings, faults=no_memory):
        places = [f"run.dir=disk-{rank}/s", "checkpoint.dir=shared"]
        return sweep(*grid, *places, *settings, env=environments[rank], faults=faults)

    first, second = (node(rank, faults=no_memory | held_at(10)) for rank in range(2))
    first.wait_for(reached(10))
    second.process.send_signal(signal.SIGTERM)
    second.wait_for("saving the last whole step")
    release()
    assert "Run 4" not in first.expect(75) + second.expect(75)
    assert states("disk-0/s") == ["diverged", "out of memory", "stopped", "waiting"]

    # The run that lacked memory comes first again, and the new node has to pass over it.
    first, second = (node(rank, "run.max_restarts=1", faults=no_memory | held_at(12)) for rank in range(2))
    first.wait_for(reached(12))
    second.kill()
    release()
    replacement = node(1, "run.max_restarts=1")
    assert "Run 1" not in first.expect(0) and "Run 2" not in replacement.expect(0)
    assert states("shared") == ["diverged", "out of memory", "finished", "out of memory"]
    assert_same_curve(f"disk-0/s/{GOOD}_train.micro_batch_size=2", unbroken, may_drop_evaluations=True)
    assert not Path("disk-1").exists()


def test_under_ray_it_starts_a_cluster_for_each_run(sweep, unbroken):
    sweep("mode=ray", "--vary=optim.lr=1e30,1e-2", QUICK_TO_GIVE_UP).expect(0)
    assert states() == ["diverged", "finished"]
    assert_same_curve(f"runs/s/{GOOD}", unbroken, tolerance=0)


def test_on_a_ray_cluster_the_workers_check_and_train_all_runs(sweep, unbroken):
    with RayCluster(["first", "second"]) as cluster:
        output = sweep("--vary=train.global_batch_size=8,6", env=cluster.environment).expect(2)
        assert "The later run train.global_batch_size=6 cannot start" in output
        output = sweep("--vary=optim.lr=1e30,1e-2", QUICK_TO_GIVE_UP, env=cluster.environment).expect(0)
    assert states() == ["diverged", "finished"] and "2 x 1 cpu ranks" in output
    assert_same_curve(f"runs/s/{GOOD}", unbroken)


def test_checkpoints_on_s3_carry_the_sweep_to_a_new_disk(sweep, s3, capsys):
    url = f"s3://{s3.bucket}/sweep"
    sweep("--vary=optim.lr=1e30,1e-3", QUICK_TO_GIVE_UP, f"checkpoint.dir={url}").expect(0)
    output = sweep("--vary=optim.lr=1e30,1e-3,1e-2", QUICK_TO_GIVE_UP, f"checkpoint.dir={url}", "run.dir=new").expect(0)
    assert output.count("\nRun ") == 1 and states("new") == ["diverged", "finished", "finished"]
    assert main(["status", url]) == 0 and "The best is optim.lr=1e-2" in capsys.readouterr().out


def test_on_sagemaker_the_best_run_is_the_jobs_model(small_config):
    variables = write_tree("ml", channels=small_job(small_config))
    trainer("sweep", "--vary=optim.lr=1e-2,1e-3", env=variables)
    assert saved_steps(f"ml/checkpoints/{GOOD}") == saved_steps(f"ml/checkpoints/{SLOW}") == [4, 8, 12]
    assert main(["export", f"ml/checkpoints/{GOOD}", "--out=best"]) == 0
    assert Path("ml/model/model.safetensors").read_bytes() == Path("best/model.safetensors").read_bytes()


def test_the_runs_precompile_into_one_cache(sweep):
    cache = Path("runs/compile-cache").absolute()
    output = sweep("mode=precompile", "--vary=optim.lr=1e-2,1e-3").expect(0)
    assert output.count(f"into {cache}.") == 2 and not Path("runs/s").exists()
    output = sweep("precompile.before_training=true", "--vary=optim.lr=1e-2").expect(0)
    assert f"The compile cache {cache} fits this run" in output and states() == ["finished"]
