"""Folders in which an index lists the shards: MDS with its index.json, and `save_to_disk` with its state.json."""

import collections
import functools
import io
from collections.abc import Collection
from dataclasses import replace
from pathlib import PurePosixPath
from posixpath import basename, dirname
from typing import IO

from trainer.errors import InputError
from trainer.formats import arrow, mds
from trainer.prepare.files.listing import StoredFile

SAVED_SPLITS = "dataset_dict.json"  # `save_to_disk` writes it beside a folder for each split.
_SAVED_STATE = "state.json"
_MAX_INDEX_BYTES = 2**28
_MAX_STATE_BYTES = 2**24


def is_mds_shard(path: str) -> bool:
    return ".mds" in path and ".mds" in PurePosixPath(path).suffixes


def find_indexes(paths: Collection[str]) -> dict[str, set[str]]:
    """Returns the shards that each index may list. It goes by the names, and so fetches no file."""
    shards_of_index = collections.defaultdict(set)
    for path in paths:
        if path.endswith(".arrow"):
            candidates = [PurePosixPath(path).with_name(_SAVED_STATE)]
        elif is_mds_shard(path):
            candidates = [folder / mds.INDEX for folder in PurePosixPath(path).parents]
        else:
            continue
        for index in map(str, candidates):
            if index in paths:
                shards_of_index[index].add(path)
    return dict(shards_of_index)


def with_listed_shards(files: dict[str, StoredFile]) -> list[StoredFile]:
    """Keeps the shards that each index lists, and drops the index and what else belongs to the format."""
    return _without_saved_bookkeeping(_with_mds_unpacked(files))


def _with_mds_unpacked(files: dict[str, StoredFile]) -> dict[str, StoredFile]:
    """Puts the shards that an MDS index lists in the place of its folder's files. A merged index covers those below."""
    indexes = [name for name in files if basename(name) == mds.INDEX]
    for index in sorted(indexes, key=len):
        if index not in files:
            continue
        content = files[index].read(_MAX_INDEX_BYTES)
        if not mds.is_index(content):
            continue
        folder = dirname(index)
        replaced = {}
        for name, file in files.items():
            if name == index:
                replaced.update(_mds_shards(content, folder, files))
            elif not name.startswith(f"{folder}/"):
                replaced[name] = file
        files = replaced
    return files


def _mds_shards(index: bytes, folder: str, files: dict[str, StoredFile]) -> dict[str, StoredFile]:
    below = {name.removeprefix(f"{folder}/"): file for name, file in files.items() if name.startswith(f"{folder}/")}
    shards = {}
    for shard in mds.read_index(index, folder):
        stored_name = shard.stored_name(below, folder)
        stored = below[stored_name]
        unpack = functools.partial(_unpacked, shard, stored_name, folder, stored)
        name = f"{folder}/{shard.name}"
        shards[name] = replace(stored, name=name, open=unpack)
    return shards


def _unpacked(shard: mds.Shard, stored_name: str, folder: str, stored: StoredFile) -> IO[bytes]:
    with stored.open() as stream:
        return io.BytesIO(shard.unpack(stored_name, stream.read(), folder))


def _without_saved_bookkeeping(files: dict[str, StoredFile]) -> list[StoredFile]:
    """Of each `save_to_disk` folder, keeps the Arrow files that it lists."""
    dropped: set[str] = set()
    for name, file in files.items():
        if basename(name) != _SAVED_STATE:
            continue
        state = file.read(_MAX_STATE_BYTES)
        if b'"_data_files"' not in state:
            continue
        folder = dirname(name)
        listed = {f"{folder}/{shard}" for shard in arrow.listed_files(state, name)}
        missing = listed - files.keys()
        if missing:
            raise InputError(f"{min(missing)} is missing, though {name} lists it.")
        caches = {other for other in files if other.endswith(".arrow") and dirname(other) == folder} - listed
        dropped |= {name, f"{folder}/dataset_info.json", f"{folder}/README.md", *caches}
    if files and files.keys() <= dropped:
        raise InputError(f"{min(files)} belongs to a saved data set with no rows.")
    return [file for name, file in files.items() if name not in dropped]
