"""--skip-broken: the other records give their tokens, and each skipped one is counted and has its place listed."""

import bz2
import gzip
import io
import itertools
import json
import random
from pathlib import Path

import pytest

from entrypoint.cli import main
from tests.trainer.prepare.test_documents import as_parquet
from tests.trainer.prepare.test_prepare import prepare, written
from trainer.errors import InputError
from trainer.formats.token_manifest import TokenManifest
from trainer.prepare import chunks
from trainer.prepare import encode as preparing
from trainer.prepare.inputs import find_inputs
from trainer.prepare.options import Options
from trainer.prepare.readers import records
from trainer.tokens.tokenizer import load_tokenizer

ONE, TWO = b'{"text": "one"}\n', b'{"text": "two"}\n'
BROKEN_LINES = {
    "not JSON": b"oops\n",
    "cut in a string": b'{"text": "a\n',
    "cut after a key": b'{"text":\n',
    "cut after a value": b'{"text": "a"\n',
    "cut after its brace": b"{\n",
    "its start lost": b'"url": "a", "text": "b"}\n',
    "a bare quote": b'{"text": "f() {"}" and so on"}\n',
    "a log": b"[INFO] 2024-01-05 12:00:01 retry\n",
    "no such field": b'{"body": "a"}\n',
    "a number": b'{"text": 1}\n',
    "half an emoji": b'{"text": "a\\ud83d"}\n',
    "Latin-1": b'{"text": "caf\xe9"}\n',
    "zeros": b"  " + b"\0" * 100 + b"\n",
    "too deep": b'{"a":' * 5000 + b"\n",
    "too long": b'{"text": "' + b"a" * 2**22 + b'"}\n',
}


def tokens_of(*texts):
    return [token for text in texts for token in (256, *text.encode(), 257)]


def places():
    return [
        line.partition(":")[0].rpartition("/")[2] for line in Path("out/skipped-records.txt").read_text().splitlines()
    ]


@pytest.mark.parametrize("kind", BROKEN_LINES)
def test_a_broken_json_line_costs_only_itself(kind, monkeypatch, capsys):
    monkeypatch.setattr(records, "MAX_DOCUMENT_CHARACTERS", 2**16)
    bad = BROKEN_LINES[kind]
    Path("a.jsonl").write_bytes(bad + ONE + bad + bad + TWO + bad.rstrip(b"\n"))
    assert main(["prepare", "a.jsonl", "--tokenizer=bytes", "--out=out"]) == 2
    assert "--skip-broken" in capsys.readouterr().err
    assert prepare("a.jsonl", "--skip-broken") == tokens_of("one", "two")
    assert places() == [f"a.jsonl, line {number}" for number in (1, 3, 4, 6)]
    assert "Broken records skipped: 4" in capsys.readouterr().err


def test_the_rest_of_a_torn_record_is_not_taken_for_a_document():
    Path("a.jsonl").write_bytes(ONE + b'{"text": "she said\n"yes" and left"}\n' + TWO)
    assert prepare("a.jsonl", "--skip-broken") == tokens_of("one", "two")


def test_rows_and_lines_are_skipped_too():
    Path("a.csv").write_bytes(b'id,text\n1,one\n2,a,b\n3,"a"b\n4,caf\xe9\n5,two\n')
    Path("b.txt").write_bytes(b"one\ncaf\xe9\ntwo")
    Path("c.parquet").write_bytes(as_parquet([{"text": "one"}]))
    assert prepare("a.csv", "b.txt", "c.parquet", "--skip-broken") == tokens_of("one", "two", "one\ntwo", "one")
    assert places() == ["a.csv, line 3", "a.csv, line 4", "a.csv, line 5", "b.txt, line 2"]


@pytest.mark.parametrize(
    "content",
    [
        gzip.compress(ONE * 9999)[:-30],
        b'[{"text": "a"}, oops, {"text": "b"}]',
        b'{\n"text": oops,\n"id": "a"\n}\n' + ONE,
        bz2.compress(ONE) + b"damaged" + random.Random(0).randbytes(4 * io.DEFAULT_BUFFER_SIZE) + bz2.compress(TWO),
    ],
    ids=["cut short", "an array", "indented", "a damaged stream"],
)
def test_a_file_that_cannot_be_read_on_is_still_refused(content):
    Path("a.json").write_bytes(content)
    assert main(["prepare", "a.json", "--tokenizer=bytes", "--out=out", "--skip-broken"]) == 2


@pytest.mark.parametrize("row", ['2,"never closed', '2,"he said "hi" to me\nand, then"'])
def test_a_quote_that_hides_where_the_next_row_begins_is_refused(row):
    Path("a.csv").write_text(f"id,text\n1,one\n{row}\n3,two\n")
    assert main(["prepare", "a.csv", "--tokenizer=bytes", "--out=out", "--skip-broken"]) == 2


def test_a_wrong_key_is_named_where_it_leaves_nothing(capsys):
    Path("a.jsonl").write_bytes(ONE)
    assert main(["prepare", "a.jsonl", "--tokenizer=bytes", "--out=out", "--skip-broken", "--text-key=body"]) == 2
    assert "Every record was skipped" in capsys.readouterr().err


@pytest.mark.parametrize("chunks_done", [0, 2, 5, 99])
def test_the_option_continues_the_stopped_job_and_a_kill_counts_no_record_twice(chunks_done, monkeypatch):
    monkeypatch.setattr(chunks, "_CHUNK_CHARACTERS", 150)
    monkeypatch.setattr(preparing, "BOOKMARK_EVERY_S", -1)
    Path("a.jsonl").write_bytes(ONE * 30 + (b"oops\n" + TWO) * 5 + b"oops\n")
    arguments = find_inputs(["a.jsonl"], Path("out")), load_tokenizer("bytes")
    preparing.prepare(*arguments, Path("whole"), options=Options(skip_broken=True))
    with pytest.raises(InputError, match="line 31"):
        preparing.prepare(*arguments, Path("out"))
    done, seen = json.loads(Path("out/.bookmark.json").read_text())["documents"], []

    def cut_off(*arguments):
        yield from itertools.islice(preparing.encode_here(*arguments), chunks_done)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        preparing.prepare(
            *arguments,
            Path("out"),
            encode=cut_off,
            on_progress=lambda at: seen.append(at.documents),
            options=Options(skip_broken=True),
        )
    preparing.prepare(*arguments, Path("out"), options=Options(skip_broken=True))
    assert seen[0] == done > 20
    assert written("out") == written("whole") and TokenManifest.read(Path("out")).skipped_records == 6
