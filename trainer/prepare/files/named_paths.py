"""Cuts the paths of inputs that are named side by side down to the parts that may name a split.

A path also has folders that merely lead to the data, such as /home/dev or the bucket test-results.
"""

import collections
import posixpath
import re
from collections.abc import Sequence
from dataclasses import dataclass

from trainer.prepare.files.splits import KEYWORDS

_BUCKET_OR_REPOSITORY = re.compile(r"s3://[^/]+/|hf://datasets/[^/]+/[^/]+/")
_TOP_FOLDER = re.compile(r"/([^/]+/)?")


@dataclass(frozen=True)
class NamedPath:
    """The path by which an input is judged. For a folder, that is the path of a file directly in it."""

    input_name: str
    path: str  # An address, or a path as it was typed. So the working directory is no part of it.
    is_folder: bool


def telling_paths(named: Sequence[NamedPath]) -> list[dict[str, str]]:
    """Returns, for each place, the names of its inputs by their paths below the folders that they all share."""
    by_place = collections.defaultdict(list)
    for each in named:
        by_place[_place_of(each.path)].append(each)
    has_other_places = len(by_place) > 1
    return [_below_shared_folders(together, has_other_places) for together in by_place.values()]


def _place_of(path: str) -> str:
    """Returns the bucket, the hub's repository or the disk's top folder. All relative paths are in one place."""
    place = _BUCKET_OR_REPOSITORY.match(path) or _TOP_FOLDER.match(path)
    return place[0] if place else ""


def _below_shared_folders(together: list[NamedPath], has_other_places: bool) -> dict[str, str]:
    by_path = {_within_place(each.path): each for each in together}
    top = posixpath.commonpath([posixpath.dirname(path) for path in by_path])

    # The last shared folder may still tell these inputs from those of another place, as test/ does beside s3://b/train.
    named_folders = {posixpath.dirname(path) for path, each in by_path.items() if each.is_folder}
    may_be_a_split = top in named_folders or posixpath.basename(top).lower() in KEYWORDS
    if has_other_places and may_be_a_split:
        top = posixpath.dirname(top)
    return {path.removeprefix(f"{top}/"): each.input_name for path, each in by_path.items()}


def _within_place(path: str) -> str:
    """Returns a relative path with no detours, and without the name of a bucket or a repository."""
    store = _BUCKET_OR_REPOSITORY.match(path)
    inside = path.removeprefix(store[0]) if store else path
    return posixpath.normpath(inside).lstrip("/")
