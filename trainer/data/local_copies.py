"""Turns a `data.path` that is not token files on a disk yet into one that is."""

import hashlib
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from trainer.config.phases import sources_of
from trainer.config.schema import Config
from trainer.data.fetching import bytes_missing, fetch_files
from trainer.data.mds_tokens import MdsTokens, is_local_mds
from trainer.errors import InputError, TrainerError
from trainer.formats import mds
from trainer.formats.megatron import MASK_SUFFIX
from trainer.formats.token_manifest import MANIFEST, TokenManifest
from trainer.storage.folder import Folder, LocalFolder, S3Folder, modified_ns
from trainer.storage.walk import is_hidden
from trainer.tokens.tokenizer import MODEL_FILE, TOKENIZER_FILES, load_tokenizer
from trainer.util import console

PYDOC = "builtin:pydoc"


def needs_local_copy(path: str) -> bool:
    return path.startswith(("builtin:", "s3://")) or is_local_mds(path)


def make_local_copies(
    config: Config, on_progress: Callable[[], None] = lambda: None, from_step: int = 0
) -> dict[str, str]:
    """Fetches or makes the sources that are not on a disk yet, and returns their local paths.

    The work is done once, and only one rank of a node may call it.
    """
    staged = {}
    for path in filter(needs_local_copy, sources_of(config, from_step)):
        if found := find_mds(path):
            staged[path] = str(found.stage(Path(config.data.cache), on_progress))
        elif path.startswith("s3://"):
            staged[path] = str(_fetch(path, Path(config.data.cache), on_progress))
        elif path == PYDOC:
            staged[path] = str(_prepare_pydoc(Path(config.run.dir, "data", "pydoc")))
        else:
            raise InputError(f"data.path is {path!r}, but the only built-in data is {PYDOC}.")
    return staged


def make_local_copy(config: Config, path: str) -> str:
    """Does what `make_local_copies` does for a single source, and returns its local path."""
    only_this = config.updated({"data.path": [path], "data.val_path": [], "stages": []})
    return make_local_copies(only_this).get(path, path)


def is_gone(path: str) -> bool:
    """Whether nothing is left of a source."""
    if path.startswith("s3://"):
        parent, _, name = path.rpartition("/")
        has_pair = path.count("/") > 2 and {name, f"{name}.bin"} & S3Folder(parent).files().keys()
        return not (has_pair or S3Folder(path).files(recursive=True))
    return not (path == PYDOC or Path(path).exists() or Path(f"{path}.bin").exists())


def find_mds(path: str) -> MdsTokens | None:
    if path.startswith("s3://"):
        is_mds = mds.INDEX in (folder := S3Folder(path)).files() and mds.is_index(folder.read_range(mds.INDEX, 0, 4096))
        return MdsTokens(folder) if is_mds else None
    return MdsTokens(LocalFolder(path)) if is_local_mds(path) else None


def find_in_s3(url: str) -> tuple[Folder, dict[str, int]]:
    """Lists the token files of an S3 folder, or else the pair that has this prefix."""
    folder, objects = _list(url)
    return folder, {name: item["Size"] for name, item in objects.items()}


def _list(url: str) -> tuple[S3Folder, dict[str, Any]]:
    folder = S3Folder(url)
    below = folder.objects(recursive=True)
    if outside := [name for name in below if ".." in Path(name).parts or name.startswith("/")]:
        raise InputError(f"{url} holds the key {outside[0]}, which leads outside the folder.")
    found = {name: item for name, item in below.items() if not is_hidden(name)}
    if not found and url.count("/") > 2:
        parent, _, prefix = url.rpartition("/")
        folder, prefix = S3Folder(parent), prefix.removesuffix(".bin").removesuffix(".idx")
        beside = folder.objects()
        if f"{prefix}.bin" in beside:
            wanted = (f"{prefix}.bin", f"{prefix}.idx", prefix + MASK_SUFFIX, MANIFEST, *TOKENIZER_FILES, MODEL_FILE)
            found = {name: beside[name] for name in wanted if name in beside}
    found = {
        name: item
        for name, item in found.items()
        if name.endswith((".bin", ".idx", MASK_SUFFIX, ".arrow", ".json", MODEL_FILE))
    }
    if not any(name.endswith((".bin", ".arrow")) for name in found):
        mds.refuse_splits(url, below)
        raise InputError(f"There are no token files at {url}.")
    return folder, found


def _fetch(url: str, cache: Path, on_progress: Callable[[], None]) -> Path:
    remote, objects = _list(url)
    versions = [(name, item["Size"], str(modified_ns(item))) for name, item in sorted(objects.items())]
    local = cache / hashlib.sha256(repr([url, versions]).encode()).hexdigest()[:16]
    if missing := bytes_missing(objects, local):
        cache.mkdir(parents=True, exist_ok=True)
        # Asked again, since a node that shares the cache may have fetched a part of it in between.
        if (free := shutil.disk_usage(cache).free) < bytes_missing(objects, local):
            raise TrainerError(
                f"{url} needs {missing / 1e9:,.2f} GB more in data.cache, but {cache} has {free / 1e9:,.2f} GB free. "
                "Make room, or name a larger disk."
            )
        console.say(f"Fetching {missing / 1e9:.2f} GB from {url} to {local}.")
    fetch_files(remote, objects, local, on_progress)
    return local


def _prepare_pydoc(folder: Path) -> Path:
    """Tokenizes Python's own help topics. They are kept with the run, because each Python has other text."""
    from pydoc_data.topics import topics

    from trainer.prepare.encode import prepare
    from trainer.prepare.inputs import find_inputs

    if not TokenManifest.read(folder):
        with tempfile.TemporaryDirectory() as scratch:
            for name, text in topics.items():
                Path(scratch, f"{name}.txt").write_text(text, encoding="utf-8")
            prepare(find_inputs([scratch], folder), load_tokenizer("bytes"), folder)
    return folder
