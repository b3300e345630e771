"""A model's generation_config.json, which says at which ids its text ends."""

import json
from typing import Any

from tokenizers import Tokenizer

from trainer.storage.folder import Folder
from trainer.util import console

GENERATION_FILE = "generation_config.json"
ID_KEYS = ("bos_token_id", "eos_token_id", "pad_token_id")


def read_generation_config(folder: Folder) -> dict[str, Any]:
    """Reads it as transformers does: where a folder has none that can be read, from the ids in config.json."""
    for name in (GENERATION_FILE, "config.json"):
        try:
            if (content := folder.read(name)) is not None:
                items = json.loads(content).items()
                return {key: value for key, value in items if name == GENERATION_FILE or key in ID_KEYS}
        except (ValueError, AttributeError, RecursionError):
            console.warn(f"{folder}/{name} is not a JSON object, and is passed over.")
    return {}


def end_ids(config: dict[str, Any]) -> list[int]:
    ends = config.get("eos_token_id")
    return [end for end in (ends if isinstance(ends, list) else [ends]) if isinstance(end, int) and 0 <= end < 2**31]


def translate_ids(config: dict[str, Any], old: Tokenizer, new: Tokenizer) -> dict[str, Any]:
    """Gives each token its id in another tokenizer. One that is not there keeps its id only as a renamed special."""
    added = new.get_added_tokens_decoder()

    def translate(index: Any) -> Any:
        if not (isinstance(index, int) and 0 <= index < 2**31 and (token := old.id_to_token(index))):
            return index
        found = new.token_to_id(token)
        return index if found is None and index in added and added[index].special else found

    ids = {key: config[key] for key in ID_KEYS if key in config}
    return config | {
        key: [each for each in map(translate, value) if each is not None]
        if isinstance(value, list)
        else translate(value)
        for key, value in ids.items()
    }
