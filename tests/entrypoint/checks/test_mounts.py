"""A run that would be lost with its container is refused, and a shell on a machine that lasts hears nothing of it."""

import os
from pathlib import Path

import pytest

from entrypoint.checks import storage
from entrypoint.cli import main
from entrypoint.platforms import base, detect


@pytest.fixture
def doctor(small_config, tmp_path, monkeypatch, capsys):
    """On a machine that is a container, with a volume in ./my volume. Returns the status and what is not ok."""
    Path("my volume").mkdir()
    Path("mounts").write_text(f"overlay / overlay rw 0 0\n/dev/sda {tmp_path}/my\\040volume ext4 rw 0 0\n")
    Path("dockerenv").touch()
    monkeypatch.setattr(storage, "MOUNTS", tmp_path / "mounts")
    monkeypatch.setattr(base, "CONTAINER_MARKS", [tmp_path / "dockerenv"])
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)

    def doctor(*settings, config=small_config):
        status = main(["doctor", f"--config={config}", "parallel.device=cpu", "run.dir=run", *settings])
        lines = "".join(capsys.readouterr()).splitlines()
        return status, [line for line in lines if not line.startswith("ok")]

    return doctor


@pytest.fixture
def in_the_image(monkeypatch):
    monkeypatch.setenv(base.IMAGE_VARIABLE, "1")


def test_a_plain_shell_hears_nothing_of_mounts_or_a_grace_period(doctor):
    assert doctor() == (0, [])
    assert detect(os.environ).grace_s is None


def test_in_the_image_a_new_run_needs_a_mount(doctor, in_the_image):
    status, [line] = doctor()
    assert status == 2 and "not on a mount" in line and "--volume" in line
    assert detect(os.environ).grace_s == 10  # That of docker stop.


@pytest.mark.parametrize("setting", ["run.dir=my volume/run", "checkpoint.dir=my volume/saved", "run.dir=link/run"])
def test_checkpoints_on_a_mount_are_enough(doctor, in_the_image, setting):
    Path("link").symlink_to("my volume")
    assert doctor(setting) == (0, [])


def test_a_run_that_is_under_way_and_the_demo_go_on_with_a_warning(doctor, in_the_image):
    status, [line] = doctor(config="tiny")
    assert status == 0 and "not on a mount" in line
    Path("run/checkpoints/step-00000004").mkdir(parents=True)
    status, [line] = doctor()
    assert status == 0 and "not on a mount" in line


def test_the_main_process_of_another_image_is_warned(doctor, monkeypatch):
    monkeypatch.setattr(os, "getpid", lambda: 1)
    status, [line] = doctor()
    assert status == 0 and "not on a mount" in line


def test_the_dockerfile_sets_the_variable():
    assert f" {base.IMAGE_VARIABLE}=1 " in (Path(__file__).parents[3] / "Dockerfile").read_text()
