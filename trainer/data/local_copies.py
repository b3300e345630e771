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
_DOWNLOADED_ENDINGS = (".bin", ".idx", MASK_SUFFIX, ".arrow", ".json", MODEL_FILE)


def needs_local_copy(path: str) -> bool:
    return path.startswith(("builtin:", "s3://")) or is_local_mds(path)


def make_local_copies(
    config: Config, on_progress: Callable[[], None] = lambda: None, from_step: int = 0
) -> dict[str, str]:
    """Downloads or makes the sources that are not on a disk yet, and returns their local paths.

    The work is done once, and only one rank of a node may call it.
    """
    cache = Path(config.data.cache)
    copies = {}
    for path in filter(needs_local_copy, sources_of(config, from_step)):
        mds_tokens = find_mds(path)
        if mds_tokens:
            local = mds_tokens.make_local_copy(cache, on_progress)
        elif path.startswith("s3://"):
            local = _download(path, cache, on_progress)
        elif path == PYDOC:
            local = _prepare_pydoc(Path(config.run.dir, "data", "pydoc"))
        else:
            raise InputError(f"data.path is {path!r}, but the only built-in data is {PYDOC}.")
        copies[path] = str(local)
    return copies


def make_local_copy(config: Config, path: str) -> str:
    """Does what `make_local_copies` does for a single source, and returns its local path."""
    only_this = config.updated({"data.path": [path], "data.val_path": [], "stages": []})
    return make_local_copies(only_this).get(path, path)


def is_gone(path: str) -> bool:
    """Whether nothing is left of a source."""
    if path == PYDOC:
        return False
    if not path.startswith("s3://"):
        return not Path(path).exists() and not Path(f"{path}.bin").exists()
    if not _is_whole_bucket(path):
        parent, _, name = path.rpartition("/")
        beside = S3Folder(parent).files()
        if name in beside or f"{name}.bin" in beside:
            return False
    return not S3Folder(path).files(recursive=True)


def find_mds(path: str) -> MdsTokens | None:
    """Opens the MDS folder at a local path or in S3. Returns None if something else is there."""
    if not path.startswith("s3://"):
        return MdsTokens(LocalFolder(path)) if is_local_mds(path) else None
    folder = S3Folder(path)
    if mds.INDEX not in folder.files():
        return None
    head = folder.read_range(mds.INDEX, 0, mds.INDEX_HEAD_BYTES)
    return MdsTokens(folder) if mds.is_index(head) else None


def find_in_s3(url: str) -> tuple[Folder, dict[str, int]]:
    """Lists the token files of an S3 folder, or else the pair that has this prefix."""
    folder, objects = _list(url)
    return folder, {name: item["Size"] for name, item in objects.items()}


def _is_whole_bucket(url: str) -> bool:
    return "/" not in url.removeprefix("s3://")


def _list(url: str) -> tuple[S3Folder, dict[str, Any]]:
    """Returns the folder of a source, and what S3 lists of each object that a local copy needs."""
    folder = S3Folder(url)
    below = folder.objects(recursive=True)
    for name in below:
        if ".." in Path(name).parts or name.startswith("/"):
            raise InputError(f"{url} holds the key {name}, which leads outside the folder.")

    found = {name: item for name, item in below.items() if not is_hidden(name)}
    if not found and not _is_whole_bucket(url):
        parent, _, name = url.rpartition("/")
        folder = S3Folder(parent)
        found = _list_pair(folder, prefix=name.removesuffix(".bin").removesuffix(".idx"))

    needed = {name: item for name, item in found.items() if name.endswith(_DOWNLOADED_ENDINGS)}
    if not any(name.endswith((".bin", ".arrow")) for name in needed):
        mds.refuse_splits(url, below)
        raise InputError(f"There are no token files at {url}.")
    return folder, needed


def _list_pair(folder: S3Folder, prefix: str) -> dict[str, Any]:
    """Lists one pair of Megatron files, with its mask, and with the manifest and the tokenizer beside it."""
    objects = folder.objects()
    if f"{prefix}.bin" not in objects:
        return {}
    wanted = (f"{prefix}.bin", f"{prefix}.idx", prefix + MASK_SUFFIX, MANIFEST, *TOKENIZER_FILES, MODEL_FILE)
    return {name: objects[name] for name in wanted if name in objects}


def _download(url: str, cache: Path, on_progress: Callable[[], None]) -> Path:
    """Copies a source from S3 into a folder of the cache. Other versions of its objects get another folder."""
    remote, objects = _list(url)
    versions = [(name, item["Size"], str(modified_ns(item))) for name, item in sorted(objects.items())]
    cache_key = hashlib.sha256(repr([url, versions]).encode()).hexdigest()[:16]
    local = cache / cache_key

    missing = bytes_missing(objects, local)
    if missing:
        cache.mkdir(parents=True, exist_ok=True)
        free = shutil.disk_usage(cache).free
        # The need is measured again, since a node that shares the cache may have fetched a part in between.
        if free < bytes_missing(objects, local):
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
