"""Files as people really save them. Each gives the clean file's documents, or an error with file, line and cause."""

import csv
import gzip
import io
import json
from pathlib import Path

import pyarrow
import pytest
from pyarrow import parquet

from trainer.errors import InputError
from trainer.prepare import documents
from trainer.prepare.inputs import find_inputs

TEXTS = ['One, "quoted"; and\ta tab.\nA second line.', "ภาษาไทย ] \u2028 0123", "  spaces  "]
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


def read(name, content, text_key="text"):
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return [passage.text for passage in documents.read_passages(find_inputs([name], Path("out"))[0], text_key)]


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
    "array.json": json.dumps(RECORDS),
    "pretty.json": json.dumps(RECORDS, indent=2),
    "strings.json": json.dumps(TEXTS),
    "jq.json": "".join(json.dumps(record, indent=1) + "\n" for record in RECORDS),
    "a.csv": table(),
    "excel.CSV": ("sep=;\n" + table(";") + ";\n\n").replace("\n", "\r\n").encode("utf-8-sig"),
    "semicolons.csv": table(";", ("ID", "Text ")),
    "unicode text.tsv": table("\t").encode("utf-16"),
    "a.parquet": as_parquet(RECORDS),
}


@pytest.mark.parametrize("name", GOOD)
def test_every_form_gives_the_same_documents(name):
    assert read(name, GOOD[name]) == TEXTS


def test_another_column_can_be_named():
    assert read("a.csv", table(header=("id", "body")), "body") == TEXTS


def test_an_array_on_one_long_line_is_read_in_pieces():
    texts = [f"{number} \N{SNAKE}" * 50 for number in range(5000)]
    assert read("a.json", json.dumps([{"text": text, "flag": True} for text in texts])) == texts


BAD = {
    "broken.jsonl": (LINES + '{"text": oops}\n' + LINES, "line 4: not valid JSON"),
    "unclosed.jsonl": (LINES + '{"text": "a"\n' + LINES, "line 5: not valid JSON in the value that begins on line 4"),
    "cut.jsonl": (LINES[:-9], "line 3: not valid JSON"),
    "cut.json": (json.dumps(RECORDS)[:-1], "no closing bracket"),
    "other.jsonl": (LINES + '{"body": "a"}\n', "line 4: needs one field 'text', and has 'body'.*--text-key"),
    "fieldless.jsonl": (LINES + "{}\n", "line 4: needs one field 'text', and has none"),
    "number.jsonl": ('{"text": 3}', "line 1: the document is a int"),
    "surrogate.jsonl": ('{"text": "\\ud83d"}', "line 1: .*surrogate"),
    "latin.txt": ("a\nb\ncafé".encode("cp1252"), "line 3: byte 0xe9 is not UTF-8"),
    "binary.dat": (bytes(range(8)) * 9, "line 1: a zero byte"),
    "cut.jsonl.gz": (gzip.compress(LINES.encode())[:-12], "ended before"),
    "cut.jsonl.zst": (zstd(LINES)[:-12], "Truncated"),
    "unquoted.csv": ("id,text\n1,a\n2,b, and c\n", "line 3: 3 fields, but the header has 2"),
    "open.csv": ('id,text\n1,"a\n2,b\n', "line 2: bad CSV"),
    "raw.tsv": ('id\ttext\n1\t"a\n2\tb\n3\tc"\n', "line 2: a quote seems to have swallowed.*unquoted-tsv"),
    "other.csv": ("id;body\n1;a\n", "line 1: needs one field 'text', and has 'id', 'body'"),
    "cut.parquet": (as_parquet(RECORDS)[:-20], "not a whole Parquet file"),
    "ids.parquet": (as_parquet([{"text": [1]}]), "row 1: the document is a list"),
}


@pytest.mark.parametrize("name", BAD)
def test_a_bad_file_is_refused_with_its_place_and_cause(name):
    with pytest.raises(InputError, match=f"{name}.*{BAD[name][1]}"):
        read(name, BAD[name][0])


@pytest.mark.parametrize(("name", "start"), [("a.jsonl", '{"text": "'), ("a.txt", ""), ("a.csv", 'text\n"')])
def test_a_document_past_the_limit_is_refused_without_reading_on(name, start, monkeypatch):
    monkeypatch.setattr(documents, "MAX_DOCUMENT_CHARACTERS", 1000)
    with pytest.raises(InputError, match="line .: longer than the limit of 1,000"):
        read(name, start.encode() + b"a" * 2**22 + b"\xff")
