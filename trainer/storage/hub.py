"""Finds a model's or tokenizer's files, given a folder or a Hugging Face hub id."""

import contextlib
import itertools
import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from trainer.errors import InputError, OutageError
from trainer.storage.paths import expand_home

_FILE_SUFFIXES = (".json", ".model", ".txt", ".jsonl", ".csv", ".parquet", ".arrow", ".gz", ".bz2", ".xz", ".zst")


def is_hub_id(name: str) -> bool:
    """Whether the name has the form `owner/name`, and does not look like the mistyped path of a local file."""
    path = expand_home(name)
    looks_local = path.exists() or path.parent.is_dir() or path.suffix.lower() in _FILE_SUFFIXES
    return bool(re.fullmatch(r"\w[\w.-]*/[\w.-]+", name)) and not looks_local


def locate(key: str, name: str, patterns: list[str], cache: Path | None = None) -> Path:
    """Returns the path itself, or the cached folder of a hub repository with the files that match `patterns` in it.

    `cache` takes the place of the hub library's own folder, unless that already has the repository's weights.
    """
    if not is_hub_id(name):
        path = expand_home(name)
        if not path.exists():
            raise InputError(f"{key} is {name!r}, which does not exist and is no hub id of the form owner/name.")
        return path

    from huggingface_hub import snapshot_download

    with explained(key, name):
        folder = _cache_for(name, cache)
        return Path(snapshot_download(name, allow_patterns=patterns, cache_dir=folder))


def locate_any(key: str, name: str, files: list[str], cache: Path | None) -> Path:
    """Like `locate`, but fetches only the first of these files that the repository has.

    One file needs no call of the hub's API, which has the tightest limit.
    """
    if not is_hub_id(name):
        return locate(key, name, [])

    from huggingface_hub import errors, hf_hub_download

    with explained(key, name):
        folder = _cache_for(name, cache)
        for file in files[:-1]:
            try:
                return Path(hf_hub_download(name, file, cache_dir=folder)).parent
            except errors.LocalEntryNotFoundError:  # The hub has not answered, so only a cache can have the others.
                snapshot = find_cached(name, files, cache)
                if not snapshot:
                    raise
                return snapshot
            except errors.EntryNotFoundError:
                continue
        return Path(hf_hub_download(name, files[-1], cache_dir=folder)).parent


def find_cached(name: str, files: list[str], cache: Path | None) -> Path | None:
    """Returns a repository's folder, if the library's own cache or `cache` has one of these files. Uses no network."""
    from huggingface_hub import try_to_load_from_cache

    for folder, file in itertools.product((None, cache), files):
        found = try_to_load_from_cache(name, file, cache_dir=folder)
        if isinstance(found, str):
            return Path(found).parent
    return None


def list_files(key: str, name: str, config_files: list[str], cache: Path | None) -> tuple[str, list[str]]:
    """Returns the commit and the files of a repository that has one of `config_files`.

    If the hub does not answer, they are the files that are cached.
    """
    from huggingface_hub import HfApi

    snapshot = locate_any(key, name, config_files, cache)
    try:
        with explained(key, name):
            info = HfApi().model_info(name, revision=snapshot.name, timeout=60)
        files = [sibling.rfilename for sibling in info.siblings or []]
    except OutageError:
        files = [path.name for path in snapshot.iterdir()]
        if not any(file.endswith(".safetensors") for file in files):
            raise
    return snapshot.name, files


def download(key: str, name: str, commit: str, files: list[str], cache: Path | None) -> Path:
    """Fetches files of one commit with no call of the hub's API, and returns their folder. It skips cached ones."""
    from huggingface_hub import hf_hub_download

    with explained(key, name), ThreadPoolExecutor(8, "download") as pool:
        folder = _cache_for(name, cache)
        paths = list(pool.map(lambda file: hf_hub_download(name, file, revision=commit, cache_dir=folder), files))
    depth = files[0].count("/")
    return Path(paths[0]).parents[depth]


def cache_in(data_cache: str) -> Path:
    return Path(data_cache, "hub")


def _cache_for(name: str, cache: Path | None) -> Path | None:
    """Returns `cache`, or None for the hub library's own folder if that already has the repository's weights."""
    from huggingface_hub import constants

    files = ["model.safetensors", "model.safetensors.index.json", "adapter_model.safetensors"]
    if constants.HF_HUB_OFFLINE:
        files.append("config.json")
    is_in_own_cache = find_cached(name, files, None) is not None
    return None if is_in_own_cache else cache


@contextlib.contextmanager
def explained(key: str, name: str) -> Iterator[None]:
    """Turns the hub's errors into ours. The library wraps some of them in an error about its cache."""
    from huggingface_hub import errors, utils

    utils.disable_progress_bars()
    try:
        yield
    except Exception as error:
        causes = (error, error.__cause__)
        if any(isinstance(cause, errors.GatedRepoError) for cause in causes):
            raise InputError(
                f"{key}: {name} is gated. Accept its licence at huggingface.co, and set HF_TOKEN to your token."
            ) from error
        if any(isinstance(cause, errors.RepositoryNotFoundError) for cause in causes):
            raise InputError(
                f"{key}: {name} is neither here nor on the hub. If it is private, set HF_TOKEN."
            ) from error
        raise OutageError(f"{key}: {name} is not here, and the hub did not supply it: {error}") from error
