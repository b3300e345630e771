"""Inputs that are named side by side, as when a shell expands data/* before `prepare` sees it."""

from dataclasses import dataclass, field
from pathlib import Path
from posixpath import basename, dirname, join

from trainer.errors import InputError
from trainer.prepare.files.card import CARD_FILE
from trainer.prepare.files.data_files import is_never_data
from trainer.prepare.files.file_names import format_of
from trainer.prepare.files.indexed_folders import SAVED_SPLITS
from trainer.prepare.files.left_out import LeftOut, some_of
from trainer.prepare.files.listing import HUB_PREFIX, Given, Listing, list_input
from trainer.prepare.files.named_paths import NamedPath, telling_paths
from trainer.prepare.files.split_names import find_layout
from trainer.prepare.files.splits import ALL, KEYWORDS, TRAIN, Layout, choose_split, purpose_of
from trainer.storage.folder import Folder
from trainer.util import console


@dataclass(frozen=True)
class NamedChoice:
    """What --split makes of the inputs whose own names put them into a split."""

    taken_whole: set[str] = field(default_factory=set)
    dropped: set[str] = field(default_factory=set)


def with_saved_sets_whole(listings: list[Listing], out: Path | Folder) -> list[Listing]:
    """Takes saved/* for the folder itself, since its dataset_dict.json shows that no person chose those inputs."""
    folders = {dirname(listing.name) for listing in listings if basename(listing.name) == SAVED_SPLITS}
    merged = {}
    for position, listing in enumerate(listings):
        folder = dirname(listing.name.rstrip("/"))
        if folder not in folders:
            merged[str(position)] = listing
        elif f"{folder}/" not in merged:
            merged[f"{folder}/"] = list_input(folder or ".", out)
    return list(merged.values())


def choose_among_named(
    listings: list[Listing], split: str | None, format_name: str | None, left_out: LeftOut
) -> NamedChoice:
    """Applies --split to inputs such as train.jsonl and test/. Without that flag, all that is named is read."""
    if split == ALL or (split is None and len(listings) == 1):
        return NamedChoice()
    layout = _layout_of_named(listings, format_name)
    if split is None:
        _refuse_held_out(layout, listings)
        return NamedChoice()

    marked = set(layout.files())
    others = [listing for listing in listings if listing.name not in marked]
    other_files = [listing for listing in others if listing.given is Given.FILE]
    if not marked and len(other_files) < len(others):
        return NamedChoice()  # The folders and patterns will answer for the split.
    wants_training = any(KEYWORDS.get(name) == TRAIN for name in split.split("+"))
    layout.unsplit = [listing.name for listing in (others if wants_training else other_files)]
    chosen = choose_split(layout, split, f"the input {some_of(layout.files())}", left_out)
    return NamedChoice(taken_whole=marked & chosen, dropped=set(layout.files()) - chosen)


def _layout_of_named(listings: list[Listing], format_name: str | None) -> Layout:
    """Sorts the inputs themselves into splits, by their names. A pattern has no name to go by."""
    named = []
    for listing in listings:
        if listing.given is Given.FILE:
            named.append(NamedPath(listing.name, _path_of(listing), is_folder=False))
        elif listing.given is Given.FOLDER and not _may_have_splits(listing, format_name):
            # Only the folder's own name is judged, so one file with a name that says nothing stands for its files.
            stand_in = join(_path_of(listing), f"any.{_format_in(listing)}")
            named.append(NamedPath(listing.name, stand_in, is_folder=True))

    data_sets = []
    for name_of_path in telling_paths(named):
        for splits in find_layout(name_of_path, format_name).data_sets:
            data_sets.append({split: [name_of_path[path] for path in paths] for split, paths in splits.items()})
    return Layout(data_sets)


def _path_of(listing: Listing) -> str:
    """Returns the input as it was typed, but a data set on the hub by its whole address."""
    if listing.on_hub:
        return HUB_PREFIX + listing.name.removeprefix(HUB_PREFIX)
    return listing.name


def _may_have_splits(listing: Listing, format_name: str | None) -> bool:
    return CARD_FILE in listing.files or bool(find_layout(listing.files, format_name).data_sets)


def _format_in(listing: Listing) -> str:
    formats = {format_of(path) for path in listing.files}
    return max(formats - {"text"}, default="txt")


def _refuse_held_out(layout: Layout, listings: list[Listing]) -> None:
    """Refuses held-out data that is named together with other data, since a shell may have named it."""
    held_out: set[str] = set()
    for splits in layout.data_sets:
        for split, names in splits.items():
            if purpose_of(split) not in (TRAIN, None):
                held_out.update(names)
    if held_out and len(held_out) < len(listings):
        raise InputError(
            f"You or your shell named held-out data along with the rest: {some_of(held_out)}. "
            "Add --split train to leave it out, or --split all to train on it."
        )


def warn_of_non_data(listings: list[Listing], files_read: set[str]) -> None:
    """Warns where a README or the like is named together with records."""
    named = [file.name for listing in listings if listing.given is Given.FILE for file in listing.files.values()]
    non_data = {name for name in named if name in files_read and is_never_data(basename(name))}
    if non_data and any(format_of(name) != "text" for name in files_read - non_data):
        console.warn(
            f"These are read as data, because you or your shell named them: {some_of(map(basename, non_data))}. "
            "Name their folder to have them left out."
        )
