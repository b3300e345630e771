import errno
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import pytest

from entrypoint import platforms
from entrypoint.platforms.slurm import first_host
from entrypoint.resolve import launcher, resolve_config
from tests.support.command import ROOT, trainer
from tests.support.sagemaker import write_tree
from trainer.errors import InputError


def place(**environment):
    found = platforms.detect(environment)
    return found.nodes, found.node_rank, found.master_addr, found.master_port


def on_sagemaker(hyperparameters, **tree):
    return resolve_config(None, [], platforms.detect(write_tree("ml", {"config": "tiny"} | hyperparameters, **tree)))


@pytest.mark.parametrize(
    ("hosts", "first"),
    [("a", "a"), ("a,b", "a"), ("n[007,010-012],z", "n007"), ("r[1-2]-n[03-04,9]", "r1-n03"), ("x-1,y[1-2]", "x-1")],
)
def test_the_first_of_a_slurm_node_list(hosts, first):
    assert first_host(hosts) == first


def test_slurm_uses_its_step_and_refuses_several_tasks_on_a_node():
    step = {"SLURM_STEP_NODELIST": "n[3-4]", "SLURM_STEP_NUM_NODES": "2", "SLURM_NODEID": "1", "SLURM_JOB_ID": "7"}
    assert place(**step, SLURM_JOB_NUM_NODES="9", RANK="5") == (2, 1, "n3", 20021)
    assert place(**step, MASTER_ADDR="other")[2] == "other"
    with pytest.raises(InputError, match="--ntasks-per-node=1"):
        place(**step, SLURM_STEP_NUM_TASKS="64")


def test_kubeflow_gives_the_nodes_but_not_the_ranks():
    variables = {"PET_NNODES": "4", "PET_NODE_RANK": "3", "PET_MASTER_ADDR": "job-0", "PET_NPROC_PER_NODE": "128"}
    assert place(**variables) == (4, 3, "job-0", 29500)
    assert platforms.detect(variables).procs_per_node is None
    assert place(PET_NNODES="2", RANK="1", WORLD_SIZE="64", MASTER_ADDR="m", MASTER_PORT="23456") == (2, 1, "m", 23456)
    with pytest.raises(InputError, match="elastic"):
        place(PET_NNODES="1:4")


@pytest.mark.parametrize(
    ("settings", "environment", "expected"),
    [
        ([], {}, "torchrun"),
        ([], {"RAY_ADDRESS": "head:6379"}, "ray"),
        ([], {"RAY_JOB_CONFIG_JSON_ENV_VAR": "{}"}, "ray"),
        ([], {"RAY_ADDRESS": "head:6379", "NNODES": "2"}, "torchrun"),
        (["mode=torchrun"], {"RAY_ADDRESS": "head:6379"}, "torchrun"),
        (["mode=precompile"], {"RAY_ADDRESS": "head:6379"}, "ray"),
        (["mode=precompile", "precompile.launcher=ray"], {}, "ray"),
    ],
)
def test_the_launcher_is_chosen(settings, environment, expected):
    platform = platforms.detect(environment)
    assert launcher(resolve_config("tiny", settings, platform), platform, environment) == expected


@pytest.mark.parametrize(
    "spelling",
    [
        {"optim.schedule": "wsd", "train.compile": "True", "data.path": "['/a b', '/c']", "optim.lr": "3e-4"},
        {"optim.schedule": '"wsd"', "train.compile": "true", "data.path": '["/a b", "/c"]', "optim.lr": '"3e-4"'},
    ],
)
def test_hyperparameters_arrive_however_the_sdk_quoted_them(spelling):
    config = on_sagemaker(spelling | {"data.tokenizer": "a b", "model.config": "1e3", "sagemaker_region": '"x"'})
    assert (config.optim.schedule, config.train.compile, config.optim.lr) == ("wsd", True, 0.0003)
    assert (config.data.path, config.data.tokenizer, config.model.config) == (("/a b", "/c"), "a b", "1e3")


def test_sagemakers_hosts_are_sorted_as_text_and_a_missing_interface_is_not_used():
    tree = write_tree("ml", hosts=["algo-2", "algo-10", "algo-1"], current="algo-2")
    assert place(**tree) == (3, 2, "algo-1", 7777)
    resources = Path("ml/input/config/resourceconfig.json")
    resources.write_text(resources.read_text().replace("eth0", "ethwe"))
    assert platforms.detect(tree).variables == {"NCCL_HOSTID": "algo-2"}


def test_channels_are_found_and_an_earlier_jobs_model_is_unpacked(tmp_path):
    Path("config.json").write_text("{}")
    with tarfile.open("model.tar.gz", "w:gz") as archive:
        archive.add("config.json")
    config = on_sagemaker({}, channels={"train": [], "validation": [], "model": ["model.tar.gz"]})
    data = f"{tmp_path}/ml/input/data"
    assert (config.data.path, config.data.val_path) == ((f"{data}/train",), (f"{data}/validation",))
    assert Path(config.model.init_from, "config.json").exists()
    assert config.checkpoint.dir == f"{tmp_path}/ml/checkpoints"


@pytest.mark.parametrize(("name", "inner"), [("llama.tgz", "."), ("llama.tar", "llama"), ("model.tar.gz", "llama")])
def test_an_archive_may_have_any_name_and_a_folder_around_its_files(name, inner):
    Path("llama").mkdir()
    Path("llama/config.json").write_text("{}")
    with tarfile.open(name, "w" if name.endswith(".tar") else "w:gz") as archive:
        archive.add("llama", inner)
    assert Path(on_sagemaker({}, channels={"model": [name]}).model.init_from, "config.json").exists()


def test_an_archives_links_become_copies_or_are_skipped(capsys):
    Path("model/blobs").mkdir(parents=True)
    Path("model/blobs/one").write_text("{}")
    Path("private").write_text("not in the archive")
    for name, target in {"config.json": "blobs/one", "out": Path("private").absolute(), "loop": "loop"}.items():
        Path("model", name).symlink_to(target)
    Path("model/hard").hardlink_to("model/blobs/one")
    with tarfile.open("model.tar.gz", "w:gz") as archive:
        archive.add("model", ".")
    folder = Path(on_sagemaker({}, channels={"model": ["model.tar.gz"]}).model.init_from)
    found = {str(path.relative_to(folder)): path.read_text() for path in folder.rglob("*") if not path.is_dir()}
    assert found == dict.fromkeys(["blobs/one", "config.json", "hard"], "{}")
    assert capsys.readouterr().err.count("a link to no file") == 2


def test_an_archive_that_fills_the_disk_is_named_and_leaves_nothing(tmp_path, monkeypatch):
    def fill_disk(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    Path("config.json").write_text("{}")
    with tarfile.open("model.tar.gz", "w:gz") as archive:
        archive.add("config.json")
    tree = write_tree("ml", channels={"model": ["model.tar.gz"]})
    monkeypatch.setattr(shutil, "copyfileobj", fill_disk)
    with pytest.raises(InputError, match="Cannot unpack .*model.tar.gz into .*No space left"):
        platforms.detect(tree)
    assert not list(Path().glob("model-*"))


def test_an_archive_that_reaches_outside_its_folder_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    Path("config.json").write_text("{}")
    with tarfile.open("model.tar.gz", "w:gz") as archive:
        archive.add("config.json", "../beside")
    with pytest.raises(InputError, match="beside would land outside"):
        on_sagemaker({}, channels={"model": ["model.tar.gz"]})
    assert not Path("beside").exists()


@pytest.mark.parametrize(
    ("tree", "cause"),
    [
        (
            {"hyperparameters": {"config": "tiny", "optim.lr": "3e-4x"}},
            "optim.lr (from the hyperparameters) is '3e-4x'",
        ),
        ({"channels": {"train": []}, "mode": "Pipe"}, "The channel train is in Pipe mode"),
    ],
)
def test_the_cause_of_a_failure_reaches_sagemaker(tree, cause):
    trainer("train", env=write_tree("ml", **tree), status=2)
    assert Path("ml/output/failure").read_text().startswith(cause)


def test_the_hostname_library_renames_the_host():
    subprocess.run(["cc", "-shared", "-fPIC", "-o", "library.so", ROOT / "docker/hostname.c"], check=True)
    environment = os.environ | {"LD_PRELOAD": "./library.so", "TRAINER_HOSTNAME": "algo-7"}
    command = [sys.executable, "-c", "import socket; print(socket.gethostname())"]
    assert subprocess.check_output(command, env=environment, text=True) == "algo-7\n"
