"""Chooses the files of a folder or a pattern, as `datasets.load_dataset` would.

docs/formats.md lists the differences.
"""

import collections
import posixpath
from collections.abc import Iterable
from dataclasses import dataclass, replace

from trainer.errors import InputError
from trainer.prepare.files import data_files
from trainer.prepare.files.card import CARD_FILE, Card, Subset, matching, read_card
from trainer.prepare.files.file_names import SOURCE_SUFFIXES, suffix_of
from trainer.prepare.files.indexed_folders import SAVED_SPLITS, find_indexes
from trainer.prepare.files.left_out import LeftOut, some_of
from trainer.prepare.files.listing import Given, Listing, StoredFile
from trainer.prepare.files.split_names import find_layout, folders_above
from trainer.prepare.files.splits import ALL, Layout, choose_split


@dataclass(frozen=True)
class Wanted:
    """The user's flags."""

    split: str | None
    subset: str | None
    format_name: str | None


@dataclass(frozen=True)
class _Part:
    """A folder that has a card, or all the files of an input that lie in no such folder."""

    place: str  # For messages.
    sizes: dict[str, int]  # By the paths below the folder.
    card: Card | None
    published: bool  # It is known to be a data set, since it is on the hub or has a card.
    is_pattern: bool  # It is all that a pattern has matched.


@dataclass(frozen=True)
class Choice:
    """The files to read from one input, and whether a card in it lists subsets."""

    files: list[StoredFile]
    has_subsets: bool


def choose_files(listing: Listing, wanted: Wanted, left_out: LeftOut) -> Choice:
    """Returns the data files of the wanted split, in the listing's order."""
    # An index is no data, but it must stay with its shards.
    shards_of_index = find_indexes(listing.files)
    parts = _divide_by_cards(listing, without=set(shards_of_index))
    chosen: set[str] = set()
    for folder, part in parts.items():
        left_out_of_part = LeftOut()
        paths = _choose_in_part(part, wanted, left_out_of_part)
        chosen.update(posixpath.join(folder, path) for path in paths)
        left_out.include(left_out_of_part, posixpath.join(listing.top, folder))
    if not chosen:
        raise InputError(
            f"{listing.name} holds no data files, only {some_of(listing.files)}. "
            "A loading script is never run. Name a file to have it read."
        )
    indexes = {index for index, shards in shards_of_index.items() if shards <= chosen}
    files = [file for path, file in listing.files.items() if path in chosen or path in indexes]
    return Choice(files, has_subsets=any(part.card and part.card.subsets for part in parts.values()))


def _divide_by_cards(listing: Listing, without: set[str]) -> dict[str, _Part]:
    cards = _find_cards(listing)
    sizes_of_folder: dict[str, dict[str, int]] = collections.defaultdict(dict)
    for path, file in listing.files.items():
        if path not in without:
            folder = next((folder for folder in folders_above(path) if folder in cards), "")
            sizes_of_folder[folder][path.removeprefix(f"{folder}/")] = file.size

    is_pattern = listing.given is Given.PATTERN
    parts = {}
    for folder, sizes in sizes_of_folder.items():
        card = cards.get(folder)
        if card and is_pattern and not folder:  # The pattern takes the place of the card's own.
            card = replace(card, subsets=[])
        place = posixpath.join(listing.top, folder) if folder else listing.name
        published = listing.on_hub or card is not None
        parts[folder] = _Part(place, sizes, card, published, is_pattern=is_pattern and list(sizes_of_folder) == [""])
    return parts


def _find_cards(listing: Listing) -> dict[str, Card]:
    """Returns the outermost cards, by their folders."""
    readmes = [path for path in listing.files if posixpath.basename(path) == CARD_FILE]
    if listing.on_hub:  # A repository is one data set, and each README would be a download.
        readmes = [path for path in readmes if path == CARD_FILE]
    cards: dict[str, Card] = {}
    for path in sorted(readmes, key=len):
        if cards.keys().isdisjoint(folders_above(path)):
            card = read_card(listing.files[path])
            if card:
                cards[posixpath.dirname(path)] = card
    return cards


def _choose_in_part(part: _Part, wanted: Wanted, left_out: LeftOut) -> list[str]:
    if not (part.card and part.card.subsets):
        return _choose_by_names(part, wanted, left_out)
    subset = part.card.choose_subset(wanted.subset)
    if subset.patterns_of_split:
        return _choose_by_card(part, subset, wanted, left_out)

    prefix = f"{subset.folder}/" if subset.folder else ""
    inside = {path: size for path, size in part.sizes.items() if path.startswith(prefix)}
    if not inside:
        raise _missing(part, subset, prefix)
    _leave_out_unlisted(part.sizes.keys() - inside.keys(), subset, left_out)
    below = {path.removeprefix(prefix): size for path, size in inside.items()}
    left_out_below = LeftOut()
    chosen = _choose_by_names(replace(part, sizes=below), wanted, left_out_below)
    left_out.include(left_out_below, subset.folder)
    return [prefix + path for path in chosen]


def _choose_by_card(part: _Part, subset: Subset, wanted: Wanted, left_out: LeftOut) -> list[str]:
    splits: dict[str, list[str]] = {}
    missing = set()
    for split, patterns in subset.patterns_of_split.items():
        splits[split] = []
        for pattern in patterns:
            matches = matching(pattern, part.sizes)
            matches = [path for path in matches if path == pattern or not data_files.is_never_data(path)]
            # A pattern stands in for its missing files. They matter only if their split is chosen.
            splits[split] += matches or [pattern]
            if not matches:
                missing.add(pattern)

    layout = Layout([splits])
    chosen = choose_split(layout, wanted.split, part.place, left_out)
    if chosen & missing:
        raise _missing(part, subset, min(chosen & missing))
    left_out.forget(missing)
    _leave_out_unlisted(part.sizes.keys() - set(layout.files()), subset, left_out)
    return data_files.in_main_format(sorted(chosen), left_out)


def _leave_out_unlisted(paths: set[str], subset: Subset, left_out: LeftOut) -> None:
    left_out.add(f"Not among the data files that the card lists for the subset {subset.name}.", paths)


def _missing(part: _Part, subset: Subset, pattern: str) -> InputError:
    return InputError(
        f"{part.place} has no data at {pattern}, where its {CARD_FILE} puts that of the subset {subset.name}. "
        "Fetch those files, choose another --subset, or name the folder or the files that you have."
    )


def _choose_by_names(part: _Part, wanted: Wanted, left_out: LeftOut) -> list[str]:
    if part.is_pattern and _is_one_kind_of_source(part.sizes):
        paths = list(part.sizes)
    else:
        paths = data_files.drop_non_data(part.sizes, wanted.format_name, part.published, left_out)
    if not paths:
        return []
    saved_sets = {posixpath.dirname(path) for path in part.sizes if posixpath.basename(path) == SAVED_SPLITS}
    layout = find_layout(paths, wanted.format_name, part.published, saved_sets)
    split = wanted.split
    if part.is_pattern and split is None and len(layout.split_names()) == 1 and not layout.strays:
        split = ALL  # A pattern such as data/test-* has chosen already.
    chosen = sorted(choose_split(layout, split, part.place, left_out))

    if wanted.format_name == "text":
        return chosen
    if part.published:
        chosen = data_files.without_json_beside_json_lines(chosen, left_out)
        return data_files.in_main_format(chosen, left_out)
    return data_files.without_copies(chosen, left_out)


def _is_one_kind_of_source(paths: Iterable[str]) -> bool:
    """Whether a pattern has asked for just what a data set would not count as data, as **/*.md does."""
    suffixes = {suffix_of(path) for path in paths}
    return len(suffixes) == 1 and suffixes <= SOURCE_SUFFIXES
