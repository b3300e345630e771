"""A run that would be lost with its container is refused, and a shell on a machine that lasts hears nothing of it."""

import json
import os
import subprocess
from pathlib import Path

import pytest

from entrypoint.checks.lasting import check_lasting, why_ephemeral
from entrypoint.cli import main
from entrypoint.host import devices, mounts
from entrypoint.launch import node
from entrypoint.launch.stopping import StopRequest
from entrypoint.platforms import base, detect
from entrypoint.resolve import make_job, resolve_config, shape_of
from tests.support.launch_files import SAGEMAKER
from tests.support.sagemaker import write_tree
from trainer.errors import Status

# For each folder: the source within its file system, and that file system's kind, as the kernel gives them.
MOUNTS = {
    "my\\040volume": ("/mnt/my\\040volume", "ext4"),
    "named": ("/var/lib/docker/volumes/runs/_data", "ext4"),
    "anonymous": (f"/var/lib/docker/volumes/{'b2e44e07' * 8}/_data", "ext4"),
    "claim": (f"/var/lib/docker/volumes/{'b2e44e07' * 8}/_data/local-path-provisioner/pvc-1_default_runs", "ext4"),
    "empty": ("/var/lib/kubelet/pods/8a6f1c2e/volumes/kubernetes.io~empty-dir/runs", "xfs"),
    "memory": ("/", "tmpfs"),
    "ml/input/data/fsx": ("/llama", "lustre"),
}
LONG = ("--config=llama3.1-8b-trn1", "data.path=/tokens")


@pytest.fixture(autouse=True)
def _in_a_container(tmp_path, monkeypatch):
    """On a machine that is a container, with those mounts."""
    lines = ["1 0 0:1 / / rw - overlay overlay rw"]
    for point, (source, kind) in MOUNTS.items():
        lines.append(f"2 1 8:1 {source} {tmp_path}/{point} rw,relatime master:1 - {kind} /dev/sda1 rw")
    Path("mountinfo").write_text("\n".join(lines) + "\n")
    Path("my volume").mkdir()
    Path("dockerenv").touch()
    monkeypatch.setattr(mounts, "MOUNT_TABLE", tmp_path / "mountinfo")
    monkeypatch.setattr(base, "CONTAINER_MARKS", [tmp_path / "dockerenv"])
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)


@pytest.fixture
def doctor(small_config, capsys):
    """Returns the status and what is not ok."""

    def doctor(*settings, config=small_config):
        status = main(["doctor", f"--config={config}", "parallel.device=cpu", "run.dir=run", *settings])
        lines = "".join(capsys.readouterr()).splitlines()
        return status, [line for line in lines if not line.startswith("ok")]

    return doctor


@pytest.fixture
def in_the_image(monkeypatch):
    monkeypatch.setenv(base.IMAGE_VARIABLE, "1")


@pytest.fixture
def on_sagemaker(monkeypatch, in_the_image):
    def on_sagemaker(**tree):
        monkeypatch.setenv("SAGEMAKER_BASE_DIR", write_tree("ml", **tree)["SAGEMAKER_BASE_DIR"])

    return on_sagemaker


def verdict(*arguments):
    """What the check says of the checkpoints of a job on the config's instance type: fail, warn or None."""
    named = next((word.removeprefix("--config=") for word in arguments if word.startswith("--")), None)
    platform = detect(os.environ)
    config = resolve_config(named, [word for word in arguments if not word.startswith("--")], platform)
    job = make_job(config, shape_of(config), platform, devices.assume(config.parallel, os.environ))
    levels = [each.level for each in check_lasting(job, platform) if each.text.startswith("checkpoint.dir")]
    return levels[0] if levels else None


def test_a_plain_shell_hears_nothing_of_mounts_or_a_grace_period(doctor):
    assert doctor() == (0, [])
    assert detect(os.environ).grace_s is None


@pytest.mark.parametrize(
    ("folder", "cause"),
    [("run", "not on a mount"), ("anonymous", "anonymous volume"), ("empty", "emptyDir"), ("memory", "in memory")],
)
def test_in_the_image_a_new_run_needs_storage_that_lasts(doctor, in_the_image, folder, cause):
    status, [line] = doctor(f"run.dir={folder}/run")
    assert status == 2 and cause in line and "checkpoint.dir=s3://" in line
    assert detect(os.environ).grace_s == 10  # That of docker stop.


@pytest.mark.parametrize(
    "setting",
    ["checkpoint.dir=my volume/saved", *(f"run.dir={each}/run" for each in ("my volume", "link", "named", "claim"))],
)
def test_checkpoints_on_a_mount_are_enough(doctor, in_the_image, setting):
    Path("link").symlink_to("my volume")
    assert doctor(setting) == (0, [])


def test_a_run_that_is_under_way_and_the_demo_go_on_with_a_warning(doctor, in_the_image):
    status, [line] = doctor(config="tiny")
    assert status == 0 and "not on a mount" in line
    Path("run/checkpoints/step-00000004").mkdir(parents=True)
    status, [line] = doctor()
    assert status == 0 and "not on a mount" in line


def test_another_image_is_refused_only_a_long_run_on_an_accelerator(doctor, monkeypatch):
    monkeypatch.setattr(os, "getpid", lambda: 1)
    status, [line] = doctor()
    assert status == 0 and "not on a mount" in line
    assert verdict(*LONG) == "fail"
    assert verdict(*LONG, "train.stop_after_steps=1") == "warn"
    monkeypatch.setenv(base.IMAGE_VARIABLE, "")
    assert verdict(*LONG) == "warn"


def test_the_waiver_leaves_the_warning_also_where_the_trainer_is_not_the_main_process(doctor, monkeypatch):
    monkeypatch.setenv(base.IMAGE_VARIABLE, "")
    status, [line] = doctor()
    assert status == 0 and "not on a mount" in line


def test_a_plain_sagemaker_job_runs_only_if_it_is_short_by_the_plan(on_sagemaker, capsys):
    on_sagemaker(synced=False)
    assert main(["plan", *LONG, "train.max_steps=1000", "--json"]) == 0
    steps_in_half_an_hour = int(1000 * 0.5 / json.loads(capsys.readouterr().out)["estimate"]["hours"])
    assert verdict(*LONG, f"train.max_steps={steps_in_half_an_hour}") == "warn"
    assert verdict(*LONG, f"train.max_steps={steps_in_half_an_hour + 1}") == "fail"
    assert verdict(*LONG, "train.epochs=1") == "fail"  # Its length is not known.


@pytest.mark.parametrize("folder", ["my volume/run", "ml/output/data/run", "ml/input/data/copied/run"])
def test_no_disk_of_a_sagemaker_instance_lasts(on_sagemaker, folder):
    on_sagemaker(channels={"copied": []})
    assert verdict(*LONG, f"checkpoint.dir={folder}") == "fail"


@pytest.mark.parametrize("settings", [[], ["checkpoint.dir=s3://bucket/run"], ["checkpoint.dir=ml/input/data/fsx/run"]])
def test_the_synced_folder_s3_and_a_file_system_last(on_sagemaker, settings):
    on_sagemaker(synced=not settings, channels={"fsx": []})
    assert verdict(*LONG, *settings) is None


def test_the_folder_of_a_checkpoint_config_is_the_default_and_the_only_one_that_lasts(on_sagemaker, tmp_path):
    on_sagemaker()
    Path("ml/input/config/checkpointconfig.json").write_text(json.dumps({"LocalPath": "/opt/ml/mine"}))
    assert resolve_config("tiny", [], detect(os.environ)).checkpoint.dir == f"{tmp_path}/ml/mine"
    assert verdict(*LONG) is None
    assert verdict(*LONG, "checkpoint.dir=ml/checkpoints") == "fail"


@pytest.mark.parametrize("command", ["train", "tune"])
def test_a_default_folder_that_the_job_has_made_itself_is_not_taken_for_synced(on_sagemaker, monkeypatch, command):
    on_sagemaker(synced=False)
    verdicts = []

    def run_until_killed(*_, **__):
        Path("ml/checkpoints").mkdir()
        verdicts.append(verdict(*LONG))  # What a start finds if this one gets no further.
        return Status.FAILED

    monkeypatch.setattr(node, "run", run_until_killed)
    monkeypatch.setattr(StopRequest, "listen", lambda _: None)
    main([command, "--config=tiny"])
    assert verdicts == ["fail"]


def test_sagemakers_disks_do_not_last_under_the_users_own_torchrun(on_sagemaker):
    on_sagemaker()
    platform = detect(os.environ | {"TORCHELASTIC_RUN_ID": "1", "LOCAL_WORLD_SIZE": "2"})
    assert why_ephemeral("my volume/run", platform) and not why_ephemeral("ml/checkpoints", platform)


def test_a_rendered_sagemaker_job_lasts(on_sagemaker, capsys):
    assert main(["render", "sagemaker", LONG[0], *SAGEMAKER, "data.path=s3://bucket/tokens"]) == 0
    request = json.loads(capsys.readouterr().out)
    on_sagemaker(hyperparameters=request["HyperParameters"], channels={"train": []}, synced=False)
    assert verdict() is None


@pytest.mark.skipif(not Path("/proc/self/mountinfo").exists(), reason="needs Linux")
@pytest.mark.parametrize("path", ["/", "/proc/self", "/dev/shm", "."])
def test_the_kernels_table_is_read_as_findmnt_reads_it(monkeypatch, path):
    monkeypatch.setattr(mounts, "MOUNT_TABLE", Path("/proc/self/mountinfo"))
    printed = subprocess.check_output(["findmnt", "--json", "--output=TARGET,FSTYPE,FSROOT", "--target", path])
    expected = json.loads(printed)["filesystems"][-1]
    assert mounts.mount_of(path) == mounts.Mount(Path(expected["target"]), expected["fstype"], expected["fsroot"])


def test_the_dockerfile_sets_the_variable():
    assert f" {base.IMAGE_VARIABLE}=1 " in (Path(__file__).parents[3] / "Dockerfile").read_text()
