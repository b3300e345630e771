"""Lists a folder of users' data."""

import os
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

from trainer.errors import InputError


@dataclass(frozen=True)
class Listing:
    """All that lies below a folder, at any depth."""

    files: list[Path] = field(default_factory=list)
    hidden: list[Path] = field(default_factory=list)  # Files, and folders that were not entered.


def is_hidden(relative_name: str) -> bool:
    """Whether a path is no data: a file server's .snapshot, macOS's ._ twins, Spark's _SUCCESS and the like."""
    return any(part.startswith(".") or part == "_SUCCESS" for part in PurePosixPath(relative_name).parts)


def list_below(top: Path) -> Listing:
    """Lists a folder. It follows links to folders, and refuses broken ones, so that no data goes missing."""
    listing = Listing()
    _walk(top, (), listing)
    return listing


def refuse_broken_link(path: Path) -> None:
    if path.is_symlink() and not path.exists():
        raise InputError(
            f"{path} is a link to {path.readlink()}, which does not exist. Mount what it leads to, or remove the link."
        )


def _walk(folder: Path, above: tuple[Path, ...], listing: Listing) -> None:
    real = folder.resolve()
    if real in above:
        raise InputError(f"{folder} leads back to {real}, which holds it. Remove that link.")
    with os.scandir(folder) as scan:  # Unlike iterdir, it tells folders from files without a call for each.
        entries = list(scan)
    for entry in entries:
        path = Path(entry)
        if is_hidden(entry.name):
            listing.hidden.append(path)
            continue
        if entry.is_symlink():
            refuse_broken_link(path)
        if not entry.is_dir():
            listing.files.append(path)
        elif entry.name != "lost+found":  # At the top of a mounted disk, and readable only by root.
            _walk(path, (*above, real), listing)
