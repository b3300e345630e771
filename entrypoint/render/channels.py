"""Turns a job's inputs on S3 into SageMaker's channels. A channel that matches no object would fail the job."""

from pathlib import PurePosixPath
from typing import Any

from entrypoint.platforms.model_archive import ARCHIVE_ENDINGS
from trainer.errors import InputError
from trainer.util import console

_DATA_CHANNELS = {"data.path": "train", "data.val_path": "validation"}
# Megatron's preprocess_data.py ends the name of a pair in _document or _sentence.
_PAIR_ENDINGS = (".bin", ".idx", "_document", "_sentence")
_FILE_ENDINGS = (
    *ARCHIVE_ENDINGS,
    *(".zip", ".gz", ".zst", ".xz", ".bz2"),
    *(".txt", ".json", ".jsonl", ".csv", ".tsv", ".parquet", ".arrow", ".mds"),
    *(".safetensors", ".bin", ".pt", ".pth", ".gguf"),
)


def take_channels(settings: dict[str, Any]) -> list[dict[str, Any]]:
    """Returns the channels, and removes their keys from the settings. The trainer fetches the rest by itself."""
    _refuse_what_cannot_be_fetched(settings)
    channels = []
    for key, name in _DATA_CHANNELS.items():
        sources = settings.get(key) or []
        is_single_folder = len(sources) == 1 and _is_on_s3(sources[0]) and not _ends_in(sources[0], _PAIR_ENDINGS)
        if is_single_folder:
            (uri,) = settings.pop(key)
            console.note(f"{key} becomes a channel of the folder {uri}/. If you mean a .bin/.idx pair, give {uri}.bin.")
            channels.append(_folder_channel(name, uri))
    if _is_on_s3(settings.get("model.init_from")):
        channels.append(_model_channel(settings.pop("model.init_from")))
    return channels


def _model_channel(uri: str) -> dict[str, Any]:
    if _ends_in(uri, ARCHIVE_ENDINGS):
        return _channel("model", uri) | {"InputMode": "File"}  # FastFile shows only what lies below a folder.
    if _ends_in(uri, _FILE_ENDINGS):
        raise InputError(f"model.init_from is the file {uri}. Name the model's folder, or a .tar.gz of that folder.")
    return _folder_channel("model", uri)


def _folder_channel(name: str, uri: str) -> dict[str, Any]:
    """With no slash, `train` would also bring `train_val`."""
    return _channel(name, f"{uri.rstrip('/')}/")


def _channel(name: str, prefix: str) -> dict[str, Any]:
    source = {"S3DataType": "S3Prefix", "S3Uri": prefix, "S3DataDistributionType": "FullyReplicated"}
    return {"ChannelName": name, "DataSource": {"S3DataSource": source}}


def _refuse_what_cannot_be_fetched(settings: dict[str, Any]) -> None:
    for key in _DATA_CHANNELS:
        for uri in filter(_is_on_s3, settings.get(key) or []):
            if _ends_in(uri, _FILE_ENDINGS) and not _ends_in(uri, _PAIR_ENDINGS):
                raise InputError(
                    f"{key} is the file {uri}, but training reads a .bin/.idx pair, or a folder of token files. "
                    "Name the data set's folder, or make token files with trainer prepare."
                )
    # The first weights bring their own config.
    local_keys = ["data.tokenizer"] if settings.get("model.init_from") else ["data.tokenizer", "model.config"]
    for key in local_keys:
        if _is_on_s3(settings.get(key)):
            raise InputError(
                f"{key} is {settings[key]}, but the trainer does not read that key from S3. "
                f"Add its folder as a channel in the patch, and set {key}=/opt/ml/input/data/CHANNEL."
            )


def _is_on_s3(value: Any) -> bool:
    return isinstance(value, str) and value.startswith("s3://")


def _ends_in(uri: str, endings: tuple[str, ...]) -> bool:
    """Looks at the object's name alone, since a bucket's name may have dots too."""
    key = uri.removeprefix("s3://").partition("/")[2]
    return PurePosixPath(key).name.lower().endswith(endings)
