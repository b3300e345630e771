import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from entrypoint.cli import main
from tests.support.arrow import save_columns
from tests.support.command import trainer
from tests.support.hub import serving_data_set
from tests.trainer.prepare.test_prepare import BYTE_TOKENS, TEXTS, prepare
from tests.trainer.prepare.test_splits import GSM8K_CARD
from trainer.errors import InputError
from trainer.prepare.inputs import find_inputs

FILES = ["in/b.txt", "in/a.txt", "in/deep/c.jsonl", "in/.DS_Store", "input.txt"]
CHOICES = [
    ("in", ["in/a.txt", "in/b.txt", "in/deep/c.jsonl"]),
    ("in/", ["in/a.txt", "in/b.txt", "in/deep/c.jsonl"]),
    ("in/*.txt", ["in/a.txt", "in/b.txt"]),
    ("in/**/*.jsonl", ["in/deep/c.jsonl"]),
    ("in/b.txt", ["in/b.txt"]),
]


@pytest.mark.parametrize(("given", "expected"), CHOICES)
def test_files_folders_and_patterns_on_a_disk(given, expected, tmp_path, capsys):
    for name in [*FILES, "in/out/tokens.bin"]:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).touch()
    assert [item.name for item in find_inputs([given], Path("in/out"))] == [f"{tmp_path}/{name}" for name in expected]
    assert (".DS_Store" in capsys.readouterr().err) == (given.rstrip("/") == "in")


def test_the_same_in_s3(s3):
    for name in FILES:
        s3.put(name, name.encode())
    for given, expected in CHOICES:
        found = find_inputs([f"{s3.url}/{given}"], Path("out"))
        assert [item.open().read().decode() for item in found] == expected
    with pytest.raises(InputError, match="does not exist"):
        find_inputs([f"{s3.url}/i"], Path("out"))


def test_a_missing_or_repeated_input_is_refused():
    Path("a.txt").touch()
    with pytest.raises(InputError, match="b.txt does not exist"):
        find_inputs(["a.txt", "b.txt"], Path("out"))
    with pytest.raises(InputError, match="given twice"):
        find_inputs(["a.txt", "*.txt"], Path("out"))


@pytest.mark.heavy
def test_a_part_of_a_hub_data_set_and_a_gated_tokenizer():
    files = {"README.md": b"no", "sample/1/a.jsonl": b'"a"', "sample/1/b.jsonl": b'"b"', "sample/10/c.jsonl": b'"c"'}
    with serving_data_set(files) as hub:
        trainer("prepare", "hf://datasets/owner/corpus/sample/1", "--tokenizer=bytes", "--out=part", env=hub)
        trainer("prepare", "owner/corpus", "--tokenizer=bytes", "--out=all", env=hub)
        refusal = trainer("prepare", "owner/corpus", "--tokenizer=meta/gated", "--out=x", env=hub, status=2)
    texts = [bytes(np.fromfile(f"{out}/tokens.bin", np.uint16)[1::3].tolist()) for out in ("part", "all")]
    assert texts == [b"ab", b"abc"]
    assert "meta/gated is gated" in refusal and "HF_TOKEN" in refusal


@pytest.mark.heavy
def test_a_hub_data_set_gives_the_split_and_the_subset_that_its_card_lists():
    files = {
        ".gitattributes": b"no",
        "README.md": GSM8K_CARD.encode(),
        "main/train-0.jsonl": b'"a"',
        "main/test-0.jsonl": b'"b"',
        "socratic/train-0.jsonl": b'"c"',
        "socratic/test-0.jsonl": b'"d"',
    }
    script = """
import os
import subprocess
import sys
from pathlib import Path
from trainer.errors import InputError
from trainer.prepare.inputs import find_inputs

def texts(path, **options):
    found = []
    for item in find_inputs([f"hf://datasets/owner/corpus{path}"], Path("out"), **options):
        with item.open() as stream:
            found.append(stream.read().decode().strip('"'))
    return "".join(found)

assert texts("", subset="socratic") == "c"
assert texts("", subset="main", split="test") == "b"
assert texts("/main") == "a"
assert texts("/*/train-*") == texts("/*.jsonl") == "ac"
assert texts("/main/test-0.jsonl") == "b"
assert texts("/README.md").startswith("---")
try:
    texts("")
except InputError as error:
    print(error)
"""
    with serving_data_set(files) as hub:  # The hub's library reads its address at import.
        result = subprocess.run([sys.executable, "-c", script], env=os.environ | hub, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "several subsets, and no one default: main, socratic" in result.stdout


def test_a_data_set_in_s3_gives_its_training_split(s3):
    files = {"README.md": GSM8K_CARD, "main/train-0.jsonl": "a", "main/test-0.jsonl": "b"}
    for name, content in files.items():
        s3.put(f"set/{name}", content.encode())

    def texts(path, **options):
        return [item.open().read() for item in find_inputs([f"{s3.url}/{path}"], Path("out"), **options)]

    assert texts("set", subset="main") == texts("set/main") == texts("set/main/*.jsonl") == [b"a"]
    assert texts("set/main", split="test") == texts("set/main/test-0.jsonl") == [b"b"]


def test_only_the_outputs_own_files_are_left_out():
    for name in ("in/a.txt", "in/out/b.txt", "in/out/tokens.bin", "in/empty/tokens.idx"):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).touch()
    assert [Path(item.name).name for item in find_inputs(["in/a.txt", "in/out"], Path("in/out"))] == ["a.txt", "b.txt"]
    assert len(find_inputs(["in/a.txt", "in/empty"], Path("in/empty"))) == 1


@pytest.mark.parametrize(
    ("link", "target", "message"),
    [
        ("in/b.txt", "/not/mounted", "in/b.txt is a link"),
        ("elsewhere/b.txt", "/not/mounted", "in/linked/b.txt is a link"),
        ("elsewhere/up", "../in", "in/linked/up leads back"),
    ],
)
def test_a_broken_or_circular_link_in_a_folder_is_refused(link, target, message):
    Path("in").mkdir(), Path("elsewhere").mkdir()
    Path("in/a.txt").touch()
    Path("in/linked").symlink_to("../elsewhere")
    Path(link).symlink_to(target)
    with pytest.raises(InputError, match=message):
        find_inputs(["in"], Path("out"))


def test_a_hidden_folder_is_reported_and_not_entered(capsys):
    Path("in/.snapshot").mkdir(parents=True)
    Path("in/.snapshot/circle").symlink_to("..")
    Path("in/a.txt").touch()
    assert [Path(item.name).name for item in find_inputs(["in"], Path("out"))] == ["a.txt"]
    assert "1 hidden file or folder in in (.snapshot)" in capsys.readouterr().err


def test_a_saved_data_set_gives_its_training_split_and_none_of_its_bookkeeping(capsys):
    save_columns("saved/train", text=TEXTS)
    save_columns("saved/test", text=["held out"])
    Path("saved/dataset_dict.json").write_text('{"splits": ["train", "test"]}')
    Path("saved/train/cache-0123.arrow").write_bytes(Path("saved/test/data.arrow").read_bytes())
    assert prepare("saved") == prepare(*Path("saved/train").iterdir(), out="by-shell") == BYTE_TOKENS
    assert "Taking the train split" in capsys.readouterr().out
    Path("saved/train/data.arrow").unlink()
    assert main(["prepare", "saved", "--tokenizer=bytes", "--out=again"]) == 2
    assert "data.arrow is missing" in capsys.readouterr().err
