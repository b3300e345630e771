"""Turns a `data.path` that is not on a disk yet into one that is."""

import contextlib
import fcntl
import hashlib
import os
import tempfile
from collections.abc import Callable
from pathlib import Path

from trainer.config.schema import Config
from trainer.errors import InputError
from trainer.tokens.token_manifest import TokenManifest
from trainer.util import console
from trainer.util.storage import Folder, open_folder
from trainer.util.walk import is_hidden

PYDOC = "builtin:pydoc"


def needs_staging(path: str) -> bool:
    return path.startswith(("builtin:", "s3://"))


def stage_all(config: Config, on_progress: Callable[[], None] = lambda: None) -> dict[str, str]:
    """Fetches or makes the sources that are not on a disk yet, and returns their local paths.

    The work is done once, and only one rank of a node may call it.
    """
    staged = {}
    for path in filter(needs_staging, (*config.data.path, *config.data.val_path)):
        if path.startswith("s3://"):
            staged[path] = str(_fetch(path, Path(config.data.cache), on_progress))
        elif path == PYDOC:
            staged[path] = str(_prepare_pydoc(Path(config.run.dir, "data", "pydoc")))
        else:
            raise InputError(f"data.path is {path!r}, but the only built-in data is {PYDOC}.")
    return staged


def find_in_s3(url: str) -> tuple[Folder, dict[str, int]]:
    """Lists the token files of an S3 folder, or else the pair that has this prefix."""
    folder = open_folder(url)
    below = folder.files(recursive=True)
    if outside := [name for name in below if ".." in Path(name).parts]:
        raise InputError(f"{url} holds the key {outside[0]}, which leads outside the folder.")
    sizes = {name: size for name, size in below.items() if not is_hidden(name)}
    if not sizes and url.count("/") > 2:
        parent, _, prefix = url.rpartition("/")
        folder, prefix = open_folder(parent), prefix.removesuffix(".bin").removesuffix(".idx")
        beside = folder.files()
        if f"{prefix}.bin" in beside:
            wanted = (f"{prefix}.bin", f"{prefix}.idx", "manifest.json", "tokenizer.json", "tokenizer_config.json")
            sizes = {name: beside[name] for name in wanted if name in beside}
    sizes = {name: size for name, size in sizes.items() if name.endswith((".bin", ".idx", ".arrow", ".json"))}
    if not any(name.endswith((".bin", ".arrow")) for name in sizes):
        raise InputError(f"There are no token files at {url}.")
    return folder, sizes


def _fetch(url: str, cache: Path, on_progress: Callable[[], None]) -> Path:
    remote, sizes = find_in_s3(url)
    versions = [(name, size, remote.version(name)) for name, size in sorted(sizes.items())]
    local = cache / hashlib.sha256(repr([url, versions]).encode()).hexdigest()[:16]
    if missing := [name for name in sizes if not (local / name).exists()]:
        console.say(f"Fetching {sum(sizes[name] for name in missing) / 1e9:.2f} GB from {url} to {local}.")
    for name in missing:
        _copy(remote, name, local / name, on_progress)
    return local


def _copy(remote: Folder, name: str, target: Path, on_progress: Callable[[], None]) -> None:
    """Continues a copy that was cut off. The file gets its name only once it is whole."""
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_name(f".{target.name}.partial")
    with partial.open("ab") as copy, remote.open(name) as source:
        with contextlib.suppress(OSError):  # Another job may share the cache. Not every file system has locks.
            fcntl.flock(copy, fcntl.LOCK_EX)
        if target.exists():
            return
        source.seek(copy.seek(0, os.SEEK_END))
        while block := source.read(2**26):
            copy.write(block)
            on_progress()
        copy.flush()
        os.fsync(copy.fileno())
        partial.replace(target)


def _prepare_pydoc(folder: Path) -> Path:
    """Tokenizes Python's own help topics. They are kept with the run, because each Python has other text."""
    from pydoc_data.topics import topics

    from trainer.prepare.encode import prepare
    from trainer.prepare.inputs import find_inputs
    from trainer.tokens.tokenizer import load_tokenizer

    if not TokenManifest.read(folder):
        with tempfile.TemporaryDirectory() as scratch:
            for name, text in topics.items():
                Path(scratch, f"{name}.txt").write_text(text, encoding="utf-8")
            prepare(find_inputs([scratch], folder), load_tokenizer("bytes"), folder)
    return folder
