"""Copies from S3 into data.cache."""

import random
import shutil
import threading
import types
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from trainer.config.schema import Config
from trainer.data import fetching
from trainer.data.local_copies import make_local_copies
from trainer.errors import TrainerError
from trainer.storage.ranges import Reading

FILES = {"a.bin": random.Random(0).randbytes(10_500), "a.idx": b"", "b/c.bin": random.Random(1).randbytes(3000)}


@pytest.fixture
def fetch(s3, monkeypatch):
    monkeypatch.setattr(fetching, "ALONE", Reading(1000, 8))
    for name, content in FILES.items():
        s3.put(f"data/{name}", content)

    def fetch(**options):
        [local] = make_local_copies(
            Config().updated({"data.path": [f"{s3.url}/data"], "data.cache": "cache", "data.fetch": "copy"}), **options
        ).values()
        return {str(path.relative_to(local)): path.read_bytes() for path in Path(local).rglob("*") if path.is_file()}

    return fetch


def reads(s3):
    return sum(method == "GET" and path.endswith(".bin") for method, path in s3.requests)


def test_ranges_are_fetched_at_once(fetch, s3):
    together, first = threading.Barrier(7), iter([True] * 7)
    s3.fails = lambda method, path: (
        method == "GET" and path.endswith(".bin") and next(first, False) and together.wait(30) < 0
    )
    assert fetch() == FILES and not together.broken


def test_nodes_that_share_the_cache_fetch_each_byte_once(fetch, s3):
    with ThreadPoolExecutor(3) as nodes:
        assert list(nodes.map(lambda _: fetch(), range(3))) == [FILES] * 3
    assert reads(s3) == 14


def test_a_copy_that_was_cut_off_goes_on(fetch, s3):
    calls = iter(range(9, -1, -1))
    with pytest.raises(ZeroDivisionError):
        fetch(on_progress=lambda: 1 / next(calls))
    assert next(Path("cache").glob("*/.a.bin.partial")).stat().st_size == 10_000
    assert fetch() == FILES


def test_a_cache_that_is_too_small_is_refused_before_the_first_byte(fetch, s3, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: types.SimpleNamespace(free=13_000))
    with pytest.raises(TrainerError, match="more in data.cache"):
        fetch()
    assert reads(s3) == 0
