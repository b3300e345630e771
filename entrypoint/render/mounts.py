"""Which of the host's folders a container gets. A mount hides what the image has at that path."""

from collections.abc import Iterable
from pathlib import Path

from trainer.errors import InputError
from trainer.util import console

_SYSTEM_FOLDERS = {
    *("/", "/dev", "/home", "/opt", "/root", "/run", "/tmp", "/usr", "/var"),
    *("/usr/local", "/usr/local/share", "/usr/share", "/var/cache", "/var/lib", "/var/log", "/var/run", "/var/tmp"),
    "/dev/shm",
}
# In these, each folder may be the image's too.
_SYSTEM_TREES = (
    *("/bin", "/boot", "/etc", "/lib", "/lib64", "/proc", "/sbin", "/sys"),
    *("/usr/bin", "/usr/include", "/usr/lib", "/usr/lib64", "/usr/sbin"),
    *("/usr/local/bin", "/usr/local/cuda", "/usr/local/lib"),
    *("/opt/amazon", "/opt/aws", "/opt/awscli", "/opt/conda", "/opt/trainer", "/opt/venv"),
)


def mount_for(path: Path) -> Path:
    """Returns what to mount for a path that the job reads.

    One that is no folder here may be a file or a prefix, so it is the parent, unless that is a system folder.
    """
    return path if path.is_dir() or _is_system_folder(path.parent) else path.parent


def check_mounts(mounts: Iterable[Path]) -> None:
    for path in mounts:
        if str(path) in (*_SYSTEM_FOLDERS, *_SYSTEM_TREES):
            console.warn(f"The host's {path} will hide the image's. If the job fails, use a folder under /mnt.")
        if path.is_dir() or not _is_system_folder(path.parent):
            continue
        if path.suffix in (".bin", ".idx") or Path(f"{path}.bin").exists():
            raise InputError(
                f"{path} is a pair of token files, so the job needs their folder. But the host's {path.parent} would "
                f"hide the image's. Move the pair into a folder of its own, such as /mnt/{path.stem}."
            )


def _is_system_folder(path: Path) -> bool:
    return str(path) in _SYSTEM_FOLDERS or any(map(path.is_relative_to, _SYSTEM_TREES))
