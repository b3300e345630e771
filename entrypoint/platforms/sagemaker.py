"""SageMaker's contract with a training container, read from /opt/ml with no toolkit."""

import contextlib
import json
import os
import socket
import tempfile
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from entrypoint.platforms.base import Platform, TimeLimit
from entrypoint.platforms.model_archive import model_folder
from trainer.config.interpolation import escape
from trainer.config.sources import from_mapping
from trainer.config.values import read_value
from trainer.errors import InputError
from trainer.storage.textfile import read_json_object
from trainer.util import console

_CHANNEL_KEYS = {"train": "data.path", "training": "data.path", "validation": "data.val_path"}
CHANNELS = "SageMaker's channels"  # The source of the settings that point at them.
HOSTNAME_LIBRARY = Path("/opt/trainer/libhostname.so")
GRACE_S = 120
# `render` copies the job's MaxRuntimeInSeconds into this hyperparameter. Its prefix keeps it out of the config.
MAX_RUNTIME = "sagemaker_max_runtime_s"
_SET_UP_S = 900  # An allowance for what SageMaker does before the container starts, such as downloading channels.
_LARGEST_SET_UP = 0.1  # As a share of the limit.
_UNSYNCED_MARK = ".checkpoints-not-synced"  # Beside the folder, so that it can be there before the folder is.


def _root(environment: Mapping[str, str]) -> Path | None:
    root = Path(environment.get("SAGEMAKER_BASE_DIR", "/opt/ml"))
    return root if (root / "input/config/resourceconfig.json").exists() else None


def detect(environment: Mapping[str, str]) -> Platform | None:
    root = _root(environment)
    if not root:
        return None
    resources = _read(root, "resourceconfig")
    channels = _channels(root)
    hosts = sorted(resources["hosts"])  # As text, as SageMaker does: algo-10 comes before algo-2.
    hyperparameters = _hyperparameters(root)
    config = _find_config(hyperparameters.pop("config", None), channels.get("config"))
    settings = _channel_settings(channels)
    checkpoints = _synced_folder(root) or root / "checkpoints"
    defaults = {
        "checkpoint.dir": _literal(checkpoints),
        "precompile.cache": _literal(checkpoints / "compile-cache"),
        "data.cache": f"{tempfile.gettempdir()}/data-cache",  # What lies beside the run would be uploaded.
    }
    platform = Platform(
        "SageMaker",
        len(hosts),
        hosts.index(resources["current_host"]),
        hosts[0],
        master_port=7777,
        grace_s=GRACE_S,
        runs_dir=str(root / "output/data"),
        config=config,
        defaults=from_mapping(defaults, "SageMaker"),
        settings=from_mapping(settings, CHANNELS) + from_mapping(hyperparameters, "the hyperparameters"),
        variables=_network_variables(resources, environment) if len(hosts) > 1 else {},
        model_dir=root / "model",
    )
    return with_its_storage(platform, environment)


def time_limit(environment: Mapping[str, str]) -> TimeLimit | None:
    """SageMaker tells a container neither its limit nor when the job began. The age of its files has to stand in."""
    root = _root(environment)
    if not root:
        return None
    given = _unquoted(_read(root, "hyperparameters").get(MAX_RUNTIME))
    runtime_s = read_value(f"The hyperparameter {MAX_RUNTIME}", given, int | None, {"at_least": 0})
    if not runtime_s:
        return None
    configured_at = (root / "input/config/resourceconfig.json").stat().st_mtime
    began_at = configured_at - min(_SET_UP_S, _LARGEST_SET_UP * runtime_s)
    return TimeLimit("SageMaker", began_at + runtime_s)


def _hyperparameters(root: Path) -> dict[str, Any]:
    """Returns the user's hyperparameters, without those that SageMaker adds."""
    return {
        name: _unquoted(value)
        for name, value in _read(root, "hyperparameters").items()
        if not name.startswith(("sagemaker_", "_tuning_"))
    }


def _channel_settings(channels: Mapping[str, Path]) -> dict[str, Any]:
    """Returns the settings that point the run at its channels."""
    settings: dict[str, Any] = {}
    for name, key in _CHANNEL_KEYS.items():
        if name in channels:
            settings[key] = [_literal(channels[name])]
    if "validation" in channels:
        settings["data.val_fraction"] = 0
    if "model" in channels:
        settings["model.init_from"] = _literal(model_folder(channels["model"]))
    return settings


def with_its_storage(platform: Platform, environment: Mapping[str, str]) -> Platform:
    """Adds which folders outlast the job, if this is a SageMaker job."""
    root = _root(environment)
    if not root:
        return platform
    # A channel from S3 is only a copy, and says how it is distributed. Any other is a mount of a file system.
    channels = _read(root, "inputdataconfig")
    folders = [path for path in root.glob("input/data/*") if "S3DistributionType" not in channels.get(path.name, {})]
    synced = _synced_folder(root)
    kept_dirs = tuple(map(str, [synced, *folders] if synced else folders))
    return replace(platform, kept_dirs=kept_dirs, synced_dir=synced, discards_its_disks=True)


def _synced_folder(root: Path) -> Path | None:
    """Returns the folder that SageMaker syncs with S3, which it does only for a job with a CheckpointConfig.

    AWS's guide names no sign of that. Its XGBoost container and its debugger read the folder from
    checkpointconfig.json, and the SDK's manual has a script test whether the default folder exists.
    """
    default = root / "checkpoints"
    if (root / "input/config/checkpointconfig.json").exists():
        named = Path(_read(root, "checkpointconfig").get("LocalPath") or default)
        return root / named.relative_to("/opt/ml") if named.is_relative_to("/opt/ml") else named
    is_sagemakers = default.is_dir() and not (root / _UNSYNCED_MARK).exists()
    return default if is_sagemakers else None


def mark_unsynced_folder(platform: Platform) -> None:
    """Notes that SageMaker has made no default folder. Call it before the job can make that folder itself.

    A further command in the container would otherwise take the folder for synced.
    """
    root = _root(os.environ)
    if root and not platform.synced_dir:
        with contextlib.suppress(OSError):  # Then the job cannot make the folder either.
            (root / _UNSYNCED_MARK).touch()


def record_failure(message: str) -> None:
    """Writes SageMaker's failure file. It shows only 1,024 characters, so a long traceback's last line is put first."""
    root = _root(os.environ)
    if root:
        with contextlib.suppress(OSError):
            (root / "output").mkdir(exist_ok=True)
            cause = f"{message.splitlines()[-1]}\n" if len(message) > 1024 else ""
            (root / "output/failure").write_text(console.redact(cause + message))


def _read(root: Path, name: str) -> dict[str, Any]:
    path = root / f"input/config/{name}.json"
    return read_json_object(path) if path.exists() else {}


def _literal(path: Path) -> str:
    return escape(str(path))


def _channels(root: Path) -> dict[str, Path]:
    declared = _read(root, "inputdataconfig")
    for name, channel in declared.items():
        if channel.get("TrainingInputMode") == "Pipe":
            raise InputError(
                f"The channel {name} is in Pipe mode, but training seeks in its files. Use File or FastFile."
            )
    return {path.name: path for path in root.glob("input/data/*") if path.is_dir()}


def _unquoted(value: Any) -> Any:
    """Removes the JSON quotes in which some SDK classes wrap text. Anything else is read later, by its key's type."""
    if isinstance(value, str) and value.startswith('"'):
        with contextlib.suppress(ValueError):
            return json.loads(value)
    return value


def _find_config(name: str | None, channel: Path | None) -> str | None:
    """Returns the config that the hyperparameter names, or else the only YAML file of the config channel."""
    if not channel:
        return name
    if name:
        return str(channel / name) if (channel / name).is_file() else name
    files = sorted(path for path in channel.rglob("*") if path.suffix.lower() in (".yaml", ".yml"))
    if len(files) != 1:
        raise InputError(f"The config channel holds {len(files)} YAML files. Name one in the hyperparameter `config`.")
    return str(files[0])


def _network_variables(resources: dict[str, Any], environment: Mapping[str, str]) -> dict[str, str]:
    # Every node may call itself "aws". Collectives would then take the nodes for one, and try to share memory.
    variables = {"NCCL_HOSTID": resources["current_host"]}
    if socket.gethostname() != resources["current_host"] and HOSTNAME_LIBRARY.exists():
        variables["TRAINER_HOSTNAME"] = resources["current_host"]
        variables["LD_PRELOAD"] = f"{HOSTNAME_LIBRARY} {environment.get('LD_PRELOAD', '')}".strip()
    # The SDK's local mode names an interface that does not exist.
    interface = resources.get("network_interface_name", "")
    existing = [name for _, name in socket.if_nameindex()]
    if interface in existing:
        variables |= {f"{library}_SOCKET_IFNAME": interface for library in ("GLOO", "NCCL", "CCOM")}
    return variables
