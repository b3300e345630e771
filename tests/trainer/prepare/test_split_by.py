"""prepare --split-by, against preparing each group's records alone."""

import itertools
import json
import shutil
from pathlib import Path

import pandas
import pytest

from entrypoint.cli import main
from tests.trainer.prepare.test_prepare import prepare
from trainer.data.source import Source
from trainer.data.source_files import open_source_files
from trainer.errors import InputError
from trainer.formats.token_manifest import TokenManifest
from trainer.prepare import by_group, chunks, output
from trainer.prepare.inputs import find_inputs
from trainer.prepare.options import Options
from trainer.prepare.workers import encode_here
from trainer.tokens.tokenizer import load_tokenizer

LANGUAGES = ["tha", "eng", "tha", "vie", "tha", "eng"] * 3 + ["khm"]
DOCUMENTS = [{"lang": lang, "text": f"Document {number}"} for number, lang in enumerate(LANGUAGES)]
CHATS = [{"lang": lang, "prompt": "Say it", "completion": str(number)} for number, lang in enumerate(LANGUAGES)]


def write_records(name, records):
    Path(name).write_text("".join(json.dumps(record) + "\n" for record in records))
    return name


def split(*arguments, key="lang"):
    return main(["prepare", *arguments, "--tokenizer=bytes", "--out=out", f"--split-by={key}"])


def token_files(folder):
    return {path.name: path.read_bytes() for path in Path(folder).glob("tokens.*")}


def all_files(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.mark.parametrize("suffix", ["jsonl", "csv", "parquet"])
@pytest.mark.parametrize(("records", "flags"), [(DOCUMENTS, []), (CHATS, ["--chat-template=instruction"])])
def test_each_source_is_what_its_records_give_alone(records, flags, suffix, monkeypatch, capsys):
    monkeypatch.setattr(chunks, "_CHUNK_CHARACTERS", 400)
    write_records("all.jsonl", records)
    pandas.DataFrame(records).to_csv("all.csv", index=False)
    pandas.DataFrame(records).to_parquet("all.parquet")
    assert split(f"all.{suffix}", *flags, "--workers=1") == 0
    printed = capsys.readouterr().out
    assert f"split=lang ({len(records)})" in printed and "Fields ignored" not in printed

    assert {path.name for path in Path("out").glob("[!.]*")} == set(LANGUAGES)
    for lang in set(LANGUAGES):
        alone = write_records("alone.jsonl", [record for record in records if record["lang"] == lang])
        prepare(alone, *flags, out=lang)
        assert token_files(f"out/{lang}") == token_files(lang)
        assert f"out/{lang} holds {TokenManifest.read(Path(lang)).tokens} tokens" in printed


def test_any_value_stays_inside_the_output_and_apart_from_the_others():
    values = ["../up", "a/b", "a%2Fb", ".", "ไทย", 7, "zh Hant", "manifest.json"]
    write_records("all.jsonl", [{"meta": {"lang": value}, "text": "Hi"} for value in values])
    assert split("all.jsonl", key="meta.lang") == 0
    folders = {path.parent.name for path in Path().glob("**/tokens.bin")}
    assert folders == {"%2E.%2Fup", "a%2Fb", "a%252Fb", "%2E", "ไทย", "7", "zh Hant", "manifest%2Ejson"}
    assert Source("out", "out").length == 4 * len(values)


@pytest.mark.parametrize("broken", [{}, {"lang": None}, {"lang": " "}, {"lang": ["tha"]}, {"lang": "x" * 300}])
def test_a_record_with_no_group_is_broken(broken, capsys):
    write_records("all.jsonl", [*DOCUMENTS, broken | {"text": "Lost"}, {"lang": "lao", "text": ""}])
    assert split("all.jsonl") == 2
    assert "all.jsonl, line 20: " in capsys.readouterr().err
    assert split("all.jsonl", "--skip-broken") == 0
    assert "line 20" in Path("out/skipped-records.txt").read_text()
    assert "1 document was empty" in capsys.readouterr().err and not Path("out/lao").exists()


def test_plain_text_and_a_field_with_a_value_for_each_record_are_refused(capsys):
    Path("a.txt").write_text("Hi")
    assert split("a.txt") == 2
    assert "has no field 'lang' for --split-by" in capsys.readouterr().err
    assert split(write_records("all.jsonl", [{"id": number, "text": "Hi"} for number in range(2001)]), key="id") == 2
    assert "over 2,000 values" in capsys.readouterr().err and not list(Path("out").glob("[!.]*"))


def test_a_finished_output_is_left_as_it_is(capsys):
    assert split(write_records("all.jsonl", DOCUMENTS)) == 0
    before = all_files("out")
    assert split("all.jsonl") == 0
    assert split("all.jsonl", key="text") == 2
    assert main(["prepare", "all.jsonl", "--tokenizer=bytes", "--out=out"]) == 2
    assert capsys.readouterr().err.count("already holds the sources of another --split-by") == 2
    assert all_files("out") == before


@pytest.mark.parametrize("is_in_s3", [False, True])
def test_a_copy_that_lacks_a_source_is_refused_but_each_source_in_it_opens(is_in_s3, request):
    assert split(write_records("all.jsonl", DOCUMENTS)) == 0
    shutil.copytree("out", "copy/whole")
    shutil.copytree("out", "copy/cut", ignore=shutil.ignore_patterns("khm"))
    for path in Path("copy/cut/vie").glob("tokens.*"):
        path.unlink()
    shutil.copytree("copy/cut", "copy/unlisted", ignore=shutil.ignore_patterns(".groups.json", "vie"))
    top = "copy"
    if is_in_s3:
        s3 = request.getfixturevalue("s3")
        for name, content in all_files("copy").items():
            s3.put(f"copy/{name}", content)
        top = f"{s3.url}/copy"

    def tokens_in(folder):
        return sum(part.length for part in open_source_files(f"{top}/{folder}", "data").parts)

    for path in (top, f"{top}/cut"):
        with pytest.raises(InputError, match=f"{top}/cut/khm has no token files.* lacks 2 of its 4 sources"):
            open_source_files(path, "data")
    tokens = {folder.name: TokenManifest.read(folder).tokens for folder in Path("out").glob("???")}
    assert tokens_in("whole") == sum(tokens.values())
    assert tokens_in("cut/tha") == tokens["tha"]
    assert tokens_in("unlisted") == tokens["tha"] + tokens["eng"]


@pytest.mark.parametrize("calls", [0, 1, 2, 3, 7, 12])
@pytest.mark.parametrize("cut_off_in", ["encoding", "a bookmark", "a manifest"])
def test_a_cut_off_pass_continues_to_the_same_bytes(cut_off_in, calls, monkeypatch):
    monkeypatch.setattr(chunks, "_CHUNK_CHARACTERS", 200)
    monkeypatch.setattr(by_group, "BOOKMARK_EVERY_S", -1)
    inputs = find_inputs([write_records("all.jsonl", [*DOCUMENTS[:5], {"text": "Lost"}, *DOCUMENTS[5:]])], Path("out"))
    options = Options(split_by="lang", skip_broken=True)

    def run(out):
        by_group.prepare_groups(inputs, load_tokenizer("bytes"), Path(out), options, encode_here, lambda _: None)

    owner, name, allowed = {
        "encoding": (by_group, "refuse_skipped", calls),
        "a bookmark": (by_group.TokenWriter, "save_bookmark", calls),
        "a manifest": (output.TokenManifest, "write", calls % 4),
    }[cut_off_in]
    original = getattr(owner, name)
    made = itertools.count()

    def cutting_off(*arguments):
        if next(made) == allowed:
            raise KeyboardInterrupt
        return original(*arguments)

    run("whole")
    with monkeypatch.context() as patches, pytest.raises(KeyboardInterrupt):
        patches.setattr(owner, name, cutting_off)
        run("out")
    with pytest.raises(InputError, match="is unfinished"):
        Source("out", "out")
    run("out")
    assert all_files("out") == all_files("whole")
