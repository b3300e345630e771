"""How a length in tokens is written, and which of several lengths holds."""

import json
from pathlib import Path

import pytest
import yaml

from entrypoint import platforms
from entrypoint.platforms.base import Platform
from entrypoint.resolve import resolve_config
from tests.support import sagemaker
from trainer.errors import InputError

BILLION = 10**9


def lengths(config, *arguments, platform=None):
    values = resolve_config(config, arguments, platform or Platform("the test")).flat()
    found = {name: values[f"train.{name}"] for name in ("max_steps", "max_tokens", "epochs")}
    return {name: value for name, value in found.items() if value not in (None, "auto")}


def file_with(train):
    Path("mine.yaml").write_text(f"model.config: tiny\ntrain:\n  {train}\n")
    return "mine.yaml"


@pytest.mark.parametrize(
    ("written", "tokens"),
    [
        *((text, 200 * BILLION) for text in ("200B", "200b", "200 B", "200bn", "200G", "200 billion", "2e11", "0.2T")),
        ("200000000000.0", 200 * BILLION),
        ("1.5T", 1500 * BILLION),
        ("1.001B", 1_001_000_000),
        ("8.2M", 8_200_000),  # In floats, 8.2 x 1e6 falls short of that.
        ("100k", 100_000),
        ("1_000_000", 1_000_000),
        ("200,000,000", 200_000_000),
    ],
)
def test_every_source_takes_a_count_as_people_write_it(written, tokens, monkeypatch):
    expected = {"max_tokens": tokens}
    assert lengths("tiny", f"train.max_tokens={written}") == expected
    assert lengths(file_with(f"max_tokens: {written}")) == expected
    on_sagemaker = platforms.detect(sagemaker.write_tree("ml", {"train.max_tokens": json.dumps(written)}))
    assert lengths("tiny", platform=on_sagemaker) == expected
    monkeypatch.setenv("TRAINER_TRAIN__MAX_TOKENS", written)
    assert lengths("tiny") == expected


@pytest.mark.parametrize(
    ("written", "cause"),
    [
        *((text, "decimals or thousands") for text in ("1,5B", "1,500M", "200.000", "200.000.000", "20,00")),
        *((text, "such as 200B") for text in ("200GB", "200Gi", "B", "1.5", "1.0001k", "-1B", "lots", "inf")),
        ("0B", "at least 1"),
        ("1e30", "below"),
    ],
)
def test_an_unclear_count_is_refused(written, cause):
    with pytest.raises(InputError, match=f"train.max_tokens .*{cause}"):
        lengths("tiny", f"train.max_tokens={written}")


@pytest.mark.parametrize(
    ("in_file", "argument", "expected"),
    [
        ("max_steps: 5", "max_tokens=1k", {"max_tokens": 1000}),
        ("epochs: 2", "max_tokens=1k", {"max_tokens": 1000}),
        ("max_tokens: 1k", "max_steps=5", {"max_steps": 5}),
        ("max_tokens: 1k", "epochs=2", {"epochs": 2}),
        ("max_tokens: 1k", "epochs=null", {"max_tokens": 1000}),
        ("max_tokens: 1k", "max_tokens=null", {}),
        ("max_steps: 5", "max_tokens=null", {"max_steps": 5}),
        ("{max_tokens: 1k, max_steps: auto}", "micro_batch_size=2", {"max_tokens": 1000}),
    ],
)
def test_the_length_that_was_set_last_holds(in_file, argument, expected):
    assert lengths(file_with(in_file), f"train.{argument}") == expected


@pytest.mark.parametrize("other", ["max_steps", "epochs"])
def test_two_lengths_in_one_place_are_refused(other, monkeypatch):
    clash = rf"train.max_tokens \(1k\) and train.{other} \(5\) are both set in "
    with pytest.raises(InputError, match=clash + "the command line"):
        lengths("tiny", "train.max_tokens=1k", f"train.{other}=5")
    with pytest.raises(InputError, match=clash + "mine.yaml"):
        lengths(file_with(f"{{max_tokens: 1k, {other}: 5}}"))
    monkeypatch.setenv("TRAINER_TRAIN__MAX_TOKENS", "1k")
    monkeypatch.setenv(f"TRAINER_TRAIN__{other.upper()}", "5")
    with pytest.raises(InputError, match=clash + "the environment"):
        lengths("tiny")


def test_a_copy_of_a_runs_config_goes_by_its_budget(train):
    train("train.max_tokens=200")
    saved = Path("run/config.yaml").read_text()
    assert yaml.safe_load(saved)["train"]["max_steps"] == 2
    Path("copy.yaml").write_text(f"# My copy.\n{saved}")
    assert lengths("copy.yaml") == {"max_tokens": 200}
