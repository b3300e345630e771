"""Each input on S3 reaches the job: as a channel that matches real objects, or by the trainer's own fetch."""

import json

import pytest

from tests.support.launch_files import SAGEMAKER, TRN1
from trainer.data.local_copies import find_in_s3

PAIR = ["corpus_text_document.bin", "corpus_text_document.idx"]
KEYS = [*(f"tokens/{name}" for name in PAIR), "tokens_val/a.bin", "job/model.tar.gz", "job/base.tgz", "hf/config.json"]


@pytest.mark.parametrize(
    ("key", "address", "expected"),
    [
        ("data.path", "tokens", KEYS[:2]),
        ("data.val_path", "tokens/", KEYS[:2]),
        ("model.init_from", "hf", ["hf/config.json"]),
        ("model.init_from", "job/model.tar.gz", ["job/model.tar.gz"]),
        ("model.init_from", "job/base.tgz", ["job/base.tgz"]),
    ],
)
def test_a_channel_matches_its_own_objects_and_no_others(render, key, address, expected):
    request = json.loads(render("sagemaker", *TRN1, *SAGEMAKER, "--fast-file", f"{key}=s3://bucket/{address}"))
    [channel] = request["InputDataConfig"]
    prefix = channel["DataSource"]["S3DataSource"]["S3Uri"].removeprefix("s3://bucket/")
    assert [each for each in KEYS if each.startswith(prefix)] == expected
    assert prefix.endswith("/") or channel["InputMode"] == "File"  # FastFile shows only folders.
    assert key not in request["HyperParameters"]


@pytest.mark.parametrize("name", ["corpus_text_document", *PAIR])
def test_the_trainer_fetches_a_pair_by_itself(render, s3, name):
    for key in KEYS:
        s3.put(key, b"content")
    request = json.loads(render("sagemaker", *TRN1, *SAGEMAKER, f"data.path={s3.url}/tokens/{name}"))
    [address] = json.loads(request["HyperParameters"]["data.path"])
    assert "InputDataConfig" not in request and sorted(find_in_s3(address)[1]) == PAIR


@pytest.mark.parametrize(
    "setting",
    [
        "data.path=s3://bucket/text.jsonl.gz",
        "data.val_path=s3://bucket/set/data-00000.arrow",
        "model.init_from=s3://bucket/hf/model.safetensors",
        "data.tokenizer=s3://bucket/hf",
    ],
)
def test_an_input_that_the_job_could_not_read_is_refused(render, setting):
    render("sagemaker", *TRN1, *SAGEMAKER, setting, status=2)
    assert f"error: {setting.partition('=')[0]} is" in render.warnings
