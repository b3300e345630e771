"""Checks a job's addresses on S3, in all its stages. `render` does not look into a bucket, so it goes by names."""

import os
import re
from pathlib import PurePosixPath
from typing import Any

from entrypoint.platforms.model_archive import ARCHIVE_ENDINGS
from entrypoint.render.request import Request
from trainer.config import sources
from trainer.config.phases import values_of
from trainer.errors import InputError

_DATA_KEYS = ("data.path", "data.val_path")
# Megatron's preprocess_data.py ends the name of a pair in _document or _sentence.
_PAIR_ENDINGS = (".bin", ".idx", "_document", "_sentence")
_FILE_ENDINGS = (
    *ARCHIVE_ENDINGS,
    *(".zip", ".gz", ".zst", ".xz", ".bz2"),
    *(".txt", ".json", ".jsonl", ".csv", ".tsv", ".parquet", ".arrow"),
    *(".safetensors", ".bin", ".pt", ".pth", ".gguf"),
)
_MDS_SHARD = re.compile(r"shard\.\d+\.mds")  # Any other name with that ending is likely the shards' folder.


def check_addresses(request: Request) -> None:
    """Refuses what the trainer would refuse at its start."""
    for key in (*_DATA_KEYS, "model.init_from", "checkpoint.resume"):
        for address in _addresses(request, key):
            if re.search(r"[*?]", address):
                raise InputError(f"{key} is {address}, but patterns do not work on S3. Name a folder.")

    for key in _DATA_KEYS:
        for address in _addresses(request, key):
            if _is_file(address) and not is_pair(address) and not _was_typed_as_folder(request, address):
                raise InputError(
                    f"{key} is the file {address}, but training reads a .bin/.idx pair, or a folder of token files. "
                    "Name the data set's folder, or make token files with trainer prepare. If it is a folder, "
                    "end it with a slash."
                )

    on_sagemaker = request.options.platform == "sagemaker"  # There, a channel brings the model.
    for address in _addresses(request, "model.init_from"):
        if _is_file(address) and not (on_sagemaker and is_archive(address)):
            wanted = "the model's folder, or a .tar.gz of that folder" if on_sagemaker else "a checkpoint's folder"
            raise InputError(
                f"model.init_from is the file {address}. Name {wanted}. If it is a folder, end it with a slash."
            )

    # The first weights bring their own config.
    local_keys = ["data.tokenizer"] if request.config.model.init_from else ["data.tokenizer", "model.config"]
    for key in local_keys:
        for address in _addresses(request, key):
            fix = "Copy it to a folder that all nodes have."
            if on_sagemaker:
                fix = f"Add its folder as a channel in the patch, and set {key}=/opt/ml/input/data/CHANNEL."
            raise InputError(f"{key} is {address}, but the trainer does not read that key from S3. {fix}")


def is_on_s3(value: Any) -> bool:
    return isinstance(value, str) and value.startswith("s3://")


def is_pair(address: str) -> bool:
    return last_name(address).endswith(_PAIR_ENDINGS)


def is_archive(address: str) -> bool:
    return last_name(address).endswith(ARCHIVE_ENDINGS)


def last_name(address: str) -> str:
    """Returns the object's name in lower case. A bucket, and an address that ends in a slash, have none."""
    key = address.removeprefix("s3://").partition("/")[2]
    return "" if key.endswith("/") else PurePosixPath(key).name.lower()


def _addresses(request: Request, key: str) -> list[str]:
    return [value for value in values_of(request.config, key) if is_on_s3(value)]


def _is_file(address: str) -> bool:
    name = last_name(address)
    return name.endswith(_FILE_ENDINGS) or bool(_MDS_SHARD.fullmatch(name))


def _was_typed_as_folder(request: Request, address: str) -> bool:
    """The config drops a source's last slash, so this looks at the settings as they were written."""
    options = request.options
    settings = [*sources.from_environment(os.environ), *sources.from_arguments(options.settings)]
    config_name = options.config or os.environ.get("TRAINER_CONFIG")
    if config_name:
        settings += sources.from_file(sources.find_config(config_name))
    written = [*(setting.value for setting in settings), request.site.patch.get("HyperParameters")]
    return any(f"{address}/" in str(value) for value in written)
