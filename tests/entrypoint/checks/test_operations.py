"""A start tries its storage's operations, and refuses at once what cannot work."""

import errno
import json
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from entrypoint.cli import main
from entrypoint.launch import supervisor
from entrypoint.launch.stopping import StopRequest
from tests.support.command import ROOT
from tests.support.directory_bucket import directory_bucket
from tests.support.mounted_bucket import MOUNTPOINT, mount
from tests.support.s3 import RIGHTS, error
from tests.support.small import write_tokens
from trainer.runs import disk_rehearsal, s3_rehearsal
from trainer.runs.lease import Lease
from trainer.runs.rehearsal import RehearsalError
from trainer.storage.folder import open_folder

A_CHECKPOINT = "run/step-00000004/manifest.json"


@pytest.fixture
def begin(small_config, monkeypatch, capsys):
    """Runs `train` up to where it starts its ranks. Returns the status, which is 0 if it got there, and stderr."""
    monkeypatch.setattr(supervisor, "supervise", lambda *_: 0)
    monkeypatch.setattr(StopRequest, "listen", lambda _: None)

    def begin(*settings):
        status = main(["train", f"--config={small_config}", "run.dir=run", *settings])
        return status, capsys.readouterr().err

    return begin


def put_tokens(s3):
    write_tokens("tokens/a", [1] * 2000)
    for path in Path("tokens").iterdir():
        s3.put(str(path), path.read_bytes())
    return f"data.path={s3.url}/tokens"


def test_a_sound_disk_passes_in_silence_and_keeps_nothing(begin):
    assert begin() == (0, "")
    assert not list(Path().iterdir())


@pytest.mark.parametrize("key", ["run.dir", "checkpoint.dir", "precompile.cache", "data.cache"])
def test_mountpoint_is_refused_for_each_folder_that_is_written(begin, monkeypatch, request, key):
    bucket = mount(monkeypatch, "bucket", MOUNTPOINT)
    settings = [f"{key}=bucket/new/folder"]
    if key == "precompile.cache":
        settings.append("train.compile=true")
    if key == "data.cache":
        settings += [put_tokens(request.getfixturevalue("s3")), "data.fetch=copy"]
    status, said = begin(*settings)
    assert status == 2 and f"error: {key} " in said and "cannot rename a folder" in said and "Mountpoint" in said
    assert not list(bucket.iterdir())


def test_a_cache_that_the_job_does_not_use_may_lie_on_mountpoint(begin, monkeypatch):
    mount(monkeypatch, "bucket", MOUNTPOINT)
    assert begin("data.cache=bucket/data", "precompile.cache=bucket/graphs") == (0, "")


def test_data_that_is_read_in_place_needs_no_cache(begin, monkeypatch, s3):
    mount(monkeypatch, "bucket", MOUNTPOINT)
    assert begin("data.cache=bucket/data", put_tokens(s3)) == (0, "")


@pytest.mark.parametrize("obstacle", ["a read-only folder", "a file"])
def test_a_compile_cache_that_cannot_be_written_refuses_only_a_new_run(begin, obstacle):
    if obstacle == "a file":
        Path("cache").touch()
    elif os.getuid() == 0:
        pytest.skip("root can write to any folder")
    else:
        Path("cache").mkdir(mode=0o555)
    settings = ["precompile.cache=cache", "train.compile=true"]
    status, said = begin(*settings)
    assert status == 2 and "error: precompile.cache " in said and "cannot be written" in said

    Path("run/checkpoints/step-00000004").mkdir(parents=True)
    status, said = begin(*settings)
    assert status == 0 and "Only a run that is under way" in said


def test_a_mount_inside_the_run_is_tried_too(begin, monkeypatch):
    mount(monkeypatch, "run/checkpoints", MOUNTPOINT)
    status, said = begin()
    assert status == 2 and "error: checkpoint.dir " in said and "checkpoint.dir=s3://" in said


@pytest.mark.parametrize(
    ("operation", "status_under_way"), [("rename a folder", 2), ("rename a file", 2), ("append", 0), ("rewrite", 0)]
)
def test_each_operation_is_tried_and_a_run_that_can_still_save_goes_on(begin, monkeypatch, operation, status_under_way):
    disk = mount(monkeypatch, "run", {operation: errno.ENOTSUP})
    status, said = begin()
    assert status == 2 and f"cannot {operation}" in said
    assert not list(disk.iterdir())

    Path("run/checkpoints/step-00000004").mkdir(parents=True)
    status, said = begin()
    assert status == status_under_way and f"cannot {operation}" in said


@pytest.mark.parametrize("number", [errno.ENOSPC, errno.EDQUOT, errno.EIO, errno.ESTALE])
def test_a_fault_of_the_disk_that_may_pass_is_left_to_the_ranks(begin, monkeypatch, number):
    disk = mount(monkeypatch, "run", {"create": number})
    status, said = begin()
    assert status == 0 and os.strerror(number) in said
    assert not list(disk.iterdir())


def test_a_sound_bucket_passes_in_silence_and_the_policy_has_the_rights_that_it_took(begin, s3):
    names = set()
    s3.answers = lambda request: names.add(request.name)
    assert begin(f"checkpoint.dir={s3.url}/run") == (0, "")
    assert names == set().union(*RIGHTS.values())
    assert s3.keys() == s3.uploads() == []

    policy = json.loads((ROOT / "deploy/aws/s3-policy.json").read_text())
    allowed = {action for statement in policy["Statement"] for action in statement["Action"]}
    assert allowed == {*RIGHTS, "s3express:CreateSession"}


@pytest.mark.parametrize("right", ["s3:ListBucket", "s3:GetObject", "s3:PutObject", "s3:DeleteObject"])
def test_a_missing_right_is_refused_by_name(begin, s3, right):
    s3.deny(right)
    status, said = begin(f"checkpoint.dir={s3.url}/run")
    assert status == 2 and f"Allow {right} " in said
    s3.deny()
    assert s3.keys() == s3.uploads() == []


@pytest.mark.parametrize(("right", "expected"), [("s3:PutObject", 2), ("s3:DeleteObject", 0)])
def test_a_run_that_is_under_way_is_refused_only_if_it_cannot_save(begin, s3, right, expected):
    s3.put(A_CHECKPOINT, b"")
    s3.deny(right)
    status, said = begin(f"checkpoint.dir={s3.url}/run")
    assert status == expected and f"Allow {right} " in said
    assert s3.keys() == [A_CHECKPOINT]


@pytest.mark.parametrize("right", ["s3:ListBucketMultipartUploads", "s3:AbortMultipartUpload"])
def test_a_role_that_cannot_abort_uploads_is_warned_and_can_take_the_run(begin, s3, right):
    s3.deny(right)
    status, said = begin(f"checkpoint.dir={s3.url}/run")
    assert status == 0 and right in said
    lease = Lease([open_folder(f"{s3.url}/run")])
    lease.acquire()
    lease.release()
    s3.deny()
    assert s3.keys() == s3.uploads() == []


@pytest.mark.parametrize("right", ["s3:ListBucket", "s3:GetObject"])
@pytest.mark.parametrize("pair", ["", "/a"], ids=["a folder", "a prefix"])
def test_data_that_cannot_be_read_is_refused(begin, s3, right, pair):
    setting = put_tokens(s3) + pair
    assert begin(setting) == (0, "")
    s3.deny(right)
    status, said = begin(setting)
    assert status == 2 and "error: The data " in said and f"Allow {right} " in said


@pytest.mark.parametrize("name", ["a", "a.bin", "a.idx"])
def test_a_pair_is_tried_by_its_real_file_however_it_is_named(s3, name):
    put_tokens(s3)
    source = open_folder(f"{s3.url}/tokens/{name}")

    def deny_reading(is_denied):
        def answer(request):
            if request.name == "GetObject" and is_denied(request.environ["PATH_INFO"]):
                return error(403, "AccessDenied")
            return None

        s3.answers = answer

    deny_reading(lambda path: not path.endswith(("/a.bin", "/a.idx")))
    s3_rehearsal.rehearse_reading(source)
    deny_reading(lambda path: path.endswith("/a.bin"))
    with pytest.raises(RehearsalError, match="Allow s3:GetObject"):
        s3_rehearsal.rehearse_reading(source)


def refusing_every_etag(request):
    return (
        error(412, "PreconditionFailed") if request.name == "PutObject" and "HTTP_IF_MATCH" in request.environ else None
    )


def ignoring(header):
    def answer(request):
        request.environ.pop(header, None)

    return answer


def lacking(name, part=b""):
    return lambda request: error(501, "NotImplemented") if request.name == name and part in request.body else None


@pytest.mark.parametrize(
    ("answers", "cause"),
    [
        (ignoring("HTTP_IF_MATCH"), "ignores the condition"),
        (ignoring("HTTP_IF_NONE_MATCH"), "ignores the condition"),
        (refusing_every_etag, "whose condition holds"),
        (lacking("PutObject"), "PutObject with 501"),
        (lacking("CompleteMultipartUpload"), "CompleteMultipartUpload with 501"),
        (lacking("DeleteObjects", b"<ETag>"), "DeleteObjects with 501"),
    ],
)
def test_a_server_without_conditions_is_refused(begin, s3, answers, cause):
    s3.answers = answers
    status, said = begin(f"checkpoint.dir={s3.url}/run")
    assert status == 2 and cause in said and "conditional writes" in said
    assert s3.keys() == s3.uploads() == []


@pytest.mark.parametrize("from_request", [0, 10, 25])
def test_an_outage_does_not_end_a_start_and_a_later_one_removes_what_it_left(begin, s3, monkeypatch, from_request):
    settings = [put_tokens(s3), f"checkpoint.dir={s3.url}/run"]
    tokens = s3.keys()
    s3.requests.clear()
    s3.fails = lambda method, path: len(s3.requests) > from_request
    status, said = begin(*settings)
    assert status == 0 and "503" in said

    s3.fails = lambda method, path: False
    monkeypatch.setattr("trainer.runs.rehearsal._ABANDONED_AFTER_S", -1)
    assert begin(*settings) == (0, "")
    assert s3.keys() == tokens and s3.uploads() == []


def test_only_an_old_scratch_folder_is_removed_from_a_disk(begin):
    for name in (".rehearsal-1700000000-ab", ".rehearsal-9700000000-ab", ".rehearsal-notes"):
        Path("run", name, "folder").mkdir(parents=True)
    assert begin() == (0, "")
    assert sorted(path.name for path in Path("run").iterdir()) == [".rehearsal-9700000000-ab", ".rehearsal-notes"]


@pytest.mark.parametrize("place", ["disk", pytest.param("s3", marks=pytest.mark.heavy)])
def test_nodes_that_start_together_disturb_neither_each_other_nor_a_save(request, tmp_path, place):
    folder = open_folder(f"{request.getfixturevalue('s3').url}/run" if place == "s3" else tmp_path)

    def rehearse(_):
        return s3_rehearsal.rehearse_run(folder) if place == "s3" else disk_rehearsal.rehearse_run(tmp_path)

    lease = Lease([folder])
    lease.acquire()
    with (lease.guard(folder.url) / "step-00000000").create("shard") as stream, ThreadPoolExecutor(6) as nodes:
        stream.write(bytes(2**24 + 1))  # On S3, the upload has now begun.
        list(nodes.map(rehearse, range(6)))
    lease.confirm()
    lease.release()
    assert folder.files(recursive=True) == {"step-00000000/shard": 2**24 + 1}


def test_a_directory_bucket_passes_or_names_its_own_right(begin, s3):
    setting = f"checkpoint.dir={directory_bucket(s3)}/run"
    as_it_was = s3.answers
    s3.answers = lambda request: error(403, "AccessDenied")
    status, said = begin(setting)
    assert status == 2 and "Allow s3express:CreateSession" in said
    s3.answers = as_it_was
    assert begin(setting) == (0, "")


@pytest.mark.parametrize(
    ("code", "fix"), [("InvalidAccessKeyId", "Check the AWS keys"), ("RequestTimeTooSkewed", "clock")]
)
def test_a_refusal_that_is_not_about_rights_says_so(begin, s3, code, fix):
    s3.answers = lambda request: error(403, code)
    status, said = begin(f"checkpoint.dir={s3.url}/run")
    assert status == 2 and fix in said and "Allow" not in said


def test_a_host_with_no_source_of_credentials_is_refused(begin, s3, monkeypatch, tmp_path):
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(tmp_path))
    s3.deny(*RIGHTS)
    status, said = begin(f"checkpoint.dir={s3.url}/run")
    assert status == 2 and "no AWS credentials" in said


def test_temporary_keys_get_a_warning_and_expired_ones_a_refusal(begin, s3, monkeypatch):
    monkeypatch.setenv("AWS_SESSION_TOKEN", "made-up")
    status, said = begin(f"checkpoint.dir={s3.url}/run")
    assert status == 0 and "will expire" in said
    s3.answers = lambda request: error(400, "ExpiredToken")
    status, said = begin(f"checkpoint.dir={s3.url}/run")
    assert status == 2 and "have expired" in said and "use a role" in said
