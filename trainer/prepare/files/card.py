"""A data set's card: the YAML at the top of its README.md, which may say which files make each subset and split."""

import json
import posixpath
import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import yaml

from trainer.errors import InputError
from trainer.prepare.files.left_out import some_of
from trainer.prepare.files.listing import StoredFile

CARD_FILE = "README.md"
_MAX_CARD_BYTES = 2**24
_FRONT_MATTER = re.compile(r"\s*---[ \t]*\n(.*?)\n---[ \t]*(\n|$)", re.DOTALL)
# A page of a web site has front matter too, but with other keys.
_CARD_KEY = re.compile(
    r"^(configs|dataset_info|license|language|pretty_name|size_categories|task_categories) *:", re.MULTILINE
)
_CONFIGS_KEY = re.compile(r"^configs *:", re.MULTILINE)
_GLOB_PIECE = re.compile(r"\*\*/|\*\*|\[!?[^\]]+\]|.", re.DOTALL)
_REGEX_OF_WILDCARD = {"**/": "(.*/)?", "**": ".*", "*": "[^/]*", "?": "[^/]"}


@dataclass(frozen=True)
class Subset:
    """An entry of the card's `configs`."""

    name: str
    is_default: bool
    folder: str  # Its `data_dir`, or "" for the card's own folder.
    patterns_of_split: dict[str, list[str]]  # Relative to the card. Empty where the files' names give the splits.


@dataclass(frozen=True)
class Card:
    """A data set's README.md, and the subsets that it lists."""

    name: str
    subsets: list[Subset]

    def choose_subset(self, wanted: str | None) -> Subset:
        """Returns the subset of that name, or the default one."""
        names = some_of((subset.name for subset in self.subsets), 20)
        if wanted is not None:
            for subset in self.subsets:
                if subset.name == wanted:
                    return subset
            raise InputError(f"--subset is {wanted}, but {self.name} lists only these subsets: {names}.")
        defaults = [subset for subset in self.subsets if subset.is_default or len(self.subsets) == 1]
        if len(defaults) != 1:
            raise InputError(
                f"{self.name} lists several subsets, and no one default: {names}. "
                "Choose one with --subset NAME, or name its folder."
            )
        return defaults[0]


def read_card(readme: StoredFile) -> Card | None:
    """Returns the card, if this README is that of a data set."""
    content = readme.read(_MAX_CARD_BYTES)
    decoded = content.decode(json.detect_encoding(content), "replace")
    text = re.sub(r"\r\n?", "\n", decoded)
    front_matter = _FRONT_MATTER.match(text)
    if not front_matter or not _CARD_KEY.search(front_matter[1]):
        return None
    if not _CONFIGS_KEY.search(front_matter[1]):
        return Card(readme.name, [])
    try:
        configs = yaml.safe_load(front_matter[1])["configs"] or []
        # Old cards list only the names, which a loading script gave their meaning.
        return Card(readme.name, [_subset(config) for config in configs if not _is_old_name(config, configs)])
    except (yaml.YAMLError, RecursionError, ValueError, TypeError, KeyError, AttributeError) as error:
        cause = f"an entry has no {error}" if isinstance(error, KeyError) else " ".join(str(error).split())
        raise InputError(
            f"Cannot read the configs at the top of {readme.name}: {cause}. Mend them, or name the data files."
        ) from error


def _is_old_name(config: Any, configs: Any) -> bool:
    return isinstance(configs, list) and isinstance(config, str)


def _subset(config: dict[str, Any]) -> Subset:
    name = _text(config.get("config_name", "default"))
    folder = posixpath.normpath(_text(config.get("data_dir") or "."))
    data_files = _as_list(config.get("data_files") or [])
    patterns_of_split: dict[str, list[str]] = {}
    for entry in data_files:
        if isinstance(entry, str):
            entry = {"split": "train", "path": entry}
        patterns = [posixpath.normpath(posixpath.join(folder, _text(path))) for path in _as_list(entry["path"])]
        patterns_of_split.setdefault(_text(entry["split"]), []).extend(patterns)
    is_default = name == "default" or bool(config.get("default"))
    return Subset(name, is_default, "" if folder == "." else folder, patterns_of_split)


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _text(value: Any) -> str:
    """YAML reads a name such as 2024 as a number."""
    if isinstance(value, list | dict):
        raise TypeError(f"a {type(value).__name__} stands where a name or a path belongs")
    return str(value)


def matching(pattern: str, paths: Collection[str]) -> list[str]:
    """Returns the paths that a card's pattern matches. As in `datasets`, only ** matches across folders."""
    if pattern in paths:
        return [pattern]
    try:
        regex = re.compile("".join(map(_as_regex, _GLOB_PIECE.findall(pattern))))
    except re.error:  # A range such as [z-a] matches nothing.
        return []
    return [path for path in paths if regex.fullmatch(path)]


def _as_regex(piece: str) -> str:
    if piece in _REGEX_OF_WILDCARD:
        return _REGEX_OF_WILDCARD[piece]
    if len(piece) > 1:
        return piece.replace("[!", "[^", 1)
    return re.escape(piece)
