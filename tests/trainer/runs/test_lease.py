import contextlib
import errno
import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from entrypoint.launch.lease_keeper import LeaseKeeper
from entrypoint.launch.stopping import StopRequest
from tests.support import faults
from tests.support.command import wait_until
from tests.support.small import saved_steps
from trainer.checkpoint.store import CheckpointStore
from trainer.checkpoint.writer import write_file
from trainer.config.schema import Config
from trainer.errors import TrainerError
from trainer.job import Attempts
from trainer.runs import lease
from trainer.runs.fence import LocalFence, fence_for
from trainer.runs.standby import Standby
from trainer.storage import s3 as s3_requests
from trainer.storage.folder import open_folder

pytestmark = pytest.mark.heavy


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


def test_of_jobs_that_start_together_one_gets_the_run(folder, monkeypatch):
    folder.write(lease.OWNER, json.dumps({"token": "old", "ended": True}).encode())
    leases, together = [lease.Lease([folder]) for _ in range(4)], threading.Barrier(4)
    faults.before(lease._Claim, "take", lambda _, old: old and together.wait(30), monkeypatch.setattr)
    with ThreadPoolExecutor(4) as threads:
        errors = [future.exception() for future in [threads.submit(each.acquire) for each in leases]]
    assert errors.count(None) == 1 and all("in use by another job" in str(error) for error in errors if error)
    winner = leases.pop(errors.index(None))
    for loser in leases:
        loser.release()
    winner.confirm()
    winner.guard(folder.url).write("mine", b"")
    winner.release()


def test_a_job_that_loses_the_race_in_the_middle_of_the_winners_write_leaves_its_record(monkeypatch):
    record, read = Path("run", lease.OWNER), Path.read_bytes
    record.parent.mkdir()
    record.touch()
    monkeypatch.setattr(Path, "read_bytes", lambda path: (record.write_text("winner"), read(path))[1])
    assert not fence_for(open_folder("run"), "late").take(b"late", replacing=b"old")
    assert record.read_text() == "winner"


def test_an_owner_whose_storage_is_slower_than_the_expiry_is_not_evicted(folder, monkeypatch):
    monkeypatch.setattr(lease, "EXPIRY_S", 0.2)
    monkeypatch.setattr(lease, "RENEW_EVERY_S", 0.4)
    owner = lease.Lease([folder])
    for method in ("take", "renew"):
        faults.before(type(fence_for(folder, "")), method, lambda *_: time.sleep(0.4), monkeypatch.setattr)
    owner.acquire()
    wait_until(lambda: (lease.read_owner(folder) or {}).get("expiry_s", 0) > 1)
    with pytest.raises(TrainerError, match="in use by another job"):
        lease.Lease([folder]).acquire()
    owner.confirm()
    owner.release()


def test_a_folder_that_cannot_be_written_does_not_silence_the_other(folder, tmp_path, monkeypatch):
    def fail_in_the_other(fence, _record):
        if fence.root.url.endswith("other"):
            raise OSError("planted")

    faults.before(LocalFence, "renew", fail_in_the_other, monkeypatch.setattr)
    owner = lease.Lease([open_folder(tmp_path / "other"), folder])
    owner.acquire()
    with pytest.raises(TrainerError, match="in use by another job"):
        lease.Lease([folder]).acquire()
    owner.release()


def test_a_record_that_someone_has_deleted_is_written_again(folder):
    owner = lease.Lease([folder])
    owner.acquire()
    folder.write("notes.txt", b"")
    folder.delete(lease.OWNER)
    wait_until(lambda: lease.read_owner(folder))
    owner.confirm()
    owner.release()


def contents(folder):
    return {name: folder.read(name) for name in folder.files(recursive=True)}, sorted(folder.folders())


@pytest.mark.parametrize("successor_lives", [True, False])
def test_a_thawed_job_changes_nothing_whichever_change_it_was_about_to_make(folder, monkeypatch, successor_lives):
    monkeypatch.setattr(lease, "EXPIRY_S", 0.2)
    monkeypatch.setattr(lease, "_SLOW_STORAGE_FACTOR", 0)
    monkeypatch.setattr(lease, "RENEW_EVERY_S", 1000)  # As if frozen.
    monkeypatch.setattr(s3_requests, "PART_BYTES", 2**23)
    old, new = lease.Lease([folder]), lease.Lease([folder])
    old.acquire()
    step = old.guard(folder.url) / "step-00000001"
    under_way = contextlib.ExitStack()
    stream = under_way.enter_context(step.create("begun"))
    stream.write(bytes(2**23 + 1))  # On S3 it has passed its check by now.

    new.acquire()
    (new.guard(folder.url) / "step-00000001").delete("begun")
    (new.guard(folder.url) / "step-00000001").write("theirs", b"new")
    if not successor_lives:
        new.release()
    before = contents(folder)
    for change in [
        lambda: (stream.write(b"more"), under_way.close()),
        lambda: step.write("theirs", b"old"),
        lambda: step.write("manifest.json", b"old"),
        lambda: write_file(step, "theirs", [b"old"]),
        lambda: write_file(old.guard(folder.url) / "step-00000002", "shard", [b"old"]),
        lambda: step.delete("theirs"),
        lambda: step.delete_all(["theirs"]),
    ]:
        with contextlib.suppress(OSError):
            change()
    with pytest.raises(TrainerError, match="has taken over"):
        old.confirm()
    old.release()
    assert contents(folder) == before
    new.release()


def test_a_deletion_on_s3_names_the_version_that_was_listed(s3, monkeypatch):
    owner, asked = lease.Lease([open_folder(s3.url)]), []
    owner.acquire()
    (step := owner.guard(f"{s3.url}/step-00000001")).write("shard", b"mine")
    etag = s3.etags()["step-00000001/shard"][0]
    faults.before(s3_requests.Bucket, "delete", lambda _, objects: asked.extend(objects), monkeypatch.setattr)
    step.delete("shard")
    assert asked == [{"Key": "step-00000001/shard", "ETag": etag}]
    owner.release()


def test_a_job_that_is_frozen_as_it_clears_a_save_on_s3_deletes_none_of_its_successors_copies(s3, monkeypatch):
    monkeypatch.setattr(lease, "_is_alive", lambda owner: False)
    monkeypatch.setattr(lease, "RENEW_EVERY_S", 1000)
    names = ["unfinished", "config.yaml", "metrics.jsonl", "tokenizer.json", "tokenizer.model"]

    def begin_a_save():
        owner = lease.Lease([open_folder(s3.url)])
        owner.acquire()
        store = CheckpointStore(owner.guard(s3.url))
        store.begin(4)
        for name in names[1:]:
            write_file(store.folder(4), name, [b"the same in both jobs"])
        return owner, store

    old, store = begin_a_save()
    delayed = []
    with monkeypatch.context() as patches:  # Its deletions have passed their check, and reach S3 later.
        patches.setattr(s3_requests.Bucket, "delete", lambda _, objects: delayed.extend(objects))
        store.remove(4)
    assert {item["Key"] for item in delayed} == {f"step-00000004/{name}" for name in names}

    open_folder(f"{s3.url}/step-00000004").delete("unfinished")  # So the successor writes a mark of its own.
    new, _ = begin_a_save()
    etags = s3.etags()
    assert all(item["ETag"] != etags[item["Key"]][0] for item in delayed)  # S3 then leaves the object alone.
    old.release()
    new.release()


def leave_record(folder, job, **more):
    folder.write(lease.OWNER, json.dumps({"token": "of a lost node", "job": job} | more).encode())


@pytest.mark.parametrize("ended", [False, True], ids=["killed", "ended by a lost peer"])
def test_a_standby_keeps_the_run_until_its_job_goes_on_or_gives_up(folder, ended):
    leave_record(folder, "job", ended=ended)
    with Standby(folder, lambda: "job"):
        wait_until(lambda: folder.read(lease.STANDBY))
        with pytest.raises(TrainerError, match="in use by another job"):
            lease.Lease([folder]).acquire()
        restart = lease.Lease([folder], "job")
        restart.acquire(restarting=True)
        restart.confirm()
        restart.release()
    wait_until(lambda: folder.files() == {})


def test_only_a_standby_that_will_start_the_job_again_keeps_a_run_that_was_given_back(folder):
    for outlasts_release in (True, False):
        owner = lease.Lease([folder], "job")
        owner.acquire()
        with Standby(folder, lambda: "job", outlasts_release=outlasts_release):
            wait_until(lambda: folder.read(lease.STANDBY))
            owner.release()
            if outlasts_release:
                with pytest.raises(TrainerError, match="in use by another job"):
                    lease.Lease([folder]).acquire()
            else:
                time.sleep(0.5)
                last_record = folder.read(lease.STANDBY)
                time.sleep(0.5)
                assert folder.read(lease.STANDBY) == last_record
        wait_until(lambda: folder.files() == {})


def test_a_dead_standby_is_waited_out_and_one_whose_job_has_lost_the_run_counts_for_nothing(folder, monkeypatch):
    monkeypatch.setattr(lease, "EXPIRY_S", 0.3)
    leave_record(folder, "old")
    folder.write(lease.STANDBY, json.dumps({"job": "old"}).encode())
    successor = lease.Lease([folder], "new")
    successor.acquire()
    with Standby(folder, lambda: "old"):  # A node of the old job has thawed.
        successor.release(for_restart=True)
        time.sleep(0.3)
        assert lease.STANDBY not in folder.files()
        restart = lease.Lease([folder], "new")
        restart.acquire(restarting=True)
        restart.release()


def test_a_restart_goes_on_after_its_own_attempts_and_a_refused_job_but_not_after_a_successor(folder, monkeypatch):
    folder.write("checkpoint", b"")
    (first := lease.Lease([folder], "job")).acquire()
    with monkeypatch.context() as patches:  # As when a renewal that was under way comes between.
        patches.setattr(type(fence_for(folder, "")), "_write" if "s3:" in folder.url else "renew", lambda *_: False)
        first.release(for_restart=True)
    (second := lease.Lease([folder], "job")).acquire(restarting=True)
    second.release(for_restart=True)
    for refused in (True, False):
        (other := lease.Lease([folder], "other")).acquire()
        other.release(puts_back=refused)
        restart = lease.Lease([folder], "job")
        with contextlib.nullcontext() if refused else pytest.raises(TrainerError, match="has taken over"):
            restart.acquire(restarting=True)
        restart.release(for_restart=True)


def test_the_entrypoint_keeps_the_run_between_attempts_and_the_next_takes_it_in_mid_renewal(folder, monkeypatch):
    config = Config().updated({"run.dir": folder.url, "checkpoint.dir": folder.url})
    (crashed := lease.Lease([folder], "job")).acquire()
    crashed.release(for_restart=True)
    with StopRequest() as stop, LeaseKeeper(config, stop, active=True) as keeper:
        keeper.hold(Attempts("job", owns_run=True))
        with pytest.raises(TrainerError, match="in use by another job"):
            lease.Lease([folder]).acquire()
        # From here on only the test renews, just before each of 8 tries. It takes all slots from the keeper's threads.
        [claim] = keeper._lease._claims
        for _ in range(lease._RENEWALS_AT_ONCE):
            claim.renewals.acquire()
        renewals = [keeper._lease.confirm] * 8
        faults.before(lease._Claim, "take", lambda *_: renewals and renewals.pop()(), monkeypatch.setattr)
        (restart := lease.Lease([folder], "job")).acquire(restarting=True)
        assert not renewals
    restart.confirm()
    restart.release()
    assert folder.files() == {}


def test_a_killed_save_that_has_filled_the_disk_makes_room_for_the_lease(train, monkeypatch):
    (cut_off := Path("run/checkpoints/step-00000004")).mkdir(parents=True)
    for name in ("unfinished", "__0_0.distcp"):
        (cut_off / name).touch()

    def fail_while_full(*_):
        if cut_off.exists():
            raise OSError(errno.ENOSPC, "planted")

    faults.before(LocalFence, "take", fail_while_full, monkeypatch.setattr)
    train("train.max_steps=1")
    assert saved_steps() == [1]
