"""`prepare` and `export` refuse an --out on which they would fail, before they do any work."""

import errno
from pathlib import Path

import pytest

from entrypoint.cli import main
from tests.support.mounted_bucket import MOUNTPOINT, mount

PREPARE = ["prepare", "text.txt", "--tokenizer=bytes"]


@pytest.fixture(autouse=True)
def _text(_in_scratch_folder):
    Path("text.txt").write_text("text " * 200)


@pytest.mark.parametrize("command", [PREPARE, ["export", "run"]], ids=["prepare", "export"])
def test_mountpoint_is_refused(monkeypatch, capsys, command):
    bucket = mount(monkeypatch, "bucket", MOUNTPOINT)
    assert main([*command, "--out=bucket/new"]) == 2
    said = capsys.readouterr().err
    assert "--out (bucket/new)" in said and "Mountpoint" in said
    assert not list(bucket.iterdir())


def test_only_prepare_needs_to_append(monkeypatch, capsys, unbroken):
    mount(monkeypatch, "disk", {"append": errno.ENOTSUP})
    assert main([*PREPARE, "--out=disk/tokens"]) == 2
    assert "cannot append to a file" in capsys.readouterr().err
    assert main(["export", str(unbroken), "--out=disk/model"]) == 0


def test_finished_token_files_may_lie_on_mountpoint(monkeypatch):
    lacking = {}
    mount(monkeypatch, "bucket", lacking)
    assert main([*PREPARE, "--out=bucket/tokens"]) == 0
    lacking.update(MOUNTPOINT)
    assert main([*PREPARE, "--out=bucket/tokens"]) == 0
