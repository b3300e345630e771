"""Which of a data set's files `prepare` reads."""

import os
import shutil
from pathlib import Path

import pytest

from tests.support.arrow import save_columns
from tests.trainer.formats.test_mds import FIXTURES as MDS_FIXTURES
from trainer.errors import InputError
from trainer.prepare.files.named_paths import NamedPath, telling_paths
from trainer.prepare.inputs import find_inputs

CARD = "---\nlicense: mit\n---\n# A data set\n"
GSM8K_CARD = """---
configs:
- config_name: main
  data_files:
  - {split: train, path: main/train-*}
  - {split: test, path: main/test-*}
- config_name: socratic
  data_files:
  - {split: train, path: socratic/train-*}
  - {split: test, path: socratic/test-*}
---
"""
GSM8K = "main/train-0.jsonl main/test-0.jsonl socratic/train-0.jsonl socratic/test-0.jsonl"
SHARD = "-00000-of-00001.parquet"


def card(configs):
    return f"---\nconfigs: {configs}\n---\n"


def make(files, readme=None, folder="set"):
    """Writes the files, whose names are separated by spaces. Returns those that are marked with a +."""
    for name in files.split():
        path = Path(folder, name.removeprefix("+"))
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("{}")
    if readme:
        Path(folder, "README.md").write_text(readme)
    return sorted(name.removeprefix("+") for name in files.split() if name.startswith("+"))


def read(*names, **options):
    return [os.path.relpath(item.name, "set") for item in find_inputs(names or ["set"], Path("out"), **options)]


# The marked files are those that load_dataset of datasets 5.2.0 gives for the split.
AS_LOAD_DATASET = [
    ("train", "+a.jsonl +deep/b.jsonl", None),
    ("train", f"+data/train{SHARD} data/test{SHARD} data/validation{SHARD}", CARD),
    ("train", f"+data/train{SHARD} data/train_sft{SHARD} original/train.parquet extra.parquet", None),
    ("test_sft", f"data/train_sft{SHARD} +data/test_sft{SHARD}", None),
    ("fr", f"data/en{SHARD} +data/fr{SHARD}", None),
    ("train", "+data/train-00000-of-00001-a09b74b3.parquet data/test-00000-of-00001-0c3b56ff.parquet", None),
    ("train", "+train.jsonl validation.jsonl test.jsonl all.jsonl", None),
    ("train", "+training.csv valid.csv testing.csv", None),
    ("validation", "train.csv +dev.csv +val.csv eval.csv", None),
    ("test", "train.csv dev.csv +eval.csv +evaluation.csv", None),
    ("train", "+gsm_train.jsonl gsm_test.jsonl notes.jsonl", None),
    ("train", "+train_en.jsonl +train_fr.jsonl +train2.jsonl test1.jsonl", None),
    ("train", "+en/c4-train.00000-of-01024.json.gz en/c4-validation.00000-of-00008.json.gz", None),
    ("train", "+contest.jsonl +latest.jsonl +pretrain.jsonl", None),
    ("train", "+train/chunk1/a.jsonl +train/unit_test_code.jsonl validation/a.jsonl test/a.jsonl", None),
    ("train", "+data/my_train/a.jsonl data/my_test/a.jsonl stats.json", None),
    ("train", "+en/train.jsonl en/test.jsonl +fr/train.jsonl fr/test.jsonl stats.json", CARD),
    ("train", "+train.txt valid.txt test.txt", "# No card"),
    ("train", "+wiki.train.txt wiki.test.txt vocab.txt load.py", "# No card"),
    ("test", "train/a.txt train/b.txt +test/a.txt", None),
    ("train", "+a.txt +b.txt LICENSE", "# No card"),
    ("train", "+a.jsonl LICENSE config.json dataset_info.json dataset_infos.json set.py logo.png NOTES.md", "# No"),
    ("train", "+a.jsonl +license.jsonl __MACOSX/a.jsonl", None),
    ("train", "+a.parquet a.jsonl", None),
    ("train", "+a.csv +b.csv c.parquet urls.txt", CARD),
    ("train", "+a.parquet b.jsonl", CARD),
    ("train", "+a.jsonl b.jsonl", card("[{config_name: only, data_files: a.jsonl}]")),
    ("train", "+a.csv +d/b.csv d/e/c.csv", card("[{config_name: default, data_files: [a.csv, d/*.csv]}]")),
    ("train", "+a.csv +d/e/a.csv b.csv", card("[{config_name: default, data_files: '**/[!b].csv'}]")),
    ("train", "+test.csv b.csv", card("[{config_name: x, data_files: [{split: train, path: test.csv}]}]")),
    ("hard", "a.csv +b.csv", card("[{config_name: x, data_files: [{split: hard, path: [./b.*]}]}]")),
    ("train", "+x/train.csv x/test.csv y/train.csv", card("[{config_name: x, data_dir: x}]")),
    ("train", "+x/a.csv x/b.csv y/a.csv", card("[{config_name: x, data_dir: x, data_files: '**/a.csv'}]")),
    ("train", "x/a.csv +y/a.csv", card("[{config_name: x, data_dir: x}, {config_name: default, data_dir: y}]")),
    ("train", "x/a.csv +y/a.csv", card("[{config_name: x, data_dir: x}, {config_name: y, data_dir: y, default: 1}]")),
]


@pytest.mark.parametrize(("split", "files", "readme"), AS_LOAD_DATASET)
def test_the_files_are_those_of_load_dataset(split, files, readme):
    expected = make(files, readme)
    assert read(split=split) == expected
    if split == "train":
        assert read() == expected


@pytest.mark.parametrize(
    "files",
    [
        f"+data/train_sft{SHARD} data/test_sft{SHARD}",
        f"+data/part{SHARD} +more/a.parquet",
        "+a/train.jsonl a/test.jsonl +b/part-0.jsonl +c.jsonl",
        "+a/train.jsonl b/test.jsonl",
        "+part-0.jsonl +part-1.jsonl test.jsonl",
        "+training_data/train.jsonl training_data/test.jsonl",
        "+Train.csv Test.csv",
        "+split=train/a.parquet split=test/a.parquet",
        "+dev_to_train.jsonl dev_to_test.jsonl",
        "+train_times.jsonl +web.jsonl",
        "+Train_station.json Turing_test.json +a.json +b.json +c.json",
        "+a.txt +a.jsonl +b.parquet",
        "+train/a.txt +train/b.jsonl test/a.txt test/b.jsonl",
        f"+parquet/train{SHARD} jsonl/train.jsonl",
        "+wiki.train.raw wiki.test.raw README.md",
        "+input.txt valid.txt test.txt",
        "+a.txt +b.txt +c.txt +train.txt test.txt",
        "+a.md +b.md +c.jsonl",
        # Trees of text or code, whose keywords are chance.
        "+a.txt +train_station.txt +test_match.txt",
        "+a.txt +test/b.txt",
        "+test.txt",
        "+intro.txt +model_training.txt +model_evaluation.txt",
        "+README.md +intro.md +model_training.md",
        "+train.py +eval.py +test.py",
        "+main.go +train.go +test.go",
        "+LICENSE +README.md +setup.py +train/loop.py +test/test_loop.py",
    ],
)
def test_no_data_is_lost_and_no_held_out_data_is_read_where_load_dataset_would_do_either(files, capsys):
    expected = make(files)
    assert read() == expected
    said = capsys.readouterr().out
    assert all(f"set/{name}" in said for name in files.split() if not name.startswith("+"))


def test_source_code_that_is_read_as_text_keeps_its_json():
    expected = make("+a.js +config.json +package.json +test/fixture.json +README.md")
    assert read(format_name="text") == expected


def test_records_without_a_suffix_have_splits():
    expected = make("+train/wiki_00 +train/wiki_01 README.md extra")
    assert read(format_name="json") == expected


def test_a_json_file_beside_a_published_sets_json_lines_is_left_out():
    expected = make("+a.jsonl stats.json sizes.json", CARD)
    assert read() == expected


@pytest.mark.parametrize("records", ["train.jsonl", "dolly.jsonl"])
def test_jumpstarts_template_is_left_out_and_said_not_to_be_applied(records, capsys):
    make(f"{records} template.json")
    assert read() == read(split="all") == [records]
    assert "(set/template.json). SageMaker JumpStart's prompt template is not data, and is not applied." in (
        capsys.readouterr().out
    )


@pytest.mark.parametrize(
    ("split", "expected"),
    [
        ("all", ["dev.jsonl", "holdout.jsonl", "test.jsonl", "train.jsonl"]),
        ("train+validation", ["dev.jsonl", "train.jsonl"]),
        ("dev", ["dev.jsonl"]),
        ("holdout", ["holdout.jsonl"]),
    ],
)
def test_other_splits(split, expected):
    make("train.jsonl dev.jsonl test.jsonl holdout.jsonl", CARD)
    assert read(split=split) == expected


def test_a_subset_is_chosen_by_its_name_or_its_folder():
    make(GSM8K, GSM8K_CARD)
    assert read(subset="socratic") == read("set/socratic") == ["socratic/train-0.jsonl"]
    assert read(subset="main", split="all") == ["main/test-0.jsonl", "main/train-0.jsonl"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_card_that_was_saved_on_windows_is_read(encoding):
    make(GSM8K)
    Path("set/README.md").write_text(GSM8K_CARD, encoding=encoding, newline="\r\n")
    assert read(subset="main") == ["main/train-0.jsonl"]


def test_a_split_that_was_not_downloaded_matters_only_if_it_is_chosen(capsys):
    make("main/train-0.jsonl", GSM8K_CARD)
    assert read(subset="main") == ["main/train-0.jsonl"]
    assert "main/test-" not in capsys.readouterr().out
    with pytest.raises(InputError, match=r"no data at main/test-\*"):
        read(subset="main", split="test")


def test_each_data_set_below_a_folder_follows_its_own_card():
    make("x.csv y.csv", card("[{data_files: x.csv}]"), "set/a")
    make("train.jsonl test.jsonl", CARD, "set/b")
    make("README.md")
    assert read() == read("set/*") == ["a/x.csv", "b/train.jsonl"]


@pytest.mark.parametrize(
    "readme", ["---\ntitle: [\n---\n", card("[old, names]"), "\ufeff" + CARD.replace("\n", "\r\n")]
)
def test_a_readme_that_lists_no_files_leaves_the_choice_to_the_names(readme):
    expected = make("+train.jsonl test.jsonl", readme)
    assert read() == expected


@pytest.mark.parametrize(
    ("files", "readme", "options", "message"),
    [
        (
            f"data/train_sft{SHARD} data/train_gen{SHARD} data/train_prefs{SHARD}",
            None,
            {},
            "several train splits. Its splits are: train_gen, train_prefs, train_sft. Choose with --split",
        ),
        ("test.jsonl dev.jsonl", None, {}, "no training split. Its splits are: test, validation. Choose with --split"),
        (f"a/data/en{SHARD} a/data/fr{SHARD} b/c.jsonl", None, {}, "no training split. Its splits are: en, fr"),
        ("train.jsonl test.jsonl", None, {"split": "tset"}, "'tset', but set has only: test, train"),
        ("train.jsonl test.jsonl", None, {"split": "train+dev"}, "'dev', but set has only: test, train"),
        ("train/test.jsonl", None, {}, "no training split. Its splits are: test"),
        ("a.csv", card("[{data_files: [{split: hard, path: a.csv}]}]"), {}, "no training split. Its splits are: hard"),
        ("a.jsonl", None, {"split": "test"}, "'test', but set has only: train"),
        (GSM8K, GSM8K_CARD, {}, "no one default: main, socratic. Choose one with --subset NAME, or name its folder"),
        (GSM8K, GSM8K_CARD, {"subset": "mian"}, "only these subsets: main, socratic"),
        (GSM8K, None, {"subset": "main"}, "no input is a folder with a README.md that lists subsets"),
        ("a.csv", card("[{data_dir: gone}]"), {}, "no data at gone/"),
        ("a.csv", card("[{data_files: ../a.csv}]"), {}, r"no data at \.\./a.csv"),
        ("a.csv", card("[{data_files: [{split: train}]}]"), {}, "README.md: an entry has no 'path'"),
        ("a.csv", card("[unclosed"), {}, "Cannot read the configs at the top of .*README.md"),
        ("a.csv", card("7"), {}, "Cannot read the configs at the top of .*README.md"),
        ("set.py", CARD, {}, "no data files, only README.md, set.py. A loading script is never run"),
    ],
)
def test_an_ambiguous_or_impossible_choice_is_refused(files, readme, options, message):
    make(files, readme)
    with pytest.raises(InputError, match=message):
        read(**options)


def test_what_is_named_outright_is_read(capsys):
    make("train.jsonl test.jsonl test/a.jsonl", CARD)
    for name in ("test.jsonl", "README.md"):
        assert read(f"set/{name}") == [name]
    assert read("set/test") == ["test/a.jsonl"]
    assert capsys.readouterr() == ("", "")


def test_a_pattern_gives_the_training_split_unless_it_has_chosen_another():
    make(f"data/train{SHARD} data/test{SHARD} NOTES.md", CARD)
    assert read("set/data/*.parquet") == read("set/*") == read("set/**") == [f"data/train{SHARD}"]
    assert read("set/data/test-*") == read("set/data/*", split="test") == [f"data/test{SHARD}"]
    assert read("set/*.md") == ["NOTES.md", "README.md"]


@pytest.mark.parametrize(
    ("test", "train", "pattern"),
    [
        (f"data/test{SHARD}", f"data/train{SHARD}", "data/*"),
        ("test.txt", "train.txt", "*"),
        ("test.jsonl", "web.jsonl", "*"),
        ("test/a.jsonl", "train/a.jsonl", "*"),
        ("test/a.jsonl", "train/a.jsonl", "*/*"),
    ],
)
def test_held_out_data_that_a_shell_has_named_is_refused_until_a_split_is_chosen(test, train, pattern, capsys):
    make(f"{test} {train}")
    names = sorted(map(str, Path("set").glob(pattern)))
    with pytest.raises(InputError, match=f"along with the rest: {names[0]}. Add --split train"):
        read(*names)
    assert read(*names, split="all") == [test, train]
    assert read(*names, split="train") == [train]
    assert read(*names, split="test") == [test]
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize("split", [None, "train"])
@pytest.mark.parametrize(
    "names",
    [
        "a.jsonl {s3}/b.jsonl",
        "{here}/a.jsonl {s3}/b.jsonl",
        "test_run/a.jsonl test_run/b.jsonl {s3}/b.jsonl",
        "a.jsonl {s3}/eval_2024/b.jsonl",
        "a.jsonl {above}/b.jsonl",
        "a.jsonl ../b.jsonl",
    ],
)
def test_a_folder_that_only_leads_to_the_inputs_names_no_split(names, split, s3, monkeypatch):
    make("b.jsonl test_project/a.jsonl test_project/test_run/a.jsonl test_project/test_run/b.jsonl")
    s3.put("b.jsonl", b"{}")
    s3.put("eval_2024/b.jsonl", b"{}")
    monkeypatch.chdir("set/test_project")
    names = names.format(s3=s3.url, here=Path.cwd(), above=Path.cwd().parent).split()
    assert len(read(*names, split=split)) == len(names)


@pytest.mark.parametrize("held_out", ["set/test.jsonl", "set/test/a.jsonl", "set/test", "set/gsm_test/"])
def test_held_out_data_is_still_known_beside_an_input_from_elsewhere(held_out, s3):
    make("test.jsonl test/a.jsonl gsm_test/a.jsonl")
    s3.put("web.jsonl", b"{}")
    names = [held_out, f"{s3.url}/web.jsonl"]
    with pytest.raises(InputError, match=f"along with the rest: {held_out}. Add"):
        read(*names)
    assert [item.name for item in find_inputs(names, Path("out"), split="train")] == names[1:]


@pytest.mark.parametrize(
    "other", ["s3://test/b.jsonl", "hf://datasets/dev/test/b.jsonl", "/dev/shm/b.jsonl", "/home/dev/web/b.jsonl"]
)
def test_a_bucket_an_owner_or_a_way_from_the_root_names_no_split(other):
    named = [NamedPath(path, path, is_folder=False) for path in ("/mnt/a.jsonl", other)]
    assert telling_paths(named) == [{"a.jsonl": "/mnt/a.jsonl"}, {"b.jsonl": other}]


def test_a_readme_that_a_shell_has_named_draws_a_warning(capsys):
    make("a.jsonl", CARD)
    assert read("set/README.md", "set/a.jsonl") == ["README.md", "a.jsonl"]
    assert "named them: README.md" in capsys.readouterr().err


def test_a_folders_own_name_does_not_hide_the_splits_in_it():
    make("training/train.jsonl training/test.jsonl")
    assert read("set/training") == read("set/training", split="train") == ["training/train.jsonl"]
    assert read("set/training", split="test") == ["training/test.jsonl"]


def test_a_saved_data_sets_splits_may_have_any_names():
    for split in ("train_sft", "holdout"):
        save_columns(f"set/{split}", text=["a"])
    Path("set/dataset_dict.json").write_text('{"splits": ["train_sft", "holdout"]}')
    assert read() == read(*map(str, Path("set").iterdir())) == ["train_sft/data.arrow"]
    assert read(split="holdout") == ["holdout/data.arrow"]
    assert read(split="all") == ["holdout/data.arrow", "train_sft/data.arrow"]


def test_llm_foundrys_folders_are_splits():
    for split in ("train", "train_small", "val", "val_small"):
        shutil.copytree(MDS_FIXTURES / "text", f"set/{split}")
    assert read() == read("set/train")
    assert read(split="val") == read("set/val")
    assert read(split="train_small") == read("set/train_small")


def test_hundreds_of_files_are_left_out_in_a_few_lines(capsys):
    make(" ".join(f"{n}/train.jsonl {n}/test.jsonl {n}/plot.png" for n in range(400)))
    assert len(read(*(f"set/{n}" for n in range(400)))) == 400
    assert capsys.readouterr().out.splitlines() == [
        "Taking the train split.",
        "Leaving out 400 files (set/0/test.jsonl, set/1/test.jsonl, set/10/test.jsonl, set/100/test.jsonl"
        " and 396 more). Not in that split, but in test. --split takes another, or all.",
        "Leaving out 400 files (set/0/plot.png, set/1/plot.png, set/10/plot.png, set/100/plot.png"
        " and 396 more). Not data. Name a file to have it read.",
    ]
