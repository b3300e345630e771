"""The mount that holds a path, from the kernel's table."""

import re
from dataclasses import dataclass
from pathlib import Path

MOUNT_TABLE = Path("/proc/self/mountinfo")


@dataclass(frozen=True)
class Mount:
    point: Path
    kind: str  # Of the file system, such as ext4.
    source_folder: str  # What is mounted, as a path within its file system. It shows where a container's volume lies.


def mount_of(path: str) -> Mount | None:
    """Returns the mount on which a path lies, or would lie once it is made. Only Linux has the table."""
    if not MOUNT_TABLE.exists():
        return None
    real_path = Path(path).resolve()
    lines = MOUNT_TABLE.read_text(errors="surrogateescape").split("\n")
    # A later mount at the same point covers an earlier one.
    by_point = {mount.point: mount for mount in map(_parse, filter(None, lines))}
    for folder in (real_path, *real_path.parents):
        if folder in by_point:
            return by_point[folder]
    return None


def _parse(line: str) -> Mount:
    """Reads a line in the format that `man proc` gives for mountinfo."""
    mount_part, _, file_system_part = line.partition(" - ")
    source_folder, point = mount_part.split(" ")[3:5]
    kind = file_system_part.split(" ")[0]
    return Mount(Path(_unescape(point)), kind, _unescape(source_folder))


def _unescape(text: str) -> str:
    """The kernel writes a space, a tab, a line break and a backslash in octal."""
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), text)
