"""Megatron files are read through the storage interface, so alike from a disk and from S3."""

import pickle
from pathlib import Path

import numpy as np
import pytest

from tests.support.small import write_index
from trainer.errors import InputError
from trainer.formats.megatron import TokenFile
from trainer.storage.folder import LocalFolder, S3Folder
from trainer.storage.s3_errors import ConditionError, UnavailableError

LENGTHS = [5, 300, 41, 654]
IDS = np.random.default_rng(0).integers(0, 2**16, sum(LENGTHS)).astype("<u2")
MASK = np.arange(len(IDS)) % 3 > 0


@pytest.fixture
def local():
    Path("set").mkdir()
    IDS.tofile("set/tokens.bin")
    MASK.tofile("set/tokens.mask")
    write_index("set/tokens", LENGTHS, "uint16")
    return LocalFolder("set")


@pytest.fixture
def remote(s3, local):
    for name in local.files():
        s3.put(f"set/{name}", local.read(name))
    return S3Folder(f"{s3.url}/set")


def test_a_file_with_a_mask_gives_the_same_tokens_from_s3_as_from_a_disk(local, remote):
    for file in (TokenFile(local, "tokens"), TokenFile(remote, "tokens")):
        assert file.length == len(IDS)
        assert file.documents == len(LENGTHS)
        assert file.has_masks
        for start, stop in [(0, len(IDS)), (299, 347), (999, 1000), (7, 7)]:
            assert file.read(start, stop).tolist() == IDS[start:stop].tolist()
            assert file.counted(start, stop).tolist() == MASK[start:stop].tolist()
        assert file.starts(1, 346).tolist() == [5, 305]
        starts, lengths = file.examples()
        assert starts.tolist() == [0, 5, 305, 346]
        assert lengths.tolist() == LENGTHS


def test_a_read_from_s3_is_one_request_also_on_a_rank_that_was_sent_the_file(s3, remote):
    file = pickle.loads(pickle.dumps(TokenFile(remote, "tokens")))
    s3.requests.clear()
    assert file.read(10, 20).tolist() == IDS[10:20].tolist()
    assert s3.requests == [("GET", f"/{s3.bucket}/set/tokens.bin")]


def test_an_object_that_is_replaced_or_deleted_is_noticed(s3, remote):
    tokens = TokenFile(remote, "tokens")
    assert not tokens.file.has_changed()
    s3.put("set/tokens.bin", IDS[::-1].tobytes())  # It has the same size, and may have the same second.
    assert tokens.file.has_changed()
    with pytest.raises(ConditionError):
        tokens.read(0, 10)
    remote.delete("tokens.bin")
    with pytest.raises(OSError, match="set/tokens.bin is gone"):
        tokens.file.has_changed()


def test_in_s3_the_mask_may_be_missing_but_the_index_may_not(remote):
    remote.delete("tokens.mask")
    assert not TokenFile(remote, "tokens").has_masks
    remote.delete("tokens.idx")
    with pytest.raises(InputError, match=f"Cannot read {remote}/tokens.idx: .* needs its .idx"):
        TokenFile(remote, "tokens")


@pytest.mark.parametrize("suffix", [".idx", ".mask"])
def test_an_outage_is_not_taken_for_a_missing_file(s3, remote, suffix):
    s3.fails = lambda _, path: path.endswith(suffix)
    with pytest.raises(UnavailableError):
        TokenFile(remote, "tokens")
