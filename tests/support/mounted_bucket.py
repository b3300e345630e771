"""Plants, below one folder, the errors of a file system that lacks operations."""

import errno
import os
from pathlib import Path

# From Mountpoint's doc/SEMANTICS.md and fs/error.rs, for a general bucket with the default options.
MOUNTPOINT = {
    "rename a folder": errno.EPERM,
    "rename a file": errno.ENOSYS,
    "delete a file": errno.EPERM,
    "append": errno.EPERM,
    "rewrite": errno.EPERM,
}


def mount(monkeypatch, folder, lacking):
    """Makes the folder. `lacking` gives the error number of each operation that is to fail in it."""
    folder = Path(folder).absolute()
    folder.mkdir(parents=True)

    def plant(owner, name, operation_of):
        real = getattr(owner, name)

        def planted(path, *arguments, **options):
            place = Path(path)
            if options.get("dir_fd") is not None:
                place = Path(f"/proc/self/fd/{options['dir_fd']}").readlink() / path
            number = lacking.get(operation_of(place, *arguments))
            if number and place.absolute().is_relative_to(folder):
                raise OSError(number, os.strerror(number), str(path))
            return real(path, *arguments, **options)

        monkeypatch.setattr(owner, name, planted)

    for name in ("rename", "replace"):
        plant(os, name, lambda path, *_: "rename a folder" if path.is_dir() else "rename a file")
    plant(os, "unlink", lambda path, *_: path.exists() and "delete a file")
    plant(Path, "open", _operation_of_opening)
    return folder


def _operation_of_opening(path, mode="r", *_):
    if not path.exists():
        return "create"
    return {"ab": "append", "a+b": "append", "r+b": "rewrite"}.get(mode)
