"""A model's generation_config.json, which says at which ids its text ends."""

import contextlib
import json
from typing import Any, TypeGuard

from tokenizers import Tokenizer

from trainer.storage.folder import Folder
from trainer.util import console

GENERATION_FILE = "generation_config.json"
ID_KEYS = ("bos_token_id", "eos_token_id", "pad_token_id")
_ID_LIMIT = 2**31


def read_generation_config(folder: Folder) -> dict[str, Any]:
    """Reads it as transformers does: where a folder has none that can be read, from the ids in config.json."""
    generation = _read_object(folder, GENERATION_FILE)
    if generation is not None:
        return generation
    config = _read_object(folder, "config.json") or {}
    return {key: value for key, value in config.items() if key in ID_KEYS}


def end_ids(config: dict[str, Any]) -> list[int]:
    """Returns the valid ids in either config's `eos_token_id`, which may be one id or a list."""
    value = config.get("eos_token_id")
    ends = value if isinstance(value, list) else [value]
    return [end for end in ends if _is_id(end)]


def translate_ids(config: dict[str, Any], old: Tokenizer, new: Tokenizer) -> dict[str, Any]:
    """Gives each token its id in another tokenizer. One that is not there keeps its id only as a renamed special."""
    special_ids = {index for index, token in new.get_added_tokens_decoder().items() if token.special}

    def translate(index: Any) -> Any:
        token = old.id_to_token(index) if _is_id(index) else None
        if not token:
            return index
        new_index = new.token_to_id(token)
        if new_index is None and index in special_ids:
            return index
        return new_index

    translated = dict(config)
    for key in config.keys() & ID_KEYS:
        if isinstance(config[key], list):
            translated[key] = [index for index in map(translate, config[key]) if index is not None]
        else:
            translated[key] = translate(config[key])
    return translated


def _is_id(value: Any) -> TypeGuard[int]:
    return isinstance(value, int) and 0 <= value < _ID_LIMIT


def _read_object(folder: Folder, name: str) -> dict[str, Any] | None:
    """Returns None for a file that is missing, and with a warning for one that holds anything but a JSON object."""
    content = folder.read(name)
    if content is None:
        return None
    with contextlib.suppress(ValueError, RecursionError):
        value = json.loads(content)
        if isinstance(value, dict):
            return value
    console.warn(f"{folder}/{name} is not a JSON object, and is passed over.")
    return None
