"""Unpacks an MDS folder of tokens into token files in a node's cache. Nodes that share the cache share the work."""

import hashlib
import os
import random
import shutil
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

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
            return mds.is_index(index.read(4096))
    except OSError:
        return False


class MdsTokens:
    def __init__(self, folder: Folder) -> None:
        """Reads the index, and checks that all shards are there and have a column of tokens."""
        index = folder.read(mds.INDEX) or b""
        self.folder, self.shards = folder, mds.read_index(index, folder)
        if isinstance(folder, S3Folder):
            listed = {name: (item["Size"], modified_ns(item)) for name, item in folder.objects(True).items()}
        else:
            listed = {name: (size, int(folder.version(name))) for name, size in folder.files(True).items()}
        self._names = [shard.stored_name(listed, folder) for shard in self.shards]
        self._columns = [_token_column(shard, folder) for shard in self.shards]
        self.sizes = {name: listed[name][0] for name in self._names}
        versions = repr([folder.url, [listed[name] for name in self._names]]).encode()
        self._key = hashlib.sha256(index + versions).hexdigest()[:16]

    def stage(self, cache: Path, on_progress: Callable[[], None]) -> Path:
        """Returns a folder with a pair of token files for each shard, and makes those that it lacks."""
        local = cache / f"mds-{self._key}"
        if missing := [at for at in range(len(self.shards)) if not (local / f"{at:08d}.idx").exists()]:
            local.mkdir(parents=True, exist_ok=True)
            sizes = [self.shards[at].size // (2 if self._encoding(at) == "bytes" else 1) for at in missing]
            if (free := shutil.disk_usage(local).free) < sum(sizes) // 2:  # Two bytes may do for each id.
                raise TrainerError(
                    f"{self.folder} needs up to {sum(sizes) / 1e9:,.2f} GB more in data.cache, but {cache} has "
                    f"{free / 1e9:,.2f} GB free. Make room, or name a larger disk."
                )
            console.say(f"Unpacking {len(missing):,} MDS shards from {self.folder} to {local}.")
            random.SystemRandom().shuffle(missing)  # So nodes that share the cache seldom take the same one.
            with ThreadPoolExecutor(min(_THREADS, os.cpu_count() or 1), "mds") as pool:
                for _ in pool.map(lambda at: self._unpack(at, local), missing):
                    on_progress()
        return local

    def _encoding(self, at: int) -> str:
        return self.shards[at].columns[self._columns[at]]

    def _unpack(self, at: int, local: Path) -> None:
        if (local / f"{at:08d}.idx").exists():
            return
        name, column, place = self._names[at], self._columns[at], f"{self.folder}/{self._names[at]}"
        shard = self.shards[at].unpack(name, self.folder.read(name) or b"", self.folder)
        rows, masks = [], list(filter(arrow_masks.may_mask, self.shards[at].columns))
        for row in mds.rows(shard, place):
            rows.append(mds.decode(column, *row[column], place))
            for mask in masks:
                values = np.asarray(mds.decode(mask, *row[mask], place))
                arrow_masks.refuse_if_masked(mask, values, place, "only trainer prepare reads those from MDS")
        ids = np.concatenate(rows)
        if ids.dtype.kind not in "iu" or ids.min(initial=0) < 0 or ids.max(initial=0) >= 2**31:
            meant = ", read as int64," * (self._encoding(at) == "bytes")
            raise InputError(f"{place}: its column {column}{meant} holds numbers that are no token ids.")
        dtype = megatron.token_type(int(ids.max(initial=0)) + 1)
        lengths = np.array([(len(row), 1) for row in rows])
        for suffix in (".bin", ".idx"):  # The index comes last, and shows that the pair is whole.
            with LocalFolder(str(local)).draft(f"{at:08d}{suffix}") as draft:
                with draft.open("wb") as stream:
                    if suffix == ".bin":
                        stream.write(ids.astype(dtype).data)
                    else:
                        megatron.write_index(stream, dtype, lambda: [lengths])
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
    if (encoding := shard.columns[column]).partition(":")[0] not in ("bytes", "ndarray"):
        why = "Loading a pickle can run code, so it is not read. " * (encoding == "pkl")
        raise InputError(f"{folder} has its column {column} as {encoding}. {why}Tokens must be bytes or an ndarray.")
    return column
