"""Lists a folder of users' data."""

import os
from collections.abc import Iterator
from pathlib import Path

from trainer.errors import InputError


def files_below(top: Path) -> Iterator[Path]:
    """Follows links to folders. A broken link counts as a file, so that its reader fails and no data goes missing."""
    return _walk(top, ())


def _walk(folder: Path, above: tuple[Path, ...]) -> Iterator[Path]:
    if (real := folder.resolve()) in above:
        raise InputError(f"{folder} leads back to {real}, which holds it. Remove that link.")
    with os.scandir(folder) as listing:
        entries = list(listing)
    for entry in entries:
        if not entry.is_dir():
            yield Path(entry)
        elif entry.name != "lost+found":  # At the top of a mounted disk, and readable only by root.
            yield from _walk(Path(entry), (*above, real))
