"""Fetches from the hub what transformers would read of a model or an adapter, and none of the other copies."""

import fnmatch
from pathlib import Path

from trainer.errors import InputError
from trainer.model import peft_config, peft_files
from trainer.model.weight_files import entry_file, files_behind
from trainer.storage import hub
from trainer.storage.paths import expand_home
from trainer.storage.textfile import read_json_object
from trainer.tokens.tokenizer import PUBLISHED_FILES

CONFIG_FILES = ["config.json", peft_config.CONFIG_FILE]  # A repository has at least one of them.


def list_files(key: str, name: str, cache: Path | None) -> tuple[str, list[str]]:
    """Returns a repository's commit, and its files that hold the weights, the configs and the tokenizer."""
    commit, names = hub.list_files(key, name, CONFIG_FILES, cache)

    def fetch(file: str) -> Path:
        return hub.download(key, name, commit, [file], cache) / file

    def matching(*patterns: str) -> list[str]:
        return [file for file in names if any(fnmatch.fnmatch(file, pattern) for pattern in patterns)]

    if peft_config.CONFIG_FILE in names:
        return commit, matching(*PUBLISHED_FILES, peft_config.CONFIG_FILE, peft_files.WEIGHTS_FILE)
    entry = entry_file(names, read_json_object(fetch("config.json")))
    weights = [entry, *files_behind(entry, fetch)] if entry else matching("model*.safetensors")
    return commit, list(dict.fromkeys([*matching(*PUBLISHED_FILES), *weights]))


def locate(key: str, name: str, cache: Path | None = None) -> Path:
    """Returns a model's folder. It fetches a hub id into `cache`, or else into the hub library's own."""
    if not hub.is_hub_id(name):
        return hub.locate(key, name, [])
    commit, files = list_files(key, name, cache)
    return hub.download(key, name, commit, files, cache)


def lasting_name(name: str) -> str:
    """Returns a hub id as it is, and a folder's path in full."""
    return name if hub.is_hub_id(name) else str(expand_home(name).absolute())


def base_key(adapter_name: str) -> str:
    """Returns what messages call an adapter's base."""
    return f"base_model_name_or_path in {adapter_name}/{peft_config.CONFIG_FILE}"


def require_plain_model(adapter_name: str, base_name: str, base_folder: Path) -> None:
    """PEFT would overwrite the base's own adapter, and not add to it."""
    if peft_files.holds_adapter(base_folder):
        raise InputError(f"The base of {adapter_name} is {base_name}, which holds an adapter too. Merge that first.")
    if not (base_folder / "config.json").is_file():
        raise InputError(f"The base of {adapter_name} is {base_name}, which is no folder with a config.json.")
