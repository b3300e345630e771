"""Turns a job's inputs on S3 into SageMaker's channels. A channel that matches no object would fail the job."""

from typing import Any

from entrypoint.render.addresses import is_archive, is_on_s3, is_pair, last_name
from entrypoint.render.request import Request
from trainer.util import console

_DATA_CHANNELS = {"data.path": "train", "data.val_path": "validation"}


def take_channels(settings: dict[str, Any], request: Request) -> list[dict[str, Any]]:
    """Returns the channels, and removes their keys from the settings. The trainer reads the rest from S3 by itself."""
    channels = []
    for key, name in _DATA_CHANNELS.items():
        sources = settings.get(key) or []
        is_single_folder = len(sources) == 1 and is_on_s3(sources[0]) and not is_pair(sources[0])
        if is_single_folder and _asks_for_channel(request, name):
            (uri,) = settings.pop(key)
            advice = f" If you mean a .bin/.idx pair, give {uri}.bin." if last_name(uri) else ""
            console.note(f"{key} becomes a channel of the folder {uri}/.{advice}")
            channels.append(_folder_channel(name, uri))
    if is_on_s3(settings.get("model.init_from")):
        channels.append(_model_channel(settings.pop("model.init_from")))
    return channels


def _asks_for_channel(request: Request, name: str) -> bool:
    """SageMaker copies a channel to each node before the job begins, so data goes there only on request."""
    patch = request.site.patch
    patched_channels = [channel.get("ChannelName") for channel in patch.get("InputDataConfig") or []]
    patches_the_mode = "TrainingInputMode" in (patch.get("AlgorithmSpecification") or {})
    patch_needs_it = name in patched_channels or patches_the_mode or bool(patch.get("EnableNetworkIsolation"))
    return request.config.data.fetch == "copy" or request.options.fast_file or patch_needs_it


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
