"""Finds a model's or tokenizer's files, given a folder or a Hugging Face hub id."""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path

from trainer.errors import InputError, TrainerError

_FILE_SUFFIXES = (".json", ".model", ".txt", ".jsonl", ".csv", ".parquet", ".gz", ".zst")


def is_hub_id(name: str) -> bool:
    """Whether the name has the form `owner/name`, and does not look like the mistyped path of a local file."""
    path = Path(name)
    local = path.exists() or path.parent.is_dir() or path.suffix.lower() in _FILE_SUFFIXES
    return bool(re.fullmatch(r"\w[\w.-]*/[\w.-]+", name)) and not local


def locate(key: str, name: str, patterns: list[str]) -> Path:
    """Returns the path itself, or the cached folder of a hub repository with the files that match `patterns` in it."""
    if not is_hub_id(name):
        if not (path := Path(name).expanduser()).exists():
            raise InputError(f"{key} is {name!r}, which does not exist and is no hub id of the form owner/name.")
        return path

    from huggingface_hub import snapshot_download

    with explained(key, name):
        return Path(snapshot_download(name, allow_patterns=patterns))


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
        raise TrainerError(f"{key}: {name} is not here, and the hub did not supply it: {error}") from error
