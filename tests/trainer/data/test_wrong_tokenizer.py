"""Ids that fit the model's vocabulary, and are another tokenizer's. test_doctor.py has this for data on a disk."""

import json
from pathlib import Path

import pytest
import tokenizers

from entrypoint.cli import main
from trainer.errors import InputError

SHAPE = ["model.overrides.vocab_size=258", "model.overrides.bos_token_id=0", "train.max_steps=1", "data.val_path="]


@pytest.fixture(autouse=True)
def _two_tokenizers():
    """`words.json` has no begin token, and ends a document with id 0. The bytes tokenizer begins one with 256."""
    Path("text.txt").write_text("a b " * 200)
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"<|endoftext|>": 0, "a": 1, "b": 2}, "a"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    words.save("words.json")
    assert main(["prepare", "text.txt", "--tokenizer=words.json", "--out=by-words"]) == 0
    assert main(["prepare", "text.txt", "--tokenizer=bytes", "--out=by-bytes"]) == 0


@pytest.fixture
def bytes_in_s3(s3):
    for path in Path("by-bytes").iterdir():
        s3.put(f"tokens/{path.name}", path.read_bytes())
    return f"data.path={s3.url}/tokens"


def test_eval_refuses_although_the_models_tokenizer_has_no_begin_token(train, capsys):
    train(*SHAPE, "data.path=by-words")
    assert main(["export", "run", "--out=model"]) == 0
    assert main(["eval", "model", "data.val_path=by-words", "data.seq_len=16"]) == 0
    assert "own tokenizer" not in capsys.readouterr().err
    assert main(["eval", "run", "data.val_path=by-bytes"]) == 2
    assert "is not the model's tokenizer" in capsys.readouterr().err


def test_fetched_data_must_agree_with_the_named_tokenizer(train, bytes_in_s3):
    with pytest.raises(InputError, match="made with bytes, which differs from data.tokenizer"):
        train(*SHAPE, bytes_in_s3, "data.tokenizer=words.json")


def test_fetched_data_is_compared_with_the_first_weights(train, bytes_in_s3, capsys):
    train(*SHAPE, "data.path=by-words", "run.dir=first")
    assert main(["export", "first", "--out=weights"]) == 0
    assert json.loads(Path("weights/config.json").read_text())["bos_token_id"] == 0
    with pytest.raises(InputError, match="gives 'a' the id 97, where the model has 1"):
        train(*SHAPE, bytes_in_s3, "model.init_from=weights")
    Path("weights/tokenizer.json").unlink()
    train(*SHAPE, bytes_in_s3, "model.init_from=weights")
    assert "id 256, but the model's begin with 0" in capsys.readouterr().err


def test_doctor_does_not_vouch_for_data_that_it_has_not_fetched(bytes_in_s3, capsys):
    main(["doctor", "--config=tiny", *SHAPE, bytes_in_s3, "data.tokenizer=words.json", "data.fetch=copy"])
    report = capsys.readouterr().out
    assert "words.json fits the model" in report and "fits the data" not in report


def test_doctor_checks_data_that_is_read_in_place(bytes_in_s3, capsys):
    assert main(["doctor", "--config=tiny", *SHAPE, bytes_in_s3, "data.tokenizer=words.json"]) != 0
    assert "holds the token id 257" in capsys.readouterr().out
