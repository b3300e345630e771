"""Turns a `data.path` that training cannot read where it lies into token files on a disk."""

import enum
import hashlib
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path

from trainer.config.phases import sources_of
from trainer.config.schema import Config
from trainer.data.fetching import bytes_missing, fetch_files
from trainer.data.mds_tokens import MdsTokens, is_local_mds
from trainer.data.s3_listing import S3Listing, is_whole_bucket
from trainer.errors import InputError, TrainerError
from trainer.formats import arrow, mds
from trainer.formats.token_manifest import TokenManifest
from trainer.storage.folder import LocalFolder, S3Folder, modified_ns
from trainer.tokens.tokenizer import load_tokenizer
from trainer.util import console

PYDOC = "builtin:pydoc"


class Access(enum.Enum):
    """How training gets at a source."""

    IN_PLACE = enum.auto()
    THROUGH_THE_CACHE = enum.auto()  # It is downloaded or unpacked into `data.cache`.
    BUILT_IN = enum.auto()  # It is made in the run's folder.
    UNKNOWN = enum.auto()


def is_on_a_disk(path: str) -> bool:
    """Whether a source can be opened with no network, and with nothing to make first."""
    return not path.startswith(("builtin:", "s3://")) and not is_local_mds(path)


def is_copied(config: Config, path: str) -> bool:
    """Whether a source has to be downloaded, unpacked or made before it is read. S3 is asked for its format."""
    if not path.startswith("s3://"):
        return not is_on_a_disk(path)
    if config.data.fetch == "copy":
        return True
    folder = S3Folder(path)
    return any(map(folder.has, arrow.MARKS)) or _is_mds(folder)


def foreseen_access(config: Config, path: str) -> Access:
    """Tells how a source will be read. What keeps S3 from telling is no error here, since the start reports that."""
    if path == PYDOC:
        return Access.BUILT_IN
    try:
        return Access.THROUGH_THE_CACHE if is_copied(config, path) else Access.IN_PLACE
    except (OSError, InputError):
        return Access.UNKNOWN


def make_local_copies(
    config: Config, on_progress: Callable[[], None] = lambda: None, from_step: int = 0
) -> dict[str, str]:
    """Downloads or makes the sources that are not read in place, and returns their local paths.

    The work is done once, and only one rank of a node may call it.
    """
    cache = Path(config.data.cache)
    copies = {}
    for path in sources_of(config, from_step):
        if not is_copied(config, path):
            continue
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
    if not is_whole_bucket(path):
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
    return MdsTokens(folder) if _is_mds(folder) else None


def _is_mds(folder: S3Folder) -> bool:
    return folder.has(mds.INDEX) and mds.is_index(folder.read_range(mds.INDEX, 0, mds.INDEX_HEAD_BYTES))


def _download(url: str, cache: Path, on_progress: Callable[[], None]) -> Path:
    """Copies a source from S3 into a folder of the cache. Other versions of its objects get another folder."""
    listing = S3Listing.of(url)
    objects = listing.objects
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
    fetch_files(listing.folder, objects, local, on_progress)
    return local / listing.pair if listing.pair else local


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
