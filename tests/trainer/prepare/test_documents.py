"""Files as people really save them. Each gives the clean file's documents, or an error with file, line and cause."""

import bz2
import csv
import gzip
import io
import json
import lzma
import struct
import tarfile
import zipfile
from pathlib import Path

import pyarrow
import pytest
from pyarrow import feather, parquet
from xopen import zstd as zstandard

from trainer.errors import InputError
from trainer.prepare.documents import DocumentReader
from trainer.prepare.inputs import find_inputs
from trainer.prepare.options import Options
from trainer.prepare.readers import records
from trainer.tokens.tokenizer import load_tokenizer

TEXTS = ['One, "quoted"; and\ta tab.\nA second line.', "ภาษาไทย ] \u2028 0123", "  spaces  "]
BYTES = load_tokenizer("bytes")
RECORDS = [{"id": index, "text": text} for index, text in enumerate(TEXTS)]
LINES = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)


def table(delimiter=",", header=("id", "text")):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator="\n").writerows([header, *enumerate(TEXTS)])
    return text.getvalue()


def as_parquet(records):
    content = io.BytesIO()
    parquet.write_table(pyarrow.Table.from_pylist(records), content)
    return content.getvalue()


def zstd(text):
    return pyarrow.compress(text.encode(), "zstd", asbytes=True)


def as_arrow(records):
    content, table = io.BytesIO(), pyarrow.Table.from_pylist(records)
    with pyarrow.ipc.new_stream(content, table.schema) as stream:
        stream.write_table(table, max_chunksize=2)
    return content.getvalue()


def as_feather(records):
    feather.write_feather(pyarrow.Table.from_pylist(records), content := io.BytesIO())
    return content.getvalue()


def with_long_window(text):
    """As `zstd --long=31` writes a pipe."""
    packer = zstandard.ZstdCompressor(options={zstandard.CompressionParameter.window_log: 31})
    return packer.compress(text.encode()) + packer.flush()


def archive(kind):
    content = io.BytesIO()
    if kind == "zip":
        with zipfile.ZipFile(content, "w") as files:
            files.writestr("a.txt", LINES)
    else:
        with tarfile.open(fileobj=content, mode=f"w:{kind}") as files:
            files.addfile(tarfile.TarInfo("a.txt"))
    return content.getvalue()


SKIPPABLE_FRAME = struct.pack("<II", 0x184D2A50, 4) + b"size"  # pzstd puts one before each frame.
POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 12\n"


def texts_in(source, text_key=None):
    texts = []
    for item in DocumentReader(Options(text_key=text_key), BYTES).read(source):
        if isinstance(item, InputError):
            raise InputError(f"{item} It is one that --skip-broken leaves out.")
        texts.append(item.passage.text)
    return texts


def read(name, content, text_key=None):
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return texts_in(find_inputs([name], Path("out"))[0], text_key)


GOOD = {
    "my data [1].JSONL": LINES,
    "bom.jsonl": LINES.encode("utf-8-sig"),
    "crlf.jsonl": LINES.replace("\n", "\r\n"),
    "notepad.jsonl": LINES.replace("\n", "\r\n").encode("utf-16"),
    "unmarked.jsonl": LINES.encode("utf-16-be"),
    "blank.jsonl": "\n" + LINES.replace("\n", "\n  \n").rstrip(),
    "a.jsonl.gz": gzip.compress(LINES.encode()),
    "c4.json.gz": gzip.compress(LINES.encode()),
    "unpacked.jsonl.gz": LINES,
    "a.jsonl.zst": zstd(LINES[:20]) + zstd(LINES[20:]),
    "long.jsonl.zst": with_long_window(LINES),
    "pzstd.jsonl.zst": SKIPPABLE_FRAME + zstd(LINES) + SKIPPABLE_FRAME,
    "labelled.jsonl.zst": struct.pack("<II", 0x184D2A5F, 9000) + bytes(9000) + zstd(LINES),
    "unpacked.jsonl.zst": LINES,
    "a.jsonl.xz": lzma.compress(LINES.encode()[:20]) + lzma.compress(LINES.encode()[20:]),
    "a.csv.bz2": bz2.compress(table().encode()[:20]) + bz2.compress(table().encode()[20:]),
    "packed.jsonl": lzma.compress(LINES.encode("utf-32")),
    "joined.jsonl": b"".join(line.encode("utf-8-sig") + b"\n" for line in LINES.split("\n")),
    "pandas.json": json.dumps([record | {"score": float("nan")} for record in RECORDS]),
    "array.json": json.dumps(RECORDS),
    "pretty.json": json.dumps(RECORDS, indent=2),
    "strings.json": json.dumps(TEXTS),
    "jq.json": "".join(json.dumps(record, indent=1) + "\n" for record in RECORDS),
    "a.csv": table(),
    "excel.CSV": ("sep=;\n" + table(";") + ";\n\n").replace("\n", "\r\n").encode("utf-8-sig"),
    "semicolons.csv": table(";", ("ID", "Text ")),
    "unicode text.tsv": table("\t").encode("utf-16"),
    "a.parquet": as_parquet(RECORDS),
    "a.parquet.gz": gzip.compress(as_parquet(RECORDS)),
    "a.arrow": as_arrow(RECORDS),
    "a.feather": as_feather(RECORDS),
}


@pytest.mark.parametrize("name", GOOD)
def test_every_form_gives_the_same_documents(name):
    assert read(name, GOOD[name]) == TEXTS


def test_another_column_can_be_named():
    assert read("a.csv", table(header=("id", "body")), "body") == TEXTS


@pytest.mark.parametrize(("name", "write"), [("a.json", json.dumps), ("a.parquet", as_parquet), ("a.arrow", as_arrow)])
def test_a_nested_field_can_be_named(name, write):
    records = [{"page": {"parts": [{"body": "no"}, {"body": text}]}, "a.b": text, "a": "no"} for text in TEXTS]
    assert read(name, write(records), "page.parts.1.body") == read(name, write(records), "a.b") == TEXTS
    with pytest.raises(InputError, match="needs one field 'c', and has none"):
        read(name, write(records), "a.c")


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("notes", "{a} is a set.\n"),
        ("a.ipynb", '{\n "cells": []\n}'),
        ("b.txt", "BMW \ufffd \x02"),
        ("c", "[1] A note"),
    ],
)
def test_text_that_only_resembles_another_kind_stays_text(name, text):
    assert read(name, text) == [text]


def test_an_array_on_one_long_line_is_read_in_pieces():
    texts = [f"{number} \N{SNAKE}" * 50 for number in range(5000)]
    assert read("a.json", json.dumps([{"text": text, "flag": True} for text in texts])) == texts


BAD = {
    "broken.jsonl": (LINES + '{"text": oops}\n' + LINES, "line 4: not valid JSON"),
    "unclosed.jsonl": (LINES + '{"text": "a"\n' + LINES, "line 4: not valid JSON.*--skip-broken"),
    "cut.jsonl": (LINES[:-9], "line 3: not valid JSON"),
    "cut.json": (json.dumps(RECORDS)[:-1], "no closing bracket"),
    "other.jsonl": (LINES + '{"body": "a"}\n', "line 4: needs one field 'text', and has 'body'.*--text-key"),
    "fieldless.jsonl": (LINES + "{}\n", "line 4: needs one field 'text', and has none"),
    "number.jsonl": ('{"text": 3}', "line 1: the document is a int"),
    "surrogate.jsonl": ('{"text": "\\ud83d"}', "line 1: .*surrogate"),
    "latin.txt": ("a\nb\ncafé".encode("cp1252"), "line 3: byte 0xe9 is not UTF-8"),
    "binary.dat": (bytes(range(8)) * 9, "binary data"),
    "zero.txt": (b"text\nand \0", "line 2: a zero byte"),
    "unmarked.txt": ("ภาษา ไทย".encode("utf-16-le"), "UTF-16 with no byte order mark"),
    "swapped.txt": ("一 a\nb".encode("utf-16-le"), "UTF-16 with no byte order mark"),
    "quoted.txt": ("“Hello”".encode("utf-16-le"), "UTF-16 with no byte order mark"),
    "train.gz": (gzip.compress(json.dumps(RECORDS).encode()), "holds JSON"),
    "books.txt": (json.dumps({"text": "a" * 2**17}) + "\n" + LINES, "holds JSON"),
    "cut.feather": (as_feather(RECORDS)[:-8], "as arrow"),
    "pointer.txt": (POINTER, "Git LFS pointer"),
    "pointer.parquet": (POINTER, "Git LFS pointer"),
    "a.zip": (archive("zip"), "a zip archive"),
    "a.jsonl.tar.xz": (archive("xz"), "a tar archive"),
    "a.pdf": (b"%PDF-1.4\n\0", "a pdf file"),
    "part-0": (as_parquet(RECORDS), "--format parquet"),
    "part-1": (as_arrow(RECORDS), "--format arrow"),
    "wiki_00": (LINES, "holds JSON.*--format json"),
    "wiki_01.bz2": (bz2.compress(json.dumps(RECORDS, indent=1).encode()), "holds JSON"),
    "spark.txt": (LINES, "holds JSON"),
    "titled.csv": ("Letters, 2024\n\n" + table(), "line 1: this seems to be a title, above the header in line 3"),
    "cut.jsonl.xz": (lzma.compress(LINES.encode())[:-20], "ended before"),
    "cut.jsonl.bz2": (bz2.compress(LINES.encode())[:-20], "ended before"),
    "cut.jsonl.gz": (gzip.compress(LINES.encode())[:-12], "ended before"),
    "cut.jsonl.zst": (zstd(LINES)[:-12], "ended before"),
    "unquoted.csv": ("id,text\n1,a\n2,b, and c\n", "line 3: 3 fields, but the header has 2"),
    "open.csv": ('id,text\n1,"a\n2,b\n', "line 2: bad CSV"),
    "raw.tsv": ('id\ttext\n1\t"a\n2\tb\n3\tc"\n', "line 2: a quote seems to have swallowed.*unquoted-tsv"),
    "other.csv": ("id;body\n1;a\n", "line 1 .*needs one field 'text', and has 'id', 'body'"),
    "cut.parquet": (as_parquet(RECORDS)[:-20], "as parquet: .*magic bytes"),
    "ids.parquet": (as_parquet([{"text": [1]}]), "row 1: the document is a list"),
}


@pytest.mark.parametrize("name", BAD)
def test_a_bad_file_is_refused_with_its_place_and_cause(name):
    with pytest.raises(InputError, match=f"{name}.*{BAD[name][1]}"):
        read(name, BAD[name][0])


@pytest.mark.parametrize(("name", "start"), [("a.jsonl", '{"text": "'), ("a.txt", ""), ("a.csv", 'text\n"')])
def test_a_document_past_the_limit_is_refused_without_reading_on(name, start, monkeypatch):
    monkeypatch.setattr(records, "MAX_DOCUMENT_CHARACTERS", 1000)
    with pytest.raises(InputError, match="line .: .*limit.*1,?000"):
        read(name, start.encode() + b"a" * 2**22 + b"\xff")
