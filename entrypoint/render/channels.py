"""Turns a job's inputs on S3 into SageMaker's channels. A channel that matches no object would fail the job."""

from typing import Any

from entrypoint.render.addresses import is_archive, is_on_s3, is_pair, last_name
from trainer.util import console

_DATA_CHANNELS = {"data.path": "train", "data.val_path": "validation"}


def take_channels(settings: dict[str, Any]) -> list[dict[str, Any]]:
    """Returns the channels, and removes their keys from the settings. The trainer fetches the rest by itself."""
    channels = []
    for key, name in _DATA_CHANNELS.items():
        sources = settings.get(key) or []
        is_single_folder = len(sources) == 1 and is_on_s3(sources[0]) and not is_pair(sources[0])
        if is_single_folder:
            (uri,) = settings.pop(key)
            advice = f" If you mean a .bin/.idx pair, give {uri}.bin." if last_name(uri) else ""
            console.note(f"{key} becomes a channel of the folder {uri}/.{advice}")
            channels.append(_folder_channel(name, uri))
    if is_on_s3(settings.get("model.init_from")):
        channels.append(_model_channel(settings.pop("model.init_from")))
    return channels


def _model_channel(uri: str) -> dict[str, Any]:
    if is_archive(uri):
        return _channel("model", uri) | {"InputMode": "File"}  # FastFile shows only what lies below a folder.
    return _folder_channel("model", uri)


def _folder_channel(name: str, uri: str) -> dict[str, Any]:
    """With no slash, `train` would also bring `train_val`."""
    return _channel(name, f"{uri.rstrip('/')}/")


def _channel(name: str, prefix: str) -> dict[str, Any]:
    source = {"S3DataType": "S3Prefix", "S3Uri": prefix, "S3DataDistributionType": "FullyReplicated"}
    return {"ChannelName": name, "DataSource": {"S3DataSource": source}}
