"""From `--vary` to each run's config and folder."""

import argparse
import re
from pathlib import Path

import pytest

from entrypoint.cli import main
from entrypoint.platforms.base import Platform
from entrypoint.sweep.grid import resolve_grid


def grid(*vary, settings=(), config="tiny"):
    options = argparse.Namespace(config=config, settings=["run.dir=runs/s", *settings], vary=vary, aws_flags={})
    return resolve_grid(options, Platform("the test"))


@pytest.mark.parametrize(
    ("vary", "expected"),
    [
        ("optim.lr=1e-3,3e-5,auto", {"optim.lr=0.001": 0.001, "optim.lr=3e-05": 3e-5, "optim.lr=auto": "auto"}),
        ("train.max_tokens=200B", {"train.max_tokens=200000000000": 200 * 10**9}),
        ("model.scaled_init=yes,false", {"model.scaled_init=true": True, "model.scaled_init=false": False}),
        ("optim.clip_norm=null,1", {"optim.clip_norm=null": None, "optim.clip_norm=1.0": 1.0}),
        (
            "optim.betas=[0.9,0.95],[.9, .99]",
            {"optim.betas=0.9-0.95": [0.9, 0.95], "optim.betas=0.9-0.99": [0.9, 0.99]},
        ),
        ("model.overrides.hidden_size=64,1e3", {"hidden_size=64": 64, "hidden_size=1000": 1000}),
        ("data.path=./web/,[a]", {"data.path=web": ["web"], "data.path=a": ["a"]}),
    ],
)
def test_values_have_their_keys_type_and_name_the_run(vary, expected):
    key = vary.partition("=")[0]
    assert {member.name: member.values[key] for member in grid(vary).sweep.members} == expected


def test_any_path_gets_a_safe_and_readable_name_of_its_own():
    paths = ["s3://one/web", "s3://two/web", "../web", "/web", "Web", "web", "w e/b", "w-e-b", "é", "è", "[a,b]", "a-b"]
    paths += [f"/{letter}/{'x' * 200}/web" for letter in "ab"]
    names = [member.name for member in grid(f"data.path={','.join(paths)}").sweep.members]
    assert len({name.lower() for name in names}) == len(paths)
    assert all(re.fullmatch(r"data\.path=[\w.-]{1,40}", name, re.ASCII) for name in names)
    assert names[0].startswith("data.path=s3-one-web-")


def test_a_run_keeps_its_folder_however_the_grid_is_written():
    first = grid("optim.lr=1e-3,3e-3", "run.seed=1,2")
    second = grid("run.seed=2,1", "optim.lr=0.003,0.001")
    assert len(first.configs) == 4 and first.configs == second.configs


@pytest.mark.parametrize(
    ("settings", "checkpoints", "tensorboard"),
    [
        ([], "{here}/runs/s/run.seed=2/checkpoints", "{here}/runs/s/run.seed=2/tensorboard"),
        (["checkpoint.dir=s3://b/c/", "log.tensorboard_dir=/tb"], "s3://b/c/run.seed=2", "/tb/run.seed=2"),
        (["checkpoint.dir=${run.dir}/saved", "log.tensorboard_dir=null"], "{here}/runs/s/run.seed=2/saved", "None"),
    ],
)
def test_runs_write_to_their_own_folders_and_share_the_caches(settings, checkpoints, tensorboard):
    config = grid("run.seed=1,2", settings=settings).configs["run.seed=2"]
    here = Path.cwd()
    assert config.checkpoint.dir == checkpoints.format(here=here)
    assert str(config.log.tensorboard_dir) == tensorboard.format(here=here)
    assert (config.precompile.cache, config.data.cache) == (f"{here}/runs/compile-cache", f"{here}/runs/data-cache")


def test_references_follow_the_varied_key_and_a_callbacks_follow_the_runs_folder():
    Path("c.yaml").write_text(
        "model: {config: tiny}\noptim:\n  min_lr: ${optim.lr}\n"
        "train:\n  callbacks:\n  - class_path: a.B\n    init_args:\n      out: ${run.dir}/out\n"
    )
    config = grid("optim.lr=1e-3,0.5", config="c.yaml").configs["optim.lr=0.5"]
    assert config.optim.min_lr == 0.5
    assert config.train.callbacks[0]["init_args"]["out"] == f"{Path.cwd()}/runs/s/optim.lr=0.5/out"


def test_a_warning_about_all_runs_appears_once(capsys):
    grid("run.seed=1,2,3", settings=["optim.decay_fraction=0.3"])
    assert capsys.readouterr().err.count("has no effect") == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--vary=optim.lr"], "is not of the form KEY=V1,V2"),
        (["--vary=optim.lr=1e-3,"], "has an empty value"),
        (["--vary=optim.lr=1e-3,0.001"], "optim.lr one value twice: 1e-3 and 0.001"),
        (["--vary=optim.lr=1e-3,fast"], "optim.lr (from --vary) is 'fast'"),
        (["--vary=optim.lrr=1,2"], "Did you mean optim.lr?"),
        (["--vary=optim={lr: 1},{lr: 2}"], "optim, which is a section"),
        (["--vary=optim.lr=1", "--vary=optim.lr=2"], "names optim.lr twice"),
        (["--vary=optim.lr=1,2", "optim.lr=3"], "also sets optim.lr"),
        (["--vary=optim.lr=1,2", "optim={lr: 3}"], "also sets optim.lr"),
        (["--vary=optim.lr=1,2", "-l", "3"], "also sets optim.lr"),
        (["--vary=train.max_steps=1,2", "train.epochs=1"], "also sets train.epochs"),
        (["--vary=optim.lr=1,1e-3", "optim.min_lr=0.1"], "With optim.lr=1e-3: optim.min_lr is 0.1, above"),
        (["--vary=run.seed=1,2", "run.dir=runs/${run.seed}"], "run.dir refers to a varied key"),
        (["--vary=optim.min_lr=3e-3,${optim.lr}"], "give the same run"),
        (
            ["--vary=run.seed=1,2", "train.callbacks=[pytorch_lightning.callbacks.EarlyStopping]"],
            "EarlyStopping, but a sweep ranks only runs that finish their schedule",
        ),
        *(
            ([f"--vary={key}=1,2"], f"{key} cannot be varied")
            for key in ("run.dir", "mode", "parallel.nodes", "checkpoint.dir", "precompile.cache", "log.every_steps")
        ),
    ],
)
def test_a_mistake_is_refused_by_name(capsys, arguments, message):
    assert main(["sweep", "--config=tiny", *arguments]) == 2
    assert message in capsys.readouterr().err and not list(Path().iterdir())
