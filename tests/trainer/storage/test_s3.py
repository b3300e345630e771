"""S3's requests and streams, against a server on loopback."""

import random
from pathlib import Path

import pytest
import tenacity

from tests.support.directory_bucket import directory_bucket
from tests.support.s3 import error
from trainer.runs.fence import fence_for
from trainer.storage import s3 as s3_requests
from trainer.storage.folder import open_folder


def test_retries_do_not_run_out(s3, monkeypatch):
    """AWS's own strategies stop retrying for good after about a hundred in a row."""
    monkeypatch.setattr(tenacity, "wait_random_exponential", lambda **_: tenacity.wait_none())
    folder = open_folder(s3.url)
    s3.fails = lambda method, path: True
    for _ in range(120):
        with pytest.raises(s3_requests.UnavailableError, match="503"):
            folder.read("a")
    s3.fails = lambda method, path: len(s3.requests) % 2
    folder.write("a", b"content")
    assert folder.read("a") == b"content" and len(s3.requests) == 244


def test_a_large_file_goes_in_parts_and_a_failed_one_leaves_none(s3, monkeypatch):
    monkeypatch.setattr(s3_requests, "PART_BYTES", 5 * 2**20)
    folder, content = open_folder(s3.url), random.Random(0).randbytes(11 * 2**20)
    folder.write("whole", content)
    assert s3.etags()["whole"][0].endswith('-3"') and folder.read("whole") == content
    with folder.open("whole") as stream:
        assert (stream.seek(-5, 2), stream.read(), stream.seek(7), stream.read(3)) == (
            len(content) - 5,
            content[-5:],
            7,
            content[7:10],
        )
    with pytest.raises(ZeroDivisionError), folder.create("broken") as stream:
        stream.write(content)
        raise ZeroDivisionError
    assert s3.keys() == ["whole"] and "Uploads" not in s3.client.list_multipart_uploads(Bucket=s3.bucket)


def test_a_bucket_is_read_with_no_credentials(s3, monkeypatch, tmp_path):
    s3.client.put_object(Bucket=s3.bucket, Key="open", Body=b"to all", ACL="public-read")
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(tmp_path))
    assert open_folder(s3.url).read("open") == b"to all"


def test_credentials_that_were_withheld_once_are_asked_for_again(s3, monkeypatch):
    import boto3

    s3.put("private", b"mine")
    answers, find = iter([None]), boto3.Session.get_credentials
    monkeypatch.setattr(boto3.Session, "get_credentials", lambda session: next(answers, find(session)))
    assert open_folder(s3.url).read("private") == b"mine" and s3.requests.count(("GET", f"/{s3.bucket}/private")) == 2


def test_a_takeover_in_a_directory_bucket_aborts_the_runs_uploads_on_every_page(s3):
    ours = ["run/step-00000001/a", "run/step-00000001/b", "run/rollback-1.json"]
    others = ["run/notes.txt", "run/branch/step-00000001/a"]
    for key in ours + others:
        s3.client.create_multipart_upload(Bucket=s3.bucket, Key=key)
    assert fence_for(open_folder(f"{directory_bucket(s3)}/run"), "token").take(b"token", replacing=None)
    assert s3.uploads() == others


def test_a_deletion_sends_etags_without_their_quotes(s3):
    def answer(request):
        if request.name == "DeleteObjects" and (b'<ETag>"' in request.body or b"<ETag>&" in request.body):
            return error(400, "MalformedXML")  # As AWS did in 2025.
        return None

    s3.answers = answer
    fence = fence_for(open_folder(s3.url), "token")
    fence.take(b"token", replacing=None)
    fence.guard(s3.url).write("file", b"content")
    fence.guard(s3.url).delete("file")
    fence.drop()
    assert s3.keys() == []


def test_a_conflict_repeats_a_plain_write_but_not_the_completion_of_an_upload(s3):
    names = []

    def answer(request):
        names.append(request.name)
        is_first_write = names == ["PutObject"]
        if is_first_write or request.name == "CompleteMultipartUpload":
            return error(409, "ConditionalRequestConflict")
        return None

    s3.answers = answer
    open_folder(s3.url).write(".owner.json", b"token")
    with pytest.raises(s3_requests.UnavailableError, match="409"):
        fence_for(open_folder(s3.url), "token").guard(s3.url).write("file", b"content")
    assert names.count("CompleteMultipartUpload") == 1 and s3.uploads() == []


def test_a_file_of_keys_is_read_again_once_they_have_expired(s3, monkeypatch):
    def write_keys(key_id):
        Path("keys").write_text(f"[default]\naws_access_key_id={key_id}\naws_secret_access_key=made-up\n")

    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(Path("keys").absolute()))
    write_keys("OLD")
    folder = open_folder(s3.url)
    folder.write("file", b"content")

    write_keys("NEW")
    s3.answers = lambda request: "=OLD/" in request.environ["HTTP_AUTHORIZATION"] and error(400, "ExpiredToken")
    assert folder.read("file") == b"content"


def test_keys_whose_stated_time_is_over_give_an_error_that_says_so(s3, monkeypatch):
    """`aws configure export-credentials` sets these variables."""
    monkeypatch.setenv("AWS_SESSION_TOKEN", "made-up")
    monkeypatch.setenv("AWS_CREDENTIAL_EXPIRATION", "2020-01-01T00:00:00+00:00")
    with pytest.raises(PermissionError, match="have expired"):
        open_folder(s3.url).read("file")
