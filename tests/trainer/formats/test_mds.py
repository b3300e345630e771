"""MDS folders. mosaicml-streaming 0.13 wrote tests/fixtures/mds, and its reader gave what expected.json holds."""

import bz2
import json
import shutil
import tracemalloc
from pathlib import Path

import pyarrow
import pytest

from entrypoint.cli import main
from tests.support.command import ROOT
from tests.support.small import assert_same_curve, write_tokens
from trainer.config.schema import Config
from trainer.data.local_copies import make_local_copies
from trainer.data.source import Source
from trainer.errors import InputError
from trainer.formats.mds import Shard
from trainer.storage.folder import open_folder

FIXTURES = ROOT / "tests/fixtures/mds"
TOKENS = json.loads((FIXTURES / "expected.json").read_text())


def tokens_of(path):
    copies = make_local_copies(Config().updated({"data.path": [str(path)], "data.cache": "cache"}))
    source = Source(copies.get(str(path), str(path)), "x")
    return source.read(0, source.length).tolist()


@pytest.mark.parametrize("name", ["bytes", "int32-zstd", "any-gz", "fixed-bz2", "bytes-br", "int32-snappy", "merged"])
def test_the_tokens_are_those_that_mosaicmls_reader_gives(name, capsys):
    assert tokens_of(FIXTURES / name) == tokens_of(FIXTURES / name) == TOKENS
    assert capsys.readouterr().out.count("Unpacking") == 1


def test_a_run_on_mds_in_s3_equals_one_on_token_files(train, s3):
    for path in (FIXTURES / "int32-zstd").iterdir():
        open_folder(f"{s3.url}/data/train").write(path.name, path.read_bytes())
    train(f"data.path={write_tokens('plain', TOKENS)}", "run.dir=files")
    train(f"data.path={s3.url}/data/train", "train.stop_after_steps=5")
    train(f"data.path={FIXTURES / 'bytes'}")
    assert_same_curve("run", "files", tolerance=0)
    with pytest.raises(InputError, match="holds MDS folders: train"):
        tokens_of(f"{s3.url}/data")


@pytest.mark.parametrize(
    ("name", "file", "change", "cause"),
    [
        ("bytes", "shard.00001.mds", None, "is missing, though index.json lists it"),
        ("bytes", "shard.00001.mds", lambda content: content[:-9], "but index.json says"),
        ("bytes", "shard.00001.mds", lambda content: content[:-8] + b"\7" + content[-7:], "does not have the sha1"),
        ("int32-zstd", "shard.00000.mds.zstd", lambda content: content[:-9], "truncated or damaged"),
        ("bytes", "index.json", lambda content: content[:99], "is truncated"),
        ("bytes", "index.json", None, "no whole index.json"),
        ("bytes", "index.json", lambda content: content.replace(b'["bytes"]', b'["pkl"]'), "can run code"),
        ("masked", "index.json", bytes, "has masked positions, by its loss_mask column"),
        ("chat", "index.json", bytes, "trainer prepare makes token files"),
    ],
)
def test_what_cannot_be_read_is_refused_by_name(name, file, change, cause):
    path = Path(shutil.copytree(FIXTURES / name, "data"), file)
    path.write_bytes(change(path.read_bytes())) if change else path.unlink()
    with pytest.raises(InputError, match=cause):
        tokens_of("data")


@pytest.mark.parametrize(
    ("name", "record", "flags"),
    [
        ("text", lambda n: {"text": f"Text é {n}"}, []),
        ("masked", lambda n: {"input_ids": [1, n, 2], "labels": [-100, n, 2]}, []),
        ("chat", lambda n: {"prompt": f"{n}?", "response": f"{n}!"}, ["--chat-template=instruction"]),
    ],
)
def test_prepare_reads_text_and_conversations_and_leaves_pickles_alone(name, record, flags):
    Path("same.jsonl").write_text("".join(f"{json.dumps(record(n))}\n" for n in range(12)))
    for split in ("train", "val"):
        shutil.copytree(FIXTURES / name, f"splits/{split}")
    for source, out in (("splits", "ours"), ("same.jsonl", "expected")):
        assert main(["prepare", str(source), "--tokenizer=bytes", f"--out={out}", *flags]) == 0
    assert tokens_of("ours") == tokens_of("expected")


CODECS = {"bz2": "bz2", "gz": "gzip", "zstd": "zstd", "br": "brotli", "snappy": "snappy"}


def pack(content, kind):
    return bz2.compress(content) if kind == "bz2" else pyarrow.compress(content, CODECS[kind], asbytes=True)


def unpack(packed, kind, listed_size):
    return Shard("shard.mds", listed_size, {}, kind, "packed", {}).unpack("packed", packed, "data")


@pytest.mark.parametrize("kind", CODECS)
def test_a_shard_is_unpacked_no_further_than_its_index_says(kind):
    packed = pack(bytes(2**23), kind)
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match="data/packed"):
            unpack(packed, kind, listed_size=1000)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < 2**22


@pytest.mark.parametrize("kind", CODECS)
def test_a_shard_that_is_cut_or_has_another_size_than_its_index_says_is_refused(kind):
    content = bytes(range(250)) * 4
    packed = pack(content, kind)
    assert unpack(packed, kind, listed_size=1000) == content
    for listed_size in (999, 1001, 2**60):
        with pytest.raises(InputError, match="data/packed"):
            unpack(packed, kind, listed_size)
    for length in range(len(packed)):
        with pytest.raises(InputError, match="data/packed"):
            unpack(packed[:length], kind, listed_size=1000)
