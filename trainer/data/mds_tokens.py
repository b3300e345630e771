"""Unpacks an MDS folder of tokens into token files in a node's cache. Nodes that share the cache share the work."""

import contextlib
import hashlib
import os
import random
import shutil
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import numpy as np

from trainer.errors import InputError, TrainerError
from trainer.formats import arrow_masks, mds, megatron
from trainer.storage.folder import Folder, LocalFolder, S3Folder, modified_ns
from trainer.util import console

_COLUMNS = ("tokens", "input_ids")
_THREADS = 16  # Each holds a shard, of 64 MB by default, a few times over.
_FIXED_TIME = 1_000_000_000  # With one time, the files of all nodes look alike, and only one node has to scan them.


def is_local_mds(path: str) -> bool:
    try:
        with Path(path, mds.INDEX).open("rb") as index:
            return mds.is_index(index.read(mds.INDEX_HEAD_BYTES))
    except OSError:
        return False


@dataclass(frozen=True)
class _TokenShard:
    """A shard of the index, with what the folder holds of it."""

    entry: mds.Shard
    file_name: str  # The compressed file, if the folder has that.
    column: str  # The one with the ids.
    prefix: str  # Of the token files that are made from it.

    @property
    def is_raw_bytes(self) -> bool:
        """Whether the ids are bytes with no stated type, which are read as int64."""
        return self.entry.columns[self.column] == "bytes"

    @property
    def largest_unpacked_bytes(self) -> int:
        """A token file needs at most 4 bytes for an id."""
        return self.entry.size // 2 if self.is_raw_bytes else self.entry.size

    def is_unpacked_in(self, local: Path) -> bool:
        return (local / f"{self.prefix}.idx").exists()  # The index is written last.


class MdsTokens:
    """An MDS folder of token ids, on a disk or in S3."""

    def __init__(self, folder: Folder) -> None:
        """Reads the index, and checks that all shards are there and have a column of tokens."""
        index = folder.read(mds.INDEX) or b""
        entries = mds.read_index(index, folder)
        listed = _sizes_and_times(folder)
        names = [entry.stored_name(listed, folder) for entry in entries]
        self.folder = folder
        self.sizes = {name: listed[name][0] for name in names}
        self._shards = [
            _TokenShard(entry, name, _token_column(entry, folder), prefix=f"{number:08d}")
            for number, (entry, name) in enumerate(zip(entries, names, strict=True))
        ]
        versions = repr([folder.url, [listed[name] for name in names]]).encode()
        self._cache_key = hashlib.sha256(index + versions).hexdigest()[:16]

    def make_local_copy(self, cache: Path, on_progress: Callable[[], None]) -> Path:
        """Returns a folder with a pair of token files for each shard, and makes those that it lacks."""
        local = cache / f"mds-{self._cache_key}"
        missing = [shard for shard in self._shards if not shard.is_unpacked_in(local)]
        if not missing:
            return local

        local.mkdir(parents=True, exist_ok=True)
        most_needed = sum(shard.largest_unpacked_bytes for shard in missing)
        free = shutil.disk_usage(local).free
        if free < most_needed // 2:  # Two bytes may do for each id.
            raise TrainerError(
                f"{self.folder} needs up to {most_needed / 1e9:,.2f} GB more in data.cache, but {cache} has "
                f"{free / 1e9:,.2f} GB free. Make room, or name a larger disk."
            )

        console.say(f"Unpacking {len(missing):,} MDS shards from {self.folder} to {local}.")
        random.SystemRandom().shuffle(missing)  # Nodes that share the cache then seldom take the same shard.
        with ThreadPoolExecutor(min(_THREADS, os.cpu_count() or 1), "mds") as pool:
            for _ in pool.map(lambda shard: self._unpack(shard, local), missing):
                on_progress()
        return local

    def _unpack(self, shard: _TokenShard, local: Path) -> None:
        if shard.is_unpacked_in(local):  # Another node has done it meanwhile.
            return
        place = f"{self.folder}/{shard.file_name}"
        rows = self._read_rows(shard, place)
        ids = np.concatenate(rows)
        if ids.dtype.kind not in "iu" or ids.min(initial=0) < 0 or ids.max(initial=0) >= 2**31:
            read_as = ", read as int64," if shard.is_raw_bytes else ""
            raise InputError(f"{place}: its column {shard.column}{read_as} holds numbers that are no token ids.")

        dtype = megatron.token_type(int(ids.max(initial=0)) + 1)
        sequences = np.array([(len(row), 1) for row in rows])  # Each row ends a document.
        with _new_file(local, f"{shard.prefix}.bin") as stream:
            stream.write(ids.astype(dtype).data)
        with _new_file(local, f"{shard.prefix}.idx") as stream:
            megatron.write_index(stream, dtype, lambda: [sequences])

    def _read_rows(self, shard: _TokenShard, place: str) -> list[np.ndarray]:
        """Returns each row's ids. Refuses a shard in which another column masks some."""
        content = shard.entry.unpack(shard.file_name, self.folder.read(shard.file_name) or b"", self.folder)
        mask_columns = [name for name in shard.entry.columns if arrow_masks.may_mask(name)]
        rows = []
        for row in mds.rows(content, place):
            encoding, cell = row[shard.column]
            rows.append(mds.decode(shard.column, encoding, cell, place))
            for name in mask_columns:
                encoding, cell = row[name]
                values = np.asarray(mds.decode(name, encoding, cell, place))
                arrow_masks.refuse_if_masked(name, values, place, "only trainer prepare reads those from MDS")
        return rows


def _sizes_and_times(folder: Folder) -> dict[str, tuple[int, int]]:
    """Returns each file's size and modification time. S3's listing has both, which saves a request for each file."""
    if isinstance(folder, S3Folder):
        return {name: (item["Size"], modified_ns(item)) for name, item in folder.objects(recursive=True).items()}
    return {name: (size, folder.stat(name).modified_ns) for name, size in folder.files(recursive=True).items()}


@contextlib.contextmanager
def _new_file(folder: Path, name: str) -> Iterator[IO[bytes]]:
    """Opens a file that gets its name only once it is whole and on the disk."""
    with LocalFolder(str(folder)).draft(name) as draft:
        with draft.open("wb") as stream:
            yield stream
            stream.flush()
            os.fsync(stream.fileno())
        os.utime(draft, (_FIXED_TIME, _FIXED_TIME))


def _token_column(shard: mds.Shard, folder: Folder) -> str:
    column = next((name for name in _COLUMNS if name in shard.columns), None)
    if not column or (column != "tokens" and "labels" in shard.columns):
        raise InputError(
            f"{folder} is an MDS folder with the columns {', '.join(shard.columns)}, and not with plain tokens. "
            "trainer prepare makes token files from its text or conversations."
        )
    encoding = shard.columns[column]
    kind, _, _ = encoding.partition(":")
    if kind not in ("bytes", "ndarray"):
        why = "Loading a pickle can run code, so it is not read. " if encoding == "pkl" else ""
        raise InputError(f"{folder} has its column {column} as {encoding}. {why}Tokens must be bytes or an ndarray.")
    return column
