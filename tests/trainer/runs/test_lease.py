import json
from pathlib import Path

import pytest

from tests.support import faults
from tests.support.small import saved_steps
from trainer.errors import TrainerError
from trainer.runs import lease
from trainer.util.storage import open_folder


@pytest.fixture(params=["folder", "s3"])
def folder(request, tmp_path, monkeypatch):
    """Its owners seem to be on other machines, so only their renewals tell whether they live."""
    monkeypatch.setattr(lease, "_is_alive", lambda owner: None)
    monkeypatch.setattr(lease, "RENEW_EVERY_S", 0.05)
    return open_folder(f"{request.getfixturevalue('s3').url}/run" if request.param == "s3" else tmp_path)


def test_a_living_owner_is_not_displaced_and_a_released_folder_is_free(folder):
    first, second = lease.Lease([folder]), lease.Lease([folder])
    first.acquire()
    with pytest.raises(TrainerError, match="in use by another job"):
        second.acquire()
    second.release()
    first.confirm()
    first.release()
    assert folder.files() == {}


def test_a_dead_owner_is_waited_out(folder, monkeypatch):
    monkeypatch.setattr(lease, "EXPIRY_S", 0.3)
    folder.write(lease.OWNER, json.dumps({"token": "old", "host": "gone", "pid": 1, "renewed_at": 0}).encode())
    successor = lease.Lease([folder])
    assert lease.sees_token(folder, successor.acquire())
    successor.release()


def test_a_job_that_was_displaced_commits_nothing(train, monkeypatch):
    rival = json.dumps({"token": "rival", "host": "elsewhere", "pid": 7})

    def take_over(step, *_):
        if step == 8:
            Path("run/checkpoints", lease.OWNER).write_text(rival)

    monkeypatch.setattr(lease, "RENEW_EVERY_S", 1000)
    faults.before_step(take_over, monkeypatch.setattr)
    with pytest.raises(TrainerError, match="process 7 on elsewhere.*taken over"):
        train("checkpoint.every_steps=8")
    assert saved_steps() == [] and Path("run/checkpoints", lease.OWNER).read_text() == rival
