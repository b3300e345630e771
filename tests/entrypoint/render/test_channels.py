"""Each input on S3 reaches the job: as a channel that matches real objects, or by the trainer's own fetch."""

import json
from pathlib import Path

import pytest

from tests.support.launch_files import SAGEMAKER, TRN1
from trainer.data.s3_listing import S3Listing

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


def test_a_corpus_is_copied_to_no_node_by_default(render):
    settings = ["data.path=s3://bucket/tokens", "data.val_path=s3://bucket/held-out"]
    request = json.loads(render("sagemaker", *TRN1, *SAGEMAKER, *settings))
    assert "InputDataConfig" not in request
    assert json.loads(request["HyperParameters"]["data.path"]) == ["s3://bucket/tokens"]


@pytest.mark.parametrize("name", ["corpus_text_document", *PAIR])
def test_the_trainer_fetches_a_pair_by_itself(render, s3, name):
    for key in KEYS:
        s3.put(key, b"content")
    request = json.loads(render("sagemaker", *TRN1, *SAGEMAKER, f"data.path={s3.url}/tokens/{name}"))
    [address] = json.loads(request["HyperParameters"]["data.path"])
    assert "InputDataConfig" not in request and sorted(S3Listing.of(address).objects) == PAIR


PLATFORMS = [["docker"], ["kuberay"], ["sagemaker", *SAGEMAKER], ["slurm"]]


@pytest.mark.parametrize("platform", PLATFORMS, ids=lambda each: each[0])
@pytest.mark.parametrize(
    ("setting", "key"),
    [
        ("data.path=s3://bucket/text.jsonl.gz", "data.path"),
        ("data.path=s3://bucket/t/shard_*", "data.path"),
        ("data.path=s3://bucket/t/shard.00000.mds", "data.path"),
        ("data.val_path=s3://bucket/set/data-00000.arrow", "data.val_path"),
        ("stages=[{after_step: 9, data.path: [s3://bucket/u.jsonl]}]", "data.path"),
        ("model.init_from=s3://bucket/hf/model.safetensors", "model.init_from"),
        ("data.tokenizer=s3://bucket/hf", "data.tokenizer"),
    ],
)
def test_an_input_that_the_job_could_not_read_is_refused(render, platform, setting, key):
    render(*platform, *TRN1, setting, status=2)
    assert f"error: {key} is" in render.warnings


@pytest.mark.parametrize(
    ("setting", "prefix"),
    [
        ("data.path=s3://bucket/tokens.mds/", "tokens.mds/"),
        ("data.path=s3://bucket/tokens.mds", "tokens.mds/"),
        ("data.path=s3://bucket/set.arrow/", "set.arrow/"),
        ("model.init_from=s3://bucket/llama.pt/", "llama.pt/"),
        ("model.init_from=s3://bucket/llama.tar/", "llama.tar/"),
    ],
)
def test_a_folder_may_be_named_like_a_file(render, setting, prefix):
    [channel] = json.loads(render("sagemaker", *TRN1, *SAGEMAKER, "data.fetch=copy", setting))["InputDataConfig"]
    assert channel["DataSource"]["S3DataSource"]["S3Uri"] == f"s3://bucket/{prefix}"


def test_the_slash_counts_in_a_config_file_too(render):
    Path("run.yaml").write_text("model: {config: llama3.1-8b}\ndata: {path: [s3://bucket/set.arrow/]}")
    assert "s3://bucket/set.arrow" in render("docker", "--config=run.yaml")


def test_a_whole_bucket_is_not_taken_for_a_pair(render):
    render("sagemaker", *TRN1, *SAGEMAKER, "data.fetch=copy", "data.path=s3://bucket")
    assert "the folder s3://bucket/." in render.warnings and ".bin" not in render.warnings
