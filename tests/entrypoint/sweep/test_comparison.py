"""What a sweep says of its runs, and what it refuses to compare. The runs train in the test's own process."""

import json
import shlex
import shutil
import statistics
from pathlib import Path

import pytest

from entrypoint.cli import main
from entrypoint.host.devices import Devices
from entrypoint.launch.stopping import StopRequest
from entrypoint.resolve import make_job, shape_of
from tests.support.command import ROOT
from tests.support.in_process import QuietLink, single_rank, train_here
from tests.support.small import assert_same_curve, learnable_tokens, metrics, write_tokens
from tests.support.tasks import with_quiz
from trainer.errors import InputError
from trainer.loop.train import train
from trainer.runs.lease import Lease
from trainer.storage.folder import open_folder

pytestmark = pytest.mark.heavy


@pytest.fixture
def sweep(small_config, monkeypatch, capsys):
    """Returns what the command has printed. `sweep.result` then has its JSON, and `sweep.trained` the runs' names."""

    def launch(config, platform, *_):
        sweep.trained.append(Path(config.run.dir).name)
        job = make_job(config, shape_of(config), platform, Devices("cpu"))
        with single_rank(job) as groups:
            return train(job, groups, QuietLink())

    def sweep(*arguments, status=0, config=small_config):
        sweep.trained = []
        capsys.readouterr()
        config_flag = ["--config", config] if config else []
        ended = main(["sweep", *config_flag, "run.dir=s", *arguments])
        printed = capsys.readouterr()
        assert ended == status, printed.err
        sweep.result = json.loads(Path("s/sweep.json").read_text()) if status == 0 else None
        return printed.out + printed.err

    monkeypatch.setattr("entrypoint.commands.train.launch", launch)
    monkeypatch.setattr(StopRequest, "listen", lambda _: None)
    return sweep


def final(name, key="val_loss"):
    return metrics(f"s/{name}")[-1][key]


@pytest.mark.parametrize(
    ("vary", "best", "next_values"),
    [
        ("optim.lr=1e-3,3e-3", "optim.lr=0.003", [0.009]),
        ("optim.lr=1e-3,1e-2,1e30", "optim.lr=0.01", []),
        ("optim.lr=1e-2,1e30", "optim.lr=0.01", [0.001]),
        ("optim.weight_decay=0,30", "optim.weight_decay=0.0", []),
        ("model.overrides.hidden_size=16,32", "hidden_size=32", [64]),
        ("train.max_steps=4,8", "train.max_steps=8", []),
        ("train.global_batch_size=2,8", "train.global_batch_size=8", []),
        ("train.max_skipped_in_a_row=5,6", "train.max_skipped_in_a_row=5", []),
    ],
    ids=["edge", "inside", "beside a divergence", "bound", "whole numbers", "longer", "more tokens", "no effect"],
)
def test_an_edge_is_named_only_where_a_better_value_may_lie_beyond(sweep, vary, best, next_values):
    output = sweep("--vary", vary)
    assert sweep.result["best"] == best
    assert [edge["next_value"] for edge in sweep.result["edges"]] == next_values
    assert ("at the edge" in output) == bool(next_values)


def test_the_edge_of_a_loser_is_named_too(sweep):
    output = sweep("--vary=optim.name=adamw,muon", "--vary=optim.lr=3e-2,5e-2")
    assert sweep.result["best"] == "optim.lr=0.05_optim.name=muon"
    assert final("optim.lr=0.03_optim.name=adamw") < final("optim.lr=0.05_optim.name=adamw")
    assert sweep.result["edges"] == [
        {"key": "optim.lr", "side": "largest", "value": 0.05, "next_value": 0.083, "among": {"optim.name": "muon"}},
        {"key": "optim.lr", "side": "smallest", "value": 0.03, "next_value": 0.018, "among": {"optim.name": "adamw"}},
    ]
    assert "The best optim.lr with optim.name=adamw lies at the edge: it is the smallest" in output
    assert sweep.result["wider_command"].endswith("optim.lr=0.018,3e-2,5e-2,0.083")


def test_an_edge_that_two_optimizers_share_widens_the_grid_once(sweep):
    sweep("--vary=optim.name=adamw,muon", "--vary=optim.lr=1e-3,3e-3")
    assert sorted(edge["among"]["optim.name"] for edge in sweep.result["edges"]) == ["adamw", "muon"]
    assert sweep.result["wider_command"].endswith("optim.lr=1e-3,3e-3,0.009")


def test_a_wider_grid_stays_within_the_keys_bounds(sweep):
    sweep("--vary=optim.decay_fraction=0.3,0.9", "optim.schedule=wsd", "optim.lr=0.2", "optim.min_lr=0")
    assert final("optim.decay_fraction=0.9") < final("optim.decay_fraction=0.3")
    assert sweep.result["wider_command"].endswith("optim.decay_fraction=0.3,0.9,0.95")


def test_seeds_are_averaged_and_have_no_edge(sweep):
    output = sweep("--vary=optim.lr=1e-3,1e-2", "--vary=run.seed=1,2")
    mean = statistics.fmean(final(f"optim.lr=0.01_run.seed={seed}") for seed in (1, 2))
    assert f"The best is optim.lr=1e-2, with val_loss {mean:.4f} as the mean of 2 seeds." in output
    assert [edge["key"] for edge in sweep.result["edges"]] == ["optim.lr"]


def test_other_seeds_hold_out_the_same_part(sweep):
    sweep("--vary=run.seed=1,2", "data.val_path=null", "data.val_fraction=0.2", "eval.max_samples=5")
    assert sweep.result["best"] == min(sweep.trained, key=final) and not sweep.result["edges"]


def test_the_score_of_keep_best_ranks_the_runs(sweep):
    write_tokens("near", learnable_tokens(16 * 20 + 1, seed=2))
    write_tokens("far", learnable_tokens(16 * 4 + 1, seed=3)[::-1])  # Training makes this one less likely.
    held_out = ["data.val_path=[near,far]", "data.val_names=[near,far]"]
    sweep("--vary=optim.lr=1e-4,3e-2", *held_out, "checkpoint.keep_best=val_loss_of/far")
    assert final("optim.lr=0.03") < final("optim.lr=0.0001") and sweep.result["best"] == "optim.lr=0.0001"


def test_the_held_out_loss_breaks_a_tie_in_a_tasks_accuracy(sweep):
    sweep("--vary=optim.lr=1e-3,1e-2", *with_quiz(), "checkpoint.keep_best=acc_of/quiz")
    slow, fast = sweep.result["runs"]
    assert slow["score"] == fast["score"] and fast["val_loss"] < slow["val_loss"]
    assert sweep.result["best"] == fast["name"]


def test_with_nothing_held_out_the_training_loss_ranks_only_runs_that_read_no_sample_twice(sweep):
    command = ["--vary=optim.lr=1e-3,1e-2", "data.val_path=null", "train.max_steps=20"]
    output = sweep(*command, "train.global_batch_size=2")  # The data has 70 samples.
    last_two = statistics.fmean(record["loss"] for record in metrics("s/optim.lr=0.01")[-2:])
    assert (sweep.result["best"], sweep.result["runs"][1]["score"]) == ("optim.lr=0.01", last_two)
    assert "Nothing was held out" in output

    shutil.rmtree("s")
    assert "The training data repeats" in sweep(*command, "train.global_batch_size=4")
    assert sweep.result["best"] is None and [run["rank"] for run in sweep.result["runs"]] == [None, None]


@pytest.mark.parametrize("vary", ["train.global_batch_size=2,4", "run.seed=1,2", "train.max_steps=5,6"])
def test_a_lower_training_loss_on_a_few_other_samples_names_no_best(sweep, vary):
    length = [] if "max_steps" in vary else ["train.max_steps=6"]
    assert "read different samples" in sweep("--vary", vary, "data.val_path=null", *length)
    assert sweep.result["best"] is None and not sweep.result["edges"]


def test_a_clear_lead_in_the_training_loss_counts_also_on_other_samples(sweep):
    write_tokens("text", learnable_tokens(16 * 1000, seed=2))
    sweep("--vary=train.global_batch_size=2,16", "data.path=text", "data.val_path=null", "train.max_steps=50")
    assert sweep.result["best"] == "train.global_batch_size=16"


@pytest.mark.parametrize("vary", ["data.val_path=a,b", "data.seq_len=8,16", "data.val_path=a,null"])
def test_scores_on_other_data_name_no_best(sweep, vary):
    for seed, name in enumerate("ab", 2):
        write_tokens(name, learnable_tokens(65, seed))
    output = sweep("--vary", vary)
    assert "No run is named the best" in output and "so these will rank no run" in output
    assert sweep.result["best"] is None and not sweep.result["edges"]


@pytest.mark.parametrize(("first", "second"), [("optim.lr=1e-3", "1e-2"), ("model.overrides.hidden_size=16", "32")])
def test_training_data_that_has_changed_between_commands_names_no_best(sweep, first, second):
    write_tokens("text", learnable_tokens(1000, seed=2))
    sweep(f"--vary={first}", "data.path=text")
    write_tokens("text", learnable_tokens(2000, seed=3))
    assert "have changed between the runs" in sweep(f"--vary={first},{second}", "data.path=text")


def test_another_setting_is_refused_unless_it_leaves_the_result_alone_or_the_run_is_deleted(sweep):
    sweep("--vary=optim.lr=1e-3")
    before = Path("s/sweep.json").read_text()
    for setting in ("train.max_steps=13", "optim.weight_decay=auto"):
        output = sweep("--vary=optim.lr=1e-3,1e-2", setting, status=2)
        assert f"{setting.partition('=')[0]} is " in output and "optim.lr=0.001 began with" in output
    assert Path("s/sweep.json").read_text() == before

    sweep("--vary=optim.lr=1e-3,1e-2", "train.micro_batch_size=4", "checkpoint.keep=1")
    assert sweep.trained == ["optim.lr=0.01"]
    shutil.rmtree("s/optim.lr=0.001")
    sweep("--vary=optim.lr=1e-3", "train.max_steps=13")
    assert sweep.result["runs"][0]["step"] == 13


def test_earlier_runs_that_a_command_leaves_out_are_named_before_and_after_it(sweep):
    sweep("--vary=optim.lr=1e-3,1e-2")
    assert sweep("--vary=optim.lr=1e-4,1e-3").count("leaves out: optim.lr=0.01.") == 2
    assert "leaves out" not in sweep("--vary=optim.lr=1e-4,1e-3,1e-2") and not sweep.trained


def test_train_may_finish_a_run_and_one_that_it_changes_leaves_the_ranking(sweep):
    sweep("--vary=optim.lr=1e-3,1e-2", "train.stop_after_steps=4")
    train_here("s/optim.lr=0.001/config.yaml", "train.stop_after_steps=null")
    train_here("s/optim.lr=0.01/config.yaml", "train.stop_after_steps=null", "train.max_steps=14")
    assert "trainer train has changed its train.max_steps" in sweep("--vary=optim.lr=1e-3,1e-2")
    assert not sweep.trained and [run["state"] for run in sweep.result["runs"]] == ["finished", "changed"]
    assert sweep.result["best"] is None and not sweep.result["edges"]  # It may have been the best.


def verdict(result):
    runs = [(run["state"], run["rank"], run["scores"], run["step"], run["tokens"]) for run in result["runs"]]
    return result["best"], result["edges"], runs


@pytest.mark.parametrize("finished_by", ["sweep", "train"])
def test_the_best_run_keeps_its_place_when_it_is_trained_further(sweep, finished_by):
    vary = "--vary=optim.lr=1e-3,3e-3"
    config = "s/optim.lr=0.003/config.yaml"
    if finished_by == "train":
        sweep(vary, "train.stop_after_steps=4")
        train_here(config, "train.stop_after_steps=null")
    sweep(vary)
    before = verdict(sweep.result)
    assert sweep.result["best"] == "optim.lr=0.003" and sweep.result["edges"]

    train_here(config, "train.stop_after_steps=null", "train.max_steps=14")
    assert "The table shows the result from before that" in sweep(vary)
    assert not sweep.trained and verdict(sweep.result) == before


def test_a_run_keeps_its_result_when_its_checkpoints_are_deleted(sweep):
    command = ["--vary=optim.lr=1e-3,1e-2,1e6", "train.max_steps=3"]
    sweep(*command)
    before = verdict(sweep.result)
    for checkpoint in Path("s").glob("*/checkpoints/step-*"):
        shutil.rmtree(checkpoint)
    assert "Its checkpoints have been deleted" in sweep(*command)
    assert not sweep.trained and verdict(sweep.result) == before
    assert "train.max_steps is 4" in sweep(command[0], "train.max_steps=4", status=2)

    shutil.rmtree("s/optim.lr=0.001/checkpoints")  # The record of the result goes with that folder.
    assert f"delete {Path.cwd()}/s/optim.lr=0.001." in sweep(*command, status=2)


def test_a_folder_is_either_a_runs_or_a_sweeps(sweep, small_config):
    train_here(small_config, "run.dir=plain", "train.max_steps=1")
    Path("foreign").mkdir()
    Path("foreign/sweep.json").write_text("{}")
    sweep("--vary=optim.lr=1e-3")
    files = {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}

    assert "which holds a run" in sweep("--vary=optim.lr=1e-3", "run.dir=plain", status=2)
    assert "which holds a run" in sweep("--vary=optim.lr=1e-3", "checkpoint.dir=plain/checkpoints", status=2)
    assert "not written by the trainer" in sweep("--vary=optim.lr=1e-3", "run.dir=foreign", status=2)
    assert "its settings are not known" in sweep("--vary=optim.lr=1e-3", "checkpoint.dir=elsewhere", status=2)
    with pytest.raises(InputError, match="holds a sweep"):
        train_here(small_config, "run.dir=s")
    assert files == {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.mark.parametrize("setting", ["checkpoint.dir=elsewhere", "model.init_from=s"])
def test_a_plain_run_takes_a_sweeps_folder_neither_for_its_checkpoints_nor_for_weights(sweep, small_config, setting):
    sweep("--vary=optim.lr=1e-3", "checkpoint.dir=elsewhere")
    with pytest.raises(InputError, match="holds a sweep"):
        train_here(small_config, "run.dir=plain", setting)


def test_status_reads_a_sweep_that_has_moved(sweep, capsys):
    sweep("--vary=optim.lr=1e-3,1e-2")
    Path("s").rename("moved")
    assert main(["status", "moved"]) == 0
    assert f"Its run is in {Path.cwd()}/moved/optim.lr=0.01" in capsys.readouterr().out


def test_the_wider_command_finds_a_moved_sweep_from_another_working_folder(sweep, capsys, monkeypatch):
    sweep("--vary=optim.lr=1e-3,1e-2")
    Path("s").rename("moved here")
    monkeypatch.chdir("moved here")
    assert main(["status", ".", "--json"]) == 0
    _, *arguments = shlex.split(json.loads(capsys.readouterr().out)["wider_command"])
    sweep.trained.clear()
    assert main(arguments) == 0 and sweep.trained == ["optim.lr=0.1"]


def test_a_sweep_that_must_begin_anew_ranks_its_runs(sweep):
    sweep("--vary=optim.lr=1e-3,1e-2", "checkpoint.resume=never")
    assert [run["rank"] for run in sweep.result["runs"]] == [2, 1]


@pytest.mark.parametrize("held_out", [[], ["data.val_path=null"]])
def test_a_run_that_ends_in_too_few_skipped_steps_for_a_spike_has_diverged(sweep, held_out):
    sweep("--vary=optim.lr=1e-2,1e6", "train.max_steps=3", *held_out)
    assert [run["state"] for run in sweep.result["runs"]] == ["finished", "diverged"]
    assert sweep.result["best"] == "optim.lr=0.01"


def test_a_best_run_that_has_learnt_nothing_is_called_so(sweep):
    assert "blind guess" in sweep("--vary=optim.lr=1e-7,1e-6")
    assert "blind guess" not in sweep("--vary=optim.lr=1e-7,1e-6,1e-2")


def test_a_stop_at_that_has_passed_is_refused_only_if_work_is_left(sweep):
    passed = "run.stop_at=2020-01-31T11:00Z"
    sweep("--vary=optim.lr=1e-3,1e-2")
    assert "The best is optim.lr=1e-2" in sweep("--vary=optim.lr=1e-3,1e-2", passed)
    assert not sweep.trained
    assert "which has passed" in sweep("--vary=optim.lr=1e-3,1e-2,3e-2", passed, status=2)
    assert "which has passed" in sweep("--vary=optim.lr=1e-3,1e-2", passed, "mode=precompile", status=2)


def test_render_refuses_a_sweep_whose_stop_at_has_passed(capsys):
    assert main(["render", "slurm", "--config=tiny", "--vary=run.seed=1,2", "run.stop_at=2020-01-31T11:00Z"]) == 2
    assert "which has passed" in capsys.readouterr().err


def test_all_runs_begin_from_the_same_checkpoint_of_a_parent(sweep, small_config):
    from_parent = ["model.config=null", "model.init_from=parent"]
    train_here(small_config, "run.dir=parent", "train.stop_after_steps=4")
    sweep("--vary=optim.lr=1e-3,1e-2", *from_parent, "train.stop_after_steps=2")

    train_here(small_config, "run.dir=parent")
    sweep("--vary=optim.lr=1e-3,1e-2", *from_parent)  # These runs have their weights already.
    assert sweep.result["best"] == "optim.lr=0.01"
    output = sweep("--vary=optim.lr=1e-3,1e-2,1e-4", *from_parent, status=2)
    assert "began from step-00000004" in output and "is now step-00000012" in output and not sweep.trained


def test_a_parent_that_is_still_training_is_refused(sweep, small_config):
    train_here(small_config, "run.dir=parent", "train.stop_after_steps=4")
    lease = Lease([open_folder("parent/checkpoints")])
    lease.acquire()
    try:
        output = sweep("--vary=optim.lr=1e-3,1e-2", "model.config=null", "model.init_from=parent", status=2)
    finally:
        lease.release()
    assert "which is still training" in output and not Path("s").exists()


def test_a_command_for_one_run_names_the_best_run_of_a_sweep(sweep, capsys):
    sweep("--vary=optim.lr=1e-3,1e-2")
    for command in ("export s --out=model", "eval s", "generate s --prompt=a", "show s --step=1", "rollback s --to=4"):
        assert main(command.split()) == 2
        assert f"The best is {Path.cwd()}/s/optim.lr=0.01\n" in capsys.readouterr().err


def test_a_sweep_goes_on_after_a_move_together_with_its_data(sweep, monkeypatch):
    Path("old").mkdir()
    for name in ("text", "other"):
        write_tokens(f"old/{name}", learnable_tokens(2000, seed=2))
    monkeypatch.chdir("old")
    sweep("--vary=optim.lr=1e-3", "data.path=text")
    monkeypatch.chdir("..")
    monkeypatch.chdir(Path("old").rename("new"))
    assert "data.path is " in sweep("--vary=optim.lr=1e-3,1e-2", "data.path=other", status=2)
    sweep("--vary=optim.lr=1e-3,1e-2", "data.path=text")
    assert sweep.trained == [sweep.result["best"]] == ["optim.lr=0.01"]


def test_a_sweep_that_release_0_3_0_left_half_finished_is_read_and_continued(sweep, capsys):
    """Never make the fixture anew."""
    shutil.copytree(ROOT / "tests/fixtures/sweep-0.3.0", ".", dirs_exist_ok=True)
    stored = json.loads(Path("s/sweep.json").read_text())
    assert main(["status", "s", "--json"]) == 0
    read = json.loads(capsys.readouterr().out)
    assert [run["state"] for run in read["runs"]] == ["finished", "diverged", "stopped"]
    assert read.keys() >= stored.keys() and read["runs"][0].keys() >= stored["runs"][0].keys()

    arguments = json.loads(Path("arguments.json").read_text())
    sweep(*arguments, "--vary=optim.lr=1e-2,1e30,3e-2,1e-3", config=None)
    assert sweep.trained == ["optim.lr=0.03", "optim.lr=0.001"]
    assert_same_curve("s/optim.lr=0.03", "unbroken", tolerance=1e-4)
    assert [run["rank"] for run in sweep.result["runs"]] == [2, None, 1, 3]
    assert sweep.result["runs"][0]["val_loss"] == stored["runs"][0]["val_loss"]


def test_a_result_that_release_0_3_0_has_recorded_is_read_without_its_checkpoints(capsys):
    shutil.copytree(ROOT / "tests/fixtures/sweep-0.3.0", ".", dirs_exist_ok=True)
    stored = json.loads(Path("s/sweep.json").read_text())["runs"][0]
    shutil.rmtree("s/optim.lr=0.01/checkpoints/step-00000010")
    shutil.copy("record-with-result.json", "s/optim.lr=0.01/checkpoints/sweep-run.json")
    assert main(["status", "s", "--json"]) == 0
    read = json.loads(capsys.readouterr().out)["runs"][0]
    assert all(read[key] == stored[key] for key in ("state", "scores", "step", "tokens"))
