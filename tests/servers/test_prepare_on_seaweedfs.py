"""`prepare --out s3://...` against a real server: SeaweedFS."""

from pathlib import Path

import pytest

from tests.servers.test_seaweedfs import BUCKET, _server, bucket  # noqa: F401
from tests.support.command import Started, trainer
from tests.support.s3_outputs import assert_same_groups, assert_same_source, documents, json_lines

pytestmark = pytest.mark.servers

URL = f"s3://{BUCKET}"
PREPARE = ["prepare", "--tokenizer=bytes", "--workers=2"]


def test_a_killed_command_continues_and_leaves_only_the_token_files(bucket):  # noqa: F811
    for number in range(4):
        bucket.put(f"text/{number}.jsonl", json_lines(documents(1500, str(number), repeats=100)))
    command = [*PREPARE, f"{URL}/text"]
    killed = Started([*command, f"--out={URL}/web"])
    killed.wait_for(bucket.uploads)  # Only the pair of token files is large enough to go up in parts.
    killed.kill()
    assert bucket.has("web/.unfinished.json") and not bucket.has("web/manifest.json")

    assert "4 of 4 files are tokenized" in trainer(*command, f"--out={URL}/web")
    trainer(*command, "--out=web")
    assert_same_source(f"{URL}/web", "web")
    assert not bucket.uploads() and not [name for name in bucket.names("web") if name.startswith(".")]


def test_groups_get_a_source_each_and_a_reader_may_only_repeat_the_command(bucket):  # noqa: F811
    Path("a.jsonl").write_bytes(json_lines(documents(100)))
    command = [*PREPARE, "a.jsonl", "--split-by=lang"]
    as_reader = {"AWS_ACCESS_KEY_ID": "reader"}
    assert "does not let this job" in trainer(*command, f"--out={URL}/languages", env=as_reader, status=2)
    trainer(*command, f"--out={URL}/languages")
    trainer(*command, f"--out={URL}/languages", env=as_reader)
    trainer(*command, "--out=languages")
    assert_same_groups(f"{URL}/languages", "languages")
