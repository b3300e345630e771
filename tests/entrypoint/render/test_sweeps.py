"""`trainer render --vary`."""

import json
from pathlib import Path

import pytest
import yaml

from entrypoint.cli import main
from entrypoint.commands import sweep
from tests.support.launch_files import SAGEMAKER, fake_program, run_script
from trainer.errors import Status

VARIED = [
    "--vary=optim.betas=[0.9, 0.95],[0.9,0.99]",
    "--vary=model.overrides.num_hidden_layers=1,2",
    "--vary=train.epochs=1,2",
]
JOB = ["--config=tiny", "--image=image:1", "model.overrides.hidden_size=64"]


def words_of_docker(render):
    docker = fake_program("docker")
    assert run_script(render("docker", *JOB, *VARIED)).returncode == 0
    return docker()[0]


def words_of_slurm(render):
    srun = fake_program("srun")
    assert run_script(render("slurm", *JOB, *VARIED), SLURM_CPUS_ON_NODE="1").returncode == 0
    return srun()[0]


def words_of_kuberay(render):
    config_map = next(yaml.safe_load_all(render("kuberay", "--single-job", *JOB, *VARIED)))
    Path("config.yaml").write_text(config_map["data"]["config.yaml"])
    trainer = fake_program("trainer")
    assert run_script(config_map["data"]["job.sh"]).returncode == 0
    return trainer()[-1]


def words_of_sagemaker(render):
    job = json.loads(render("sagemaker", *JOB, *VARIED, *SAGEMAKER, "parallel.instance_type=trn1.2xlarge"))
    settings = [f"{key}={value}" for key, value in job["HyperParameters"].items() if "sagemaker_" not in key]
    return [*job["AlgorithmSpecification"]["ContainerArguments"], *settings]


@pytest.mark.parametrize("words_of", [words_of_docker, words_of_slurm, words_of_kuberay, words_of_sagemaker])
def test_the_launch_file_starts_the_same_runs_as_the_command(render, monkeypatch, words_of):
    def runs_of(*arguments):
        grids = []
        monkeypatch.setattr(sweep, "run_sweep", lambda grid, *_: grids.append(grid) or Status.DONE)
        assert main(arguments) == 0
        return {name: (each.model, each.optim, each.train.epochs) for name, each in grids[0].configs.items()}

    monkeypatch.setattr("entrypoint.launch.stopping.StopRequest.listen", lambda _: None)
    words = words_of(render)
    runs = runs_of(*words[words.index("sweep") :])
    assert len(runs) == 8 and runs == runs_of("sweep", JOB[0], JOB[2], *VARIED)


def test_a_save_of_any_run_counts_as_progress(render):
    script = render("slurm", "--config=tiny", "run.dir=s", "--vary=run.seed=1,2")
    [function] = [line for line in script.splitlines() if line.startswith("saves()")]
    for name in ("a", "b"):
        Path("s", name).mkdir(parents=True)
        Path("s", name, "events.jsonl").write_text('{"time": 0, "event": "saved"}\n')
    assert run_script(f"{function}\nsaves").stdout == "2\n"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["kuberay", "--vary=run.seed=1,2"], "--vary needs --single-job"),
        (["docker", "--vary=data.path=a,b"], "--vary names data.path"),
        (["docker", "--vary=optim.lr=1,2", "optim.min_lr=${optim.lr}"], "optim.min_lr follows a varied key"),
        (["docker", "--vary=train.global_batch_size=16,7"], "train.global_batch_size"),
    ],
)
def test_a_sweep_that_the_file_would_get_wrong_is_refused(render, arguments, message):
    render(*arguments, "--config=tiny", status=2)
    assert message in render.warnings
