"""Finds the objects of a source in S3."""

import collections
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any

from trainer.errors import InputError
from trainer.formats import mds
from trainer.formats.group_list import refuse_lost_groups
from trainer.formats.megatron import MASK_SUFFIX, PAIR_SUFFIXES
from trainer.formats.token_manifest import MANIFEST, UNFINISHED
from trainer.storage.folder import FileVersion, S3Folder, modified_ns
from trainer.storage.listed_folder import ListedFolder
from trainer.storage.walk import is_hidden
from trainer.tokens.tokenizer import PUBLISHED_FILES

_NEEDED_ENDINGS = (*PAIR_SUFFIXES, MASK_SUFFIX, ".arrow", ".json", *PUBLISHED_FILES)


@dataclass(frozen=True)
class S3Listing:
    """The objects that a source needs: all token files below a folder, or else the one pair that has its prefix."""

    folder: S3Folder
    objects: Mapping[str, Any]  # What S3 lists of each, by its name below the folder.
    pair: str | None = None  # The prefix in the folder, if the source is one pair.

    @classmethod
    def of(cls, url: str) -> "S3Listing":
        folder = S3Folder(url)
        below = folder.objects(recursive=True)
        _refuse_keys_that_lead_outside(url, below)
        refuse_unfinished(url, below)
        refuse_lost_groups(folder, below)

        visible = {name: item for name, item in below.items() if not is_hidden(name)}
        if visible or is_whole_bucket(url):
            listing = cls(folder, {name: item for name, item in visible.items() if name.endswith(_NEEDED_ENDINGS)})
        else:
            listing = cls._of_pair(url)
        if not any(name.endswith((".bin", ".arrow")) for name in listing.objects):
            mds.refuse_splits(url, below)
            raise InputError(f"There are no token files at {url}.")
        return listing

    @classmethod
    def _of_pair(cls, url: str) -> "S3Listing":
        """Lists one pair of Megatron files, with its mask, and with the manifest and the tokenizer beside it."""
        parent, _, last_name = url.rpartition("/")
        prefix = last_name.removesuffix(".bin").removesuffix(".idx")
        folder = S3Folder(parent)
        beside = folder.objects()
        refuse_unfinished(parent, beside)
        wanted = (f"{prefix}.bin", f"{prefix}.idx", prefix + MASK_SUFFIX, MANIFEST, *PUBLISHED_FILES)
        return cls(folder, {name: beside[name] for name in wanted if name in beside}, prefix)

    @property
    def sizes(self) -> dict[str, int]:
        return {name: item["Size"] for name, item in self.objects.items()}

    def listed_folders(self) -> dict[str, ListedFolder]:
        """Returns each folder that has objects, by the start that their names share: "" or "sub/folder/"."""
        versions: dict[str, dict[str, FileVersion]] = collections.defaultdict(dict)
        for name, item in self.objects.items():
            last_name = name.rpartition("/")[2]
            start = name.removesuffix(last_name)
            versions[start][last_name] = FileVersion(item["Size"], modified_ns(item), item["ETag"])
        return {start: ListedFolder(self.folder.path_of(start), within) for start, within in versions.items()}


def is_whole_bucket(url: str) -> bool:
    return "/" not in url.removeprefix("s3://")


def refuse_unfinished(top: str, names: Iterable[str]) -> None:
    """Refuses an output that `prepare` has begun in S3 and not finished. `names` are the files below `top`."""
    paths = {PurePosixPath(name) for name in names if name.endswith((UNFINISHED, MANIFEST))}
    for path in sorted(paths):
        is_marker = path.name == UNFINISHED and not is_hidden(str(path.parent))
        if is_marker and path.with_name(MANIFEST) not in paths:
            folder = f"{top.rstrip('/')}/{path.parent}".removesuffix("/.")
            raise InputError(f"{folder} is unfinished. Run its trainer prepare command again.")


def _refuse_keys_that_lead_outside(url: str, names: Iterable[str]) -> None:
    for name in names:
        if ".." in PurePosixPath(name).parts or name.startswith("/"):
            raise InputError(f"{url} holds the key {name}, which leads outside the folder.")
