"""A damaged compressed file gives all of its documents, or an error. It never gives only some of them."""

import bz2
import gzip
import io
import json
import lzma
import tracemalloc
from pathlib import Path

import pyarrow
import pytest
from pyarrow import parquet
from xopen import zstd

from tests.trainer.prepare.test_documents import texts_in
from trainer.errors import InputError
from trainer.prepare.inputs import find_inputs

TEXTS = [f"Document {number}" for number in range(6)]
LINES = [json.dumps({"text": text}).encode() + b"\n" for text in TEXTS]
PACKERS = {
    "gz": gzip.compress,
    "bz2": bz2.compress,
    "xz": lzma.compress,
    "zst": lambda content: zstd.compress(content, options={zstd.CompressionParameter.checksum_flag: 1}),
}


def as_arrow():
    table = pyarrow.table({"text": TEXTS})
    content = io.BytesIO()
    with pyarrow.ipc.new_stream(content, table.schema) as stream:
        stream.write_table(table)
    return content.getvalue()


def as_parquet(**options):
    content = io.BytesIO()
    parquet.write_table(pyarrow.table({"text": TEXTS}), content, **options)
    return content.getvalue()


def streams_of(codec):
    return [PACKERS[codec](b"".join(LINES[first : first + 2])) for first in (0, 2, 4)]


def read(name, content):
    Path(name).write_bytes(content)
    [source] = find_inputs([name], Path("out"))
    return texts_in(source)


def is_refused(name, content):
    """Returns whether the file is refused. If it is not, it must give every document."""
    try:
        texts = read(name, content)
    except InputError:
        return True
    assert texts == TEXTS
    return False


@pytest.mark.parametrize("codec", PACKERS)
def test_a_changed_byte_anywhere_loses_no_document_in_silence(codec):
    packed = b"".join(streams_of(codec))
    assert read(f"a.jsonl.{codec}", packed) == TEXTS
    refusals = 0
    for at in range(len(packed)):
        damaged = bytearray(packed)
        damaged[at] ^= 0x55
        refusals += is_refused(f"a.jsonl.{codec}", damaged)
    assert refusals > 0.8 * len(packed)  # The others hit a field that decides nothing, such as gzip's time.


@pytest.mark.parametrize("codec", PACKERS)
def test_a_file_that_ends_inside_a_stream_is_refused(codec):
    first, second, third = streams_of(codec)
    for length in range(len(first)):
        assert is_refused(f"a.txt.{codec}", first[:length]), length
    for length in range(1, len(third)):
        assert is_refused(f"a.jsonl.{codec}", first + second + third[:length]), length


@pytest.mark.parametrize("codec", PACKERS)
@pytest.mark.parametrize("tail", [b"x", b"damage" * 9, bytes(2**21) + b"damage"], ids=["byte", "short", "after zeros"])
def test_other_bytes_after_the_last_stream_are_refused(codec, tail):
    assert is_refused(f"a.jsonl.{codec}", b"".join(streams_of(codec)) + tail)


def test_zeros_in_place_of_a_bzip2_stream_are_refused():
    first, second, third = streams_of("bz2")
    assert is_refused("a.jsonl.bz2", first + bytes(len(second)) + third)


@pytest.mark.parametrize(("codec", "between"), [("xz", 8), ("xz", 2**17), ("bz2", 0), ("gz", 0)])
def test_padding_is_no_damage(codec, between):
    assert read(f"a.jsonl.{codec}", bytes(between).join(streams_of(codec)) + bytes(512)) == TEXTS


@pytest.mark.parametrize("codec", PACKERS)
@pytest.mark.parametrize(("suffix", "write"), [("arrow", as_arrow), ("parquet", as_parquet)])
def test_a_compressed_table_is_checked_to_its_end(codec, suffix, write):
    packed = PACKERS[codec](write())
    assert read(f"a.{suffix}.{codec}", packed) == TEXTS
    assert is_refused(f"a.{suffix}.{codec}", packed[:-2])
    assert is_refused(f"a.{suffix}.{codec}", packed + b"damage")


def test_the_checksum_of_a_parquet_page_is_verified():
    content = as_parquet(compression="none", write_page_checksum=True)
    assert is_refused("a.parquet", content.replace(b"Document 3", b"Dokument 3"))


def test_a_shard_with_no_index_is_unpacked_only_as_far_as_its_rows_go():
    packed = bz2.compress(bytes(2**22)) * 32
    tracemalloc.start()
    try:
        assert is_refused("shard.00000.mds.bz2", packed)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < 2**25
