"""Unpacks a model that a channel brings as one archive, such as an earlier job's model.tar.gz."""

import errno
import shutil
import tarfile
import tempfile
import zlib
from pathlib import Path

from trainer.errors import InputError
from trainer.util import console

ARCHIVE_ENDINGS = (".tar.gz", ".tgz", ".tar")


def model_folder(channel: Path) -> Path:
    """Returns the folder that holds the channel's model."""
    archive = _find_archive(channel)
    if not archive:
        return channel
    folder = _unpack(archive)
    entries = list(folder.iterdir())
    was_packed_with_its_folder = len(entries) == 1 and entries[0].is_dir()
    return entries[0] if was_packed_with_its_folder else folder


def _find_archive(channel: Path) -> Path | None:
    if (channel / "config.json").exists():
        return None
    if (channel / "model.tar.gz").exists():  # A job's output folder also has output.tar.gz.
        return channel / "model.tar.gz"
    files = list(channel.iterdir())
    archives = [path for path in files if path.name.lower().endswith(ARCHIVE_ENDINGS)]
    has_weights = any(path.suffix in (".safetensors", ".bin") for path in files)
    return archives[0] if len(archives) == 1 and not has_weights else None


def _unpack(archive: Path) -> Path:
    folder = Path(tempfile.mkdtemp(prefix="model-"))
    try:
        with tarfile.open(archive) as packed:
            for member in packed:
                _copy_out(packed, member, folder)
    except (tarfile.TarError, EOFError, zlib.error, OSError) as error:
        shutil.rmtree(folder, ignore_errors=True)
        is_full = isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)
        advice = " Give the job a larger volume, or give the channel the model's files unpacked." if is_full else ""
        raise InputError(f"Cannot unpack {archive} into {folder.parent}: {error}.{advice}") from error
    return folder


def _copy_out(packed: tarfile.TarFile, member: tarfile.TarInfo, folder: Path) -> None:
    """Writes a member as a plain file, and a link as a copy. Debian 12's Python has no filter for `extractall`."""
    target = (folder / member.name.lstrip("/")).resolve()
    if not target.is_relative_to(folder.resolve()):
        raise tarfile.ExtractError(f"{member.name} would land outside its folder")
    try:
        content = packed.extractfile(member)
    except (KeyError, RecursionError):
        console.warn(f"Skipping {member.name} in {packed.name!s}: it is a link to no file of that archive.")
        return
    if content:
        target.parent.mkdir(parents=True, exist_ok=True)
        with target.open("wb") as copy:
            shutil.copyfileobj(content, copy)
