"""Training on s3://, against a real server: SeaweedFS."""

import json
import re
from pathlib import Path

import boto3
import psutil
import pytest
import yaml
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

from tests.support.command import Started, held_at, reached, release, wait_until
from tests.support.in_place import mix_at, upload, write_mix
from tests.support.servers import own_network, program
from tests.support.small import assert_same_curve, saved_steps, stored_tensors, write_tokens
from trainer.config import schema
from trainer.data.local_copies import make_local_copy
from trainer.data.source import Source
from trainer.errors import InputError
from trainer.runs.fence import fence_for
from trainer.storage import s3 as s3_requests
from trainer.storage.folder import open_folder

pytestmark = pytest.mark.servers

ENDPOINT = "http://127.0.0.1:8333"
BUCKET = "training"
SECRET = "not-a-real-secret"
IDENTITIES = {"writer": ["Admin", "Read", "Write", "List"], "reader": ["Read", "List"]}


class Bucket:
    """What boto3 sees of the bucket, with none of the trainer's code."""

    def __init__(self):
        settings = Config(retries={"total_max_attempts": 1})
        keys = {"aws_access_key_id": "writer", "aws_secret_access_key": SECRET}
        self.client = boto3.client("s3", "us-east-1", endpoint_url=ENDPOINT, config=settings, **keys)

    def is_ready(self):
        try:
            if not self.client.list_buckets().get("Buckets"):
                self.client.create_bucket(Bucket=BUCKET)
            self.put("ready", b"The volume server has joined.")
        except (BotoCoreError, ClientError):
            return False
        return True

    def put(self, key, content):
        self.client.put_object(Bucket=BUCKET, Key=key, Body=content)

    def names(self, folder):
        """Returns the files and the folders that lie directly in a folder."""
        listing = self.client.list_objects_v2(Bucket=BUCKET, Prefix=f"{folder}/", Delimiter="/")
        files = [item["Key"] for item in listing.get("Contents", [])]
        folders = [item["Prefix"] for item in listing.get("CommonPrefixes", [])]
        return sorted(name.removeprefix(f"{folder}/") for name in files + folders)

    def has(self, key):
        return bool(self.client.list_objects_v2(Bucket=BUCKET, Prefix=key).get("Contents"))

    def uploads(self):
        return [item["Key"] for item in self.client.list_multipart_uploads(Bucket=BUCKET).get("Uploads", [])]


@pytest.fixture(scope="module")
def _server(tmp_path_factory):
    weed = program("weed")
    folder = tmp_path_factory.mktemp("seaweedfs")
    identities = [
        {"name": name, "credentials": [{"accessKey": name, "secretKey": SECRET}], "actions": actions}
        for name, actions in IDENTITIES.items()
    ]
    (folder / "identities.json").write_text(json.dumps({"identities": identities}))
    arguments = ["server", f"-dir={folder}", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false"]
    arguments += ["-master.volumeSizeLimitMB=64", "-volume.max=100"]
    arguments += ["-s3", f"-s3.config={folder}/identities.json", "-s3.port.iceberg=0"]
    with own_network():
        server = Started(arguments, program=[weed])
        try:
            bucket = Bucket()
            bucket.server = psutil.Process(server.process.pid)
            server.wait_for(bucket.is_ready)
            yield bucket
        finally:
            server.kill()


@pytest.fixture
def bucket(_server, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", ENDPOINT)
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "writer")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", SECRET)
    return _server


def upload_data(bucket, small_config):
    """Returns the settings that name the small config's data in the bucket."""
    data = yaml.safe_load(Path(small_config).read_text())["data"]
    for key in ("path", "val_path"):
        for suffix in (".bin", ".idx"):
            bucket.put(f"{key}/tokens{suffix}", Path(data[key] + suffix).read_bytes())
    return [f"data.{key}=s3://{BUCKET}/{key}" for key in ("path", "val_path")]


def test_a_run_outlasts_a_second_job_and_a_kill_and_leaves_only_its_checkpoints(bucket, start, small_config, unbroken):
    settings = [*upload_data(bucket, small_config), f"checkpoint.dir=s3://{BUCKET}/run", "checkpoint.keep=2"]
    first = start(*settings, faults=held_at(6)).wait_for(reached(6))
    wait_until(lambda: bucket.has("run/step-00000004/manifest.json"))
    assert "is in use by another job" in start(*settings, "run.dir=second").expect(1)

    first.kill()
    assert "unfinished uploads" not in first.output  # The rehearsal has found that they can be aborted.
    assert bucket.has("run/.owner.json")
    # What a kill in the middle of the next save would have left.
    bucket.put("run/step-00000008/unfinished", b"")
    bucket.client.create_multipart_upload(Bucket=BUCKET, Key="run/step-00000008/__0_0.distcp")
    assert bucket.uploads()

    assert "after step 4" in start(*settings, "run.dir=elsewhere").expect(0)
    assert_same_curve("elsewhere", unbroken, tolerance=0)
    assert bucket.names("run") == ["step-00000008/", "step-00000012/"]
    assert bucket.uploads() == []


def test_data_that_is_read_in_place_gives_the_local_run_through_a_kill_and_an_outage(bucket, start):
    write_mix()
    upload("mix", bucket.put)
    layout = ["parallel.procs_per_node=4", "parallel.tp=2", "parallel.pp=2"]
    start(*layout, *mix_at("mix"), "run.dir=local").expect(0)

    settings = [*layout, *mix_at(f"s3://{BUCKET}/mix"), "run.hang_timeout_s=8"]
    first = start(*settings, faults=held_at(6)).wait_for(reached(6))
    wait_until(lambda: saved_steps() == [4])
    first.kill()

    second = start(*settings, faults=held_at(7) | {"short_read_ahead": {}}).wait_for(reached(7))
    bucket.server.suspend()  # It takes connections, and answers nothing.
    try:
        release()
        second.wait_for("for data from S3")
    finally:
        bucket.server.resume()
    output = second.expect(0)
    assert "after step 4" in output and "The data has come from S3" in output and "Restarting" not in output
    assert_same_curve("run", "local", tolerance=0)
    ours, theirs = (stored_tensors(f"{run}/checkpoints/step-00000012") for run in ("run", "local"))
    assert ours.keys() == theirs.keys() and all(ours[name].equal(theirs[name]) for name in ours)
    assert not Path("data-cache").exists()


@pytest.mark.parametrize("name", ["a", "a.bin"])
def test_a_pair_that_is_replaced_or_deleted_is_noticed(bucket, name):
    write_tokens("pair/a", range(40))
    upload("pair", bucket.put)
    source = Source(make_local_copy(schema.Config(), f"s3://{BUCKET}/pair/{name}"), name)
    assert source.read(3, 6).tolist() == [3, 4, 5]
    bucket.put("pair/a.bin", bytes(80))
    with pytest.raises(InputError, match="a.bin has changed"):
        source.read(3, 6)
    bucket.client.delete_object(Bucket=BUCKET, Key="pair/a.bin")
    with pytest.raises((OSError, InputError), match="a.bin (is gone|has changed)"):
        source.read(3, 6)


def test_a_role_that_can_only_read_is_refused_before_any_rank_starts(bucket, start, small_config):
    settings = [*upload_data(bucket, small_config), f"checkpoint.dir=s3://{BUCKET}/refused", "run.max_restarts=3"]
    output = start(*settings, env={"AWS_ACCESS_KEY_ID": "reader"}).expect(2)
    assert re.fullmatch(r"error: checkpoint.dir .*PutObject with 403 .*Allow s3:PutObject .*\n", output)
    assert bucket.names("refused") == [] and not list(Path().iterdir())


def test_a_deletion_spares_a_file_that_has_been_replaced(bucket):
    folder = open_folder(f"s3://{BUCKET}/deleting")
    folder.write("file", b"old")
    listed = {"Key": "deleting/file", "ETag": folder.objects()["file"]["ETag"]}
    folder.write("file", b"new")
    with pytest.raises(OSError, match="was not deleted"):
        folder.bucket.delete([listed])
    assert folder.read("file") == b"new"


def test_an_owner_cannot_finish_its_upload_after_a_takeover(bucket, monkeypatch):
    monkeypatch.setattr(s3_requests, "PART_BYTES", 5 * 2**20)
    folder = open_folder(f"s3://{BUCKET}/takeover")
    owner = fence_for(folder, "first")
    assert owner.take(b"first", replacing=None)
    with pytest.raises(FileNotFoundError), (owner.guard(folder.url) / "step-00000001").create("shard") as stream:
        stream.write(bytes(5 * 2**20 + 1))  # The upload has begun, and has passed its check.
        assert fence_for(folder, "second").take(b"second", replacing=b"first")
    assert not bucket.has("takeover/step-00000001/shard")
