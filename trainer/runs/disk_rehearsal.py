"""The rehearsal on a file system. A mounted bucket, such as Mountpoint's, looks writable and can do little else."""

import contextlib
import errno
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from trainer.errors import InputError
from trainer.runs.fence import LocalFence
from trainer.runs.rehearsal import STEP, Harm, RehearsalError, abandoned_scratch_names, new_scratch_name
from trainer.storage.folder import LocalFolder

# How a file system says that it lacks an operation. Any other error, such as that of a full disk, may pass.
_LACKING = {errno.EPERM, errno.EACCES, errno.EROFS, errno.ENOSYS, errno.ENOTSUP, errno.EINVAL, errno.EBADF, errno.EXDEV}
_MOUNTED_BUCKET = (
    "It may be a mounted bucket, such as Mountpoint for S3, which is good only for reading. "
    "Use a disk, or a file system such as FSx or EFS."
)


def require_usable_output(flag: str, path: Path, *, appends: bool = False) -> None:
    """Refuses a command's output folder if files cannot be renamed in it, or with `appends`, be appended to."""
    try:
        rehearse_files(path, appends=appends)
    except RehearsalError as error:
        raise InputError(f"{flag} ({path}) {error} Copy the result to S3 with aws s3 sync.") from error
    except OSError:
        pass  # It may pass. If it does not, the command meets it too, and names the real file.


def rehearse_files(path: Path, *, appends: bool = False) -> None:
    """Rehearses what a cache or an output folder needs. Raises a RehearsalError, or an OSError that may pass."""
    with _scratch_near(path) as scratch:
        _rehearse_renames(scratch)
        if appends:
            _rehearse_appending(scratch, Harm.CANNOT_SAVE)


def rehearse_run(path: Path) -> None:
    """Rehearses a run's lease, a save, a takeover and pruning. Raises a RehearsalError, or an OSError that may pass."""
    with _scratch_near(path) as scratch:
        _rehearse_renames(scratch)
        root = LocalFolder(str(scratch))
        owner = LocalFence(root, "first")
        successor = LocalFence(root, "second")
        with _trying("take the run's lease"):
            owner.take(b"first", replacing=None)
        step = owner.guard(root.url) / STEP
        with _trying("write to a file that was renamed while it was open"), step.create("shard") as stream:
            stream.write(b"tiles")
        with _trying("take the run over from another job"):
            successor.take(b"second", replacing=b"first")
        with _trying("rewrite a file in place", Harm.UNSAFE):
            successor.renew(b"second, renewed")
        _rehearse_appending(scratch, Harm.UNSAFE)
        with _trying("remove a checkpoint", Harm.UNSAFE):
            (successor.guard(root.url) / STEP).delete("shard")
            successor.drop()


def nearest_existing(path: Path) -> Path:
    """Returns the path, or else the first one above it that exists."""
    return next(each for each in (path, *path.parents) if os.path.exists(each))  # noqa: PTH110


def _rehearse_renames(scratch: Path) -> None:
    # The folder comes first. Mountpoint fails here, and by default it could not delete a file that had been written.
    with _trying("rename a folder"):
        (scratch / "draft").mkdir()
        (scratch / "draft").rename(scratch / "folder")
    with _trying("write a file"):
        for name in ("new", "old"):
            with LocalFolder(str(scratch)).create(name, durable=False) as stream:
                stream.write(b"content")
    with _trying("rename a file"):
        (scratch / "new").replace(scratch / "old")
    with _trying("delete a file"):
        (scratch / "old").unlink()


def _rehearse_appending(scratch: Path, harm: Harm) -> None:
    with _trying("append to a file", harm):
        for line in (b"first\n", b"second\n"):
            with (scratch / "appended").open("ab") as stream:
                stream.write(line)


@contextlib.contextmanager
def _scratch_near(path: Path) -> Iterator[Path]:
    """Makes a scratch folder in `path`, or above it if it does not exist, so that a refusal leaves no new folder."""
    parent = nearest_existing(path)
    with contextlib.suppress(OSError):
        for name in abandoned_scratch_names(LocalFolder(str(parent))):
            shutil.rmtree(parent / name, ignore_errors=True)
    scratch = parent / new_scratch_name()
    try:
        scratch.mkdir()
    except OSError as error:
        if error.errno not in _LACKING and error.errno != errno.ENOTDIR:
            raise
        text = f"cannot be written: {parent} is not a folder that user {os.getuid()} can write to ({error.strerror})."
        raise RehearsalError(text, Harm.CANNOT_SAVE) from error
    try:
        yield scratch
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


@contextlib.contextmanager
def _trying(operation: str, harm: Harm = Harm.CANNOT_SAVE) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in _LACKING:
            raise
        text = f"is on a file system that cannot {operation} ({error.strerror}). {_MOUNTED_BUCKET}"
        raise RehearsalError(text, harm) from error
