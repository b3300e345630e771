"""Token files that are read where they lie in S3. The same files on a disk give the right answers."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from tests.support.arrow import save_to_disk
from tests.support.in_place import upload
from tests.support.s3 import error
from tests.support.small import learnable_tokens, write_tokens
from trainer.config.schema import Config
from trainer.data.local_copies import make_local_copies, make_local_copy
from trainer.data.source import Source
from trainer.errors import InputError
from trainer.formats.token_manifest import UNFINISHED, TokenManifest

FIRST = "tokens-000000-0123456789abcdef"
SECOND = "tokens-000001-0123456789abcdef"
STRAY = "tokens-000000-fedcba9876543210"
MANIFEST = TokenManifest(2, 0, 5, 5, "bytes", "", vocab_size=258, begin_id=None, end_id=257, request="")


def tokens_of(source):
    return source.read(0, source.length).tolist()


@pytest.fixture(params=["on a disk", "in place", "copied"])
def opened(request, s3):
    """Opens what lies at a local path, in each of the ways in which it can reach a run."""

    def opened(path):
        if request.param == "on a disk":
            return Source(path, path)
        upload(Path(path).parts[0], s3.put)
        fetch = "copy" if request.param == "copied" else "auto"
        config = Config().updated({"data.cache": "cache", "data.fetch": fetch})
        return Source(make_local_copy(config, f"{s3.url}/{path}"), path)

    return opened


def write_parts():
    write_tokens(f"d/{FIRST}", [1, 2])
    write_tokens(f"d/{SECOND}", [3, 4, 5])
    replace(MANIFEST, parts={FIRST: 2, SECOND: 3}).write(Path("d"))


def test_files_come_in_one_order_whatever_their_names(opened):
    names = ["a", "a b", "a+b", "a-1", "a.1", "a/b", "a/b/c", "a0", "b%20", "ภาษา/ไทย"]
    for number, name in enumerate(names):
        write_tokens(f"d/{name}", [number], dtype=["uint16", "int32"][number % 2])
    write_tokens("d/.hidden/a", [99])
    write_tokens("d/empty", [])
    assert tokens_of(opened("d")) == list(range(len(names)))


@pytest.mark.parametrize("path", [f"d/{SECOND}", f"d/{SECOND}.bin", f"d/{SECOND}.idx"])
def test_one_pair_of_a_folder_can_be_named(opened, path):
    write_parts()
    source = opened(path)
    assert tokens_of(source) == [3, 4, 5] and source.is_prepared


def test_an_output_in_parts_is_read_as_its_manifest_lists_them(opened):
    write_parts()
    write_tokens(f"d/{STRAY}", [9])
    source = opened("d")
    assert tokens_of(source) == [1, 2, 3, 4, 5] and source.is_prepared


def test_an_output_that_has_lost_a_part_is_refused(opened):
    write_parts()
    Path(f"d/{SECOND}.bin").unlink()
    Path(f"d/{SECOND}.idx").unlink()
    with pytest.raises(InputError, match=f"{SECOND}.bin is missing, but its manifest lists it"):
        opened("d")


def test_a_users_own_pair_beside_the_parts_is_read(opened):
    write_parts()
    write_tokens("d/tokens-extra", [9])
    assert tokens_of(opened("d")) == [1, 2, 3, 4, 5, 9]


def test_another_tools_manifest_may_hold_anything(opened):
    write_tokens("d/tokens-00007-00100", [9])
    Path("d/manifest.json").write_text("[]")
    assert tokens_of(opened("d")) == [9]


def test_a_copy_with_parts_and_no_manifest_is_refused(opened):
    write_parts()
    Path("d/manifest.json").unlink()
    with pytest.raises(InputError, match="no manifest.json lies beside it"):
        opened("d")


def test_a_copy_with_a_manifest_and_none_of_its_parts_is_refused(opened):
    write_parts()
    Path("d/other").mkdir()
    shutil.copy("d/manifest.json", "d/other")
    with pytest.raises(InputError, match=f"other/{FIRST}.bin is missing"):
        opened("d")


@pytest.mark.parametrize("marked", ["d", "d/sub"])
def test_an_unfinished_output_is_refused(opened, marked):
    write_tokens(f"d/sub/{FIRST}", [1, 2])
    Path(marked, UNFINISHED).write_text("{}")
    with pytest.raises(InputError, match=f"{marked} is unfinished"):
        opened("d")


def test_an_output_is_whole_once_it_has_its_manifest(opened):
    write_parts()
    Path("d", UNFINISHED).write_text("{}")
    assert opened("d").length == 5


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda: Path("d/a.idx").unlink(), r"a\.idx.*A \.bin needs its \.idx"),
        (lambda: Path("d/a.bin").write_bytes(b"12"), r"a\.bin has 2 bytes, but its index describes 6"),
        (lambda: Path("d/a.idx").write_bytes(b""), r"a\.idx is not a Megatron index"),
        (lambda: Path("d/a.mask").write_bytes(b"1"), r"a\.mask has 1 bytes for 3 tokens"),
    ],
)
def test_damaged_files_are_refused_by_name(opened, damage, message):
    write_tokens("d/a", [1, 2, 3])
    damage()
    with pytest.raises(InputError, match=message):
        opened("d")


def test_digests_and_fingerprints_are_those_of_the_disk_and_take_few_requests(s3, monkeypatch):
    monkeypatch.setattr("trainer.data.digests._DIGEST_TOKENS", 2**15)
    monkeypatch.setattr("trainer.data.digests._DIGEST_WINDOWS", 16)  # These are the proportions of 4,000 large files.
    for number in range(5):
        write_tokens(f"d/{number}", learnable_tokens(20_000 + number, seed=number))
    upload("d", s3.put)
    local = Source("d", "d")
    fingerprints = [part.fingerprint for part in local.known_parts]  # Here they are read on their own.

    s3.requests.clear()
    remote = Source(f"{s3.url}/d", "d")
    assert remote.changed_file(local.file_digests) is None
    assert [part.fingerprint for part in remote.known_parts] == fingerprints
    windows_of_the_whole = 64 + 4  # A few of them span two files.
    assert len(s3.requests) <= 1.1 * (1 + 5 * (1 + 4) + windows_of_the_whole)


@pytest.fixture
def in_use(s3):
    write_tokens("d/a", range(60))
    upload("d", s3.put)
    return Source(f"{s3.url}/d", "d")


def test_a_sample_takes_one_request_for_its_own_bytes(in_use, s3):
    asked = []
    s3.answers = lambda request: asked.append((request.name, request.environ.get("HTTP_RANGE")))
    assert in_use.read(10, 27).tolist() == list(range(10, 27))
    assert set(asked) == {("GetObject", "bytes=20-53")}


@pytest.mark.parametrize("server_heeds_if_match", [True, False])
def test_an_object_that_changes_is_noticed(in_use, s3, server_heeds_if_match):
    if not server_heeds_if_match:
        s3.answers = lambda request: request.environ.pop("HTTP_IF_MATCH", None) and None
    s3.put("d/a.bin", Path("d/a.bin").read_bytes())
    assert in_use.read(0, 3).tolist() == [0, 1, 2]
    s3.put("d/a.bin", bytes(120))
    with pytest.raises(InputError, match=f"{s3.url}/d/a.bin has changed while it was in use"):
        in_use.read(0, 3)


def test_an_index_that_changes_is_noticed(in_use, s3):
    s3.put("d/a.idx", Path("d/a.idx").read_bytes()[:-1] + b"1")
    with pytest.raises(InputError, match="a.idx has changed"):
        in_use.stream.stored_starts(0, 3)


def test_an_object_that_vanishes_is_noticed(in_use, s3):
    s3.client.delete_object(Bucket=s3.bucket, Key="d/a.bin")
    with pytest.raises(OSError, match=f"{s3.url}/d/a.bin is gone"):
        in_use.read(0, 3)


def test_a_right_that_is_withdrawn_is_named(in_use, s3):
    s3.answers = lambda request: error(403, "AccessDenied")
    with pytest.raises(PermissionError, match="Allow s3:GetObject"):
        in_use.read(0, 3)


def test_only_other_formats_are_copied(s3):
    write_tokens("d/megatron/a", [1, 2, 3])
    Path("d/megatron/index.json").write_text(json.dumps({"notes": "This is no index of MDS shards."}))
    save_to_disk("d/arrow", np.ones((4, 8), int))
    upload("d", s3.put)
    shutil.rmtree("d")
    config = Config().updated({"data.path": [f"{s3.url}/d/megatron", f"{s3.url}/d/arrow"], "data.cache": "cache"})
    assert list(make_local_copies(config)) == [f"{s3.url}/d/arrow"]
    assert not list(Path().rglob("*.bin"))
