"""Tells the config that a start has saved from a config that a person has written."""

from typing import Any

import yaml

from trainer.config.load import dump_yaml
from trainer.config.sources import ALWAYS_SAVED
from trainer.config.values import parse_yaml
from trainer.errors import InputError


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
    places = (key.split(".") for key in ALWAYS_SAVED)
    return all(isinstance(sections.get(section), dict) and leaf in sections[section] for section, leaf in places)
