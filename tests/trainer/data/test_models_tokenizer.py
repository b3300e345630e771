"""Data is trained on only if its tokenizer equals or extends the model's own."""

import json
import shutil
from pathlib import Path

import pytest
from tokenizers import models, normalizers, pre_tokenizers
from transformers import AutoTokenizer

from entrypoint.cli import main
from tests.support.in_process import without_data_checks
from tests.support.published import BEGIN, END, TURN, write_model, write_tokenizer
from tests.support.small import assert_same_curve
from tests.support.stages import stages
from tests.trainer.prepare.test_prepare import prepare
from tests.trainer.tokens.test_conversion import train_sentencepiece
from trainer.errors import InputError
from trainer.tokens.comparison import find_difference
from trainer.tokens.tokenizer import read_tokenizer

TEXT = "There the ferry waits <think> at pier 12.\n\n1. Row. " * 9
MERGES = [("h", "e"), ("e", "r"), ("1", "2")]
REFUSED = "is not the model's tokenizer"
RUN = ["data.val_path=", "train.max_steps=2", "model.init_from=model"]


def write_bpe(folder, merges=MERGES, order=None, special=(BEGIN, END, "<|reserved|>"), words=(), **parts):
    """Writes the bytes, the special tokens and the merged words, in that order."""
    engine = write_tokenizer(folder, special, bos_token=special[0], eos_token=special[1])
    vocabulary = engine.get_vocab()
    vocabulary |= {left + right: index for index, (left, right) in enumerate(merges, len(vocabulary))}
    engine.model = models.BPE(vocabulary, order or merges)
    engine.add_tokens(list(words))
    for name, part in parts.items():
        setattr(engine, name, part)
    engine.save(f"{folder}/tokenizer.json")


@pytest.fixture(autouse=True)
def _model_and_data():
    Path("a.txt").write_text(TEXT)
    write_bpe("model")
    write_model("model", vocab_size=264)
    write_bpe("smaller", MERGES[:1])
    prepare("a.txt", tokenizer="model", out="good")
    prepare("a.txt", tokenizer="smaller", out="bad")


DIGITS = pre_tokenizers.Sequence([pre_tokenizers.Digits(True), pre_tokenizers.ByteLevel(add_prefix_space=False)])
OTHERS = {
    "fewer words": {"merges": MERGES[:2]},
    "other ids": {"merges": MERGES[::-1]},
    "merges in another order": {"order": MERGES[::-1]},
    "another rule for digits": {"pre_tokenizer": DIGITS},
    "lower case": {"normalizer": normalizers.Lowercase()},
    "more words and another rule": {"merges": [*MERGES, ("a", "t")], "pre_tokenizer": DIGITS},
    "swapped special tokens": {"special": (END, BEGIN, "<|reserved|>")},
}


@pytest.mark.parametrize("other", OTHERS)
def test_a_tokenizer_that_the_model_would_misread_is_refused(train, other):
    write_bpe("other", **OTHERS[other])
    ids = prepare("a.txt", tokenizer="other")
    assert AutoTokenizer.from_pretrained("other")(TEXT).input_ids == ids[1:-1]
    if other == "swapped special tokens":
        assert AutoTokenizer.from_pretrained("model").convert_tokens_to_ids(END) != ids[0]
    else:
        assert AutoTokenizer.from_pretrained("model")(TEXT).input_ids != ids[1:-1]
    with pytest.raises(InputError, match=REFUSED):
        train(*RUN, "data.path=out")


@pytest.mark.parametrize(
    "changes",
    [
        {"merges": [*MERGES, ("a", "t")]},
        {"merges": [*MERGES, ("t", "h")], "order": [("t", "h"), *MERGES]},
        {"words": ["ferry"]},
        {"special": (BEGIN, END, TURN)},
        {"pre_tokenizer": pre_tokenizers.Sequence([pre_tokenizers.ByteLevel(add_prefix_space=False)])},
    ],
    ids=["a later merge", "an earlier merge", "an added word", "a renamed token", "another spelling"],
)
def test_one_that_equals_or_extends_it_trains_and_goes_out(train, changes, capsys):
    write_bpe("other", **changes)
    ids = prepare("a.txt", tokenizer="other")
    for steps in (1, 2):
        train(*RUN, "data.path=out", f"train.max_steps={steps}")
    assert main(["export", "run", "--out=export"]) == 0
    assert AutoTokenizer.from_pretrained("export")(TEXT).input_ids == ids[:-1]
    assert "tokenizer" not in capsys.readouterr().err


def test_a_marker_that_only_the_model_has_counts_where_the_data_holds_its_text(train):
    write_bpe("model", words=["<pad>"])
    train(*RUN, "data.path=good", "run.dir=padded")
    write_bpe("model", words=["<think>"])
    with pytest.raises(InputError, match="spells out '<think>'"):
        train(*RUN, "data.path=good")


def test_llama_2s_file_equals_the_tokenizer_json_that_transformers_makes_of_it():
    train_sentencepiece(model_type="bpe", normalization_rule_name="identity", remove_extra_whitespaces=False)
    Path("tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "LlamaTokenizer", "legacy": False}))
    AutoTokenizer.from_pretrained(".").save_pretrained("converted")
    Path("tokenizer_config.json").unlink()
    original, converted = read_tokenizer("tokenizer.model"), read_tokenizer("converted")
    assert not original.encodes_like(converted)
    assert find_difference(original, converted, original.encode([TEXT])[0].tolist(), are_examples=False) is None


@pytest.mark.parametrize("way", ["a folder", "a run", "a branch", "a new stage", "held out", "beside", "named"])
def test_each_way_into_a_run_is_checked_by_the_start_and_by_doctor(train, small_config, way, capsys):
    train(*RUN, "data.path=good", "run.dir=parent")
    shutil.copytree("bad", "foreign", ignore=shutil.ignore_patterns("manifest.json"))
    shutil.copytree("bad", "bare", ignore=shutil.ignore_patterns("*.json"))
    later = stages({"after_step": 3, "data.path": "bare"})
    settings = {
        "a folder": ["data.path=bad"],
        "a run": ["data.path=bad", "model.init_from=parent"],
        "a branch": ["data.path=bad", "checkpoint.resume=parent/checkpoints/step-00000002"],
        "a new stage": ["data.path=good", "run.dir=parent", later.replace("bare", "foreign")],
        "held out": ["data.path=good", "data.val_path=foreign"],
        "beside": ["data.path=foreign"],
        "named": ["data.path=bare", "data.tokenizer=smaller"],
    }[way]
    settings = [*RUN, "train.max_steps=4", *settings]
    with pytest.raises(InputError, match=REFUSED):
        train(*settings)
    capsys.readouterr()
    assert main(["doctor", f"--config={small_config}", "run.dir=run", *settings]) == 2
    assert REFUSED in capsys.readouterr().out


def test_a_model_with_no_tokenizer_takes_any_data(train):
    Path("model/tokenizer.json").unlink()
    train(*RUN, "data.path=bad")
    assert main(["export", "run", "--out=export"]) == 0
    assert len(AutoTokenizer.from_pretrained("export")) == len(AutoTokenizer.from_pretrained("smaller"))


def test_a_stored_run_on_such_data_goes_on_with_its_own_losses(train, small_config, capsys):
    Path("b.txt").write_text(TEXT.replace("ferry", "barge"))
    prepare("b.txt", tokenizer="smaller", out="held-out")
    settings = [*RUN, "data.path=bad", "data.val_path=held-out", "train.max_steps=4"]
    with without_data_checks():
        train(*settings, "run.dir=whole")
        train(*settings, "train.stop_after_steps=2")
    assert main(["doctor", f"--config={small_config}", "run.dir=run", *settings]) == 0
    train(*settings)
    assert_same_curve("run", "whole", tolerance=0)
    assert "The run keeps data that a new run would refuse" in capsys.readouterr().err
    assert main(["eval", "run"]) == 0


def test_a_vocabulary_that_the_user_keeps_too_small_for_the_tokenizer_is_refused(train):
    write_bpe("larger", words=[f"unused{number}" for number in range(9)])
    prepare("a.txt", tokenizer="larger")
    with pytest.raises(InputError, match=r"Set model\.overrides\.vocab_size=271"):
        train(*RUN, "data.path=out", "model.overrides.vocab_size=270")
