"""Merges settings into one typed config, fills in the derived defaults, and writes the result back as YAML."""

import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import yaml
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from trainer.config.callback_entries import CALLBACKS, read_callbacks
from trainer.config.catalog import BUILT_IN
from trainer.config.declaration import PathUse
from trainer.config.interpolation import check_references, check_resolvers, escape
from trainer.config.schema import AUTO, KEYS, KEYS_BY_JOB, PATHS, Config
from trainer.config.sources import OVERRIDES, Setting
from trainer.config.stage_entries import read_stages
from trainer.config.values import is_null, read_value
from trainer.errors import InputError
from trainer.storage.paths import expand_home

# In an address: before its host, or in its query.
_CREDENTIALS = re.compile(
    r"(?i)://[^/]*(:.*)?@|^[^/:]+:[^/]+@|^https?:.*@|[?&;][\w-]*(token|key|secret|sig|pass|pwd|auth|cred|code)[\w-]*="
)
# A comma in a password cuts an address into two items, of which the first has a colon with no port behind it.
_CUT_OFF_CREDENTIALS = re.compile(r"://[^/:\[]+:(?!\d*(/|$))")
_SCHEME_OTHER_THAN_S3 = re.compile(r"\b(?!s3://)\w+://")
_KEYS_WITH_ANY_SCHEME = (OVERRIDES, CALLBACKS, "log.mlflow_uri")
_NOT_PATHS = ("s3://", "builtin:")
RUN_DIR = "${run.dir}"


def load_config(name: str, settings: Iterable[Setting], runs_dir: str = "runs") -> Config:
    """Merges the settings, of which later ones win. The default run folder is `name` in `runs_dir`."""
    settings = list(settings)
    tree = _merged(settings)
    # Set first, so that other values can refer to ${run.dir}.
    if is_null(OmegaConf.to_container(tree.run)["dir"]):  # type: ignore[index, call-overload]
        tree.run.dir = escape(f"{runs_dir}/{name}")

    sources = {setting.key: setting.source for setting in settings}
    config = Config.from_flat({key: _read_key(tree, key, sources.get(key)) for key in KEYS})
    _check_addresses(config)
    return _with_derived_defaults(config)


def _merged(settings: list[Setting]) -> DictConfig:
    """Returns the defaults with the settings laid over them. References are checked, but not yet resolved."""
    tree = _tree(Config().flat())
    check_references(settings)
    for setting in settings:
        try:
            check_resolvers(setting)
            OmegaConf.update(tree, setting.key, setting.value, merge=isinstance(setting.value, dict))
        except OmegaConfBaseException as error:
            raise _unresolved(setting.key, setting.source, error) from error
    return tree


def _read_key(tree: DictConfig, key: str, source: str | None) -> Any:
    """Resolves a key's references, and gives the value its type. `source` is where the key was set, if it was."""
    try:
        value = OmegaConf.select(tree, key, throw_on_missing=True)
        if OmegaConf.is_config(value):
            value = OmegaConf.to_container(value, resolve=True, throw_on_missing=True)
    except OmegaConfBaseException as error:
        raise _unresolved(key, source or "the config", error) from error
    if KEYS[key].default == "" and is_null(value):  # The default is derived from run.dir.
        return ""
    if key in KEYS_BY_JOB and str(value).strip().lower() == AUTO:
        return AUTO
    label = f"{key} (from {source})" if source else key
    if key == CALLBACKS:
        return read_callbacks(label, value)
    typed = read_value(label, value, KEYS[key].type, KEYS[key].metadata.get("bounds"))
    return read_stages(label, typed) if key == "stages" else typed


def to_yaml(config: Config) -> str:
    """Returns text that loads as the same config. Reused with another run.dir, it does not write into this run.

    It leaves out the deadline, which is one job's and would refuse the next.
    """
    values = config.flat() | {"run.stop_at": None}
    derived = _derived_defaults(config)
    written = {key: escape(value) for key, value in values.items()}
    for key in ("checkpoint.dir", "log.tensorboard_dir"):
        if values[key] == derived[key]:
            written[key] = f"{RUN_DIR}/{Path(derived[key]).name}"
    return dump_yaml(OmegaConf.to_container(_tree(written)))


def dump_yaml(sections: Any) -> str:
    """Lays out a saved config. A run recognises its own file by this layout, so the layout must not change."""
    return yaml.safe_dump(sections, sort_keys=False, allow_unicode=True)


def changed_settings(config: Config) -> dict[str, Any]:
    """Returns the keys that differ from their defaults, ready to be read again."""
    defaults = Config().flat() | _derived_defaults(config)
    return {key: escape(value) for key, value in config.flat().items() if value != defaults[key]}


def with_default_min_lr(config: Config) -> Config:
    """Gives an unset `optim.min_lr` its default. Loading does not, because a resume takes the checkpoint's."""
    if config.optim.min_lr is not None or "optim.lr" in config.undecided:
        return config
    return config.updated({"optim.min_lr": config.optim.lr / 10})


def _derived_defaults(config: Config) -> dict[str, Any]:
    run_dir = Path(config.run.dir)
    return {
        "checkpoint.dir": str(run_dir / "checkpoints"),
        "precompile.cache": str(run_dir.parent / "compile-cache"),
        "data.cache": str(run_dir.parent / "data-cache"),
        "log.tensorboard_dir": str(run_dir / "tensorboard"),
    }


def absolute(path: str) -> str:
    """Makes a path absolute, because workers need not share the working directory. An address stays as it is."""
    if path.startswith("s3:") and not re.match(r"s3://[^/]", path):
        raise InputError(f"{path!r} is no S3 address. One has the form s3://BUCKET/PREFIX.")
    return path.rstrip("/") if path.startswith(_NOT_PATHS) else os.path.abspath(expand_home(path))  # noqa: PTH100


def same_path(name: str, saved: str | None) -> bool:
    """Whether a key names what it did in a saved config. A path was made absolute only while it existed."""
    return saved in (name, absolute(name))


def _tree(values: dict[str, Any]) -> DictConfig:
    nested: dict[str, Any] = {}
    for key, value in values.items():
        section, _, leaf = key.rpartition(".")
        target = nested.setdefault(section, {}) if section else nested
        target[leaf] = value
    return OmegaConf.create(nested)


def _unresolved(key: str, source: str, error: Exception) -> InputError:
    return InputError(f"{key} (from {source}) cannot be resolved: {str(error).splitlines()[0]}")


def _holds_credentials(value: Any) -> bool:
    items = value if isinstance(value, list) else [value]
    texts = [unquote(str(item)) for item in items]
    return any(_CREDENTIALS.search(text) or _CUT_OFF_CREDENTIALS.search(text) for text in texts)


def _check_addresses(config: Config) -> None:
    """Refuses an address that holds credentials or cannot be used, in the config's own keys and in each stage's."""
    flat = config.flat()
    stages = flat.pop("stages")
    for values in (flat, *stages):
        for key, value in values.items():
            _check_address(key, value)


def _check_address(key: str, value: Any) -> None:
    if _holds_credentials(value):  # The config is saved and logged.
        raise InputError(f"{key} holds credentials. Pass them in variables, such as MLFLOW_TRACKING_PASSWORD.")
    scheme = _SCHEME_OTHER_THAN_S3.search(str(value))
    if scheme and key not in _KEYS_WITH_ANY_SCHEME:
        raise InputError(f"{key} is {value!r}, but {scheme[0]} is not supported. Use a folder or s3://.")
    if key in PATHS and PATHS[key].local and str(value).startswith("s3://"):
        raise InputError(f"{key} is {value}, but must be a folder. Put the s3:// address in checkpoint.dir.")


def _with_derived_defaults(config: Config) -> Config:
    """Fills in the folders that follow from `run.dir`, and makes all paths absolute."""
    config = config.updated({"run.dir": absolute(config.run.dir)})
    flat = config.flat()
    for key, default in _derived_defaults(config).items():
        if flat[key] == KEYS[key].default:
            flat[key] = default
    flat = _with_absolute_paths(flat)
    flat["stages"] = [_with_absolute_paths(entry) for entry in flat["stages"]]
    return Config.from_flat(flat)


def _with_absolute_paths(values: dict[str, Any]) -> dict[str, Any]:
    return {key: _absolute_value(value, PATHS[key]) if key in PATHS else value for key, value in values.items()}


def _absolute_value(value: Any, use: PathUse) -> Any:
    if isinstance(value, list):
        return [_absolute_value(item, use) for item in value]
    if value is None or value in use.words:
        return value
    is_name = use.or_name and (value in (*BUILT_IN, "bytes") or not expand_home(value).exists())
    return value if is_name else absolute(value)
