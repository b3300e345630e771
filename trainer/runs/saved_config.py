"""Tells the config that a start has saved from a config that a person has written."""

from typing import Any

import yaml

from trainer.config.load import dump_yaml
from trainer.config.values import parse_yaml
from trainer.errors import InputError

# A start saves every key, and a person sets only some. These stand for all: one of each section that every release has.
_ALWAYS_SAVED = {
    "run": "compile_timeout_s",
    "model": "overrides",
    "data": "val_fraction",
    "train": "max_skipped_in_a_row",
    "optim": "eps",
    "parallel": "join_timeout_s",
    "checkpoint": "keep_every_steps",
    "precompile": "before_training",
    "eval": "max_samples",
    "log": "every_steps",
}


def was_saved_by_a_start(content: bytes) -> bool:
    """Whether a file spells out all keys, in any order, and is laid out exactly as the trainer writes YAML.

    A comment, an empty line or another style of quotes therefore makes the file the user's.
    """
    try:
        text = content.decode()
        sections = parse_yaml(text, "the config")
    except (UnicodeDecodeError, InputError):
        return False
    if not _has_all_keys(sections):
        return False
    try:
        return dump_yaml(yaml.safe_load(text)) == text
    except (yaml.YAMLError, ValueError):  # YAML's own guess at a type can fail, as for the date 2024-13-01.
        return False


def _has_all_keys(sections: Any) -> bool:
    if not isinstance(sections, dict):
        return False
    return all(isinstance(sections.get(name), dict) and key in sections[name] for name, key in _ALWAYS_SAVED.items())
