"""Tells what a file is by its first bytes, since its name may not."""

import json
import re
from typing import Any

from trainer.errors import InputError

# Control characters, every other one a zero, or a space or line break with its two bytes swapped.
_NOT_TEXT = re.compile("[\x01-\x08\x0e-\x19\u0a00\u2000]|\0[^\0]\0[^\0]\0")
_JSON_START = re.compile(r'\s*(\[\s*)?\{\s*"[^"\n]*"\s*:')
_JSON_LINES = re.compile(r'\{ ?"(.*\}\s*\n\{ ?"|.{8000})')
_TABLES = {b"PAR1": "parquet", b"ARRO": "arrow", b"\xff\xff\xff\xff": "arrow"}
_ARCHIVES = ("tar", "zip", "7z", "rar", "lz4")
LFS_HEAD_BYTES = 200  # This much of a file shows whether it is a Git LFS pointer.
_COMPRESSION_MARKS = (b"\x1f\x8b\x08", b"BZh", b"\xfd7zXZ\0", b"\x28\xb5\x2f\xfd")


def compression_of(head: bytes) -> Any:
    """Returns the kind of a file's compression, or None. The name may mislead: browsers unpack a file and keep it."""
    import filetype  # Only `prepare` needs it.

    if head[1:4] == b"*M\x18":  # zstd may begin with a frame to skip.
        return "zst"
    kind = filetype.guess_extension(head)
    return kind if kind in ("gz", "bz2", "xz", "zst") else None


def refuse_stub(head: bytes, name: str) -> None:
    """Refuses a file that is named as compressed but ends within its codec's mark, as after a failed download."""
    if any(mark.startswith(head) for mark in _COMPRESSION_MARKS):
        raise InputError(f"{name} is cut short: it has only {len(head)} bytes. Fetch it again, or leave it out.")


def refuse_lfs_pointer(head: bytes, name: object) -> None:
    if head.startswith(b"version https://git-lfs.github.com/spec/v1") and b"\noid sha256:" in head[:LFS_HEAD_BYTES]:
        raise InputError(f"{name} is a Git LFS pointer, and not the file itself. Fetch it with: git lfs pull")


def refuse_binary(head: bytes, name: str) -> None:
    """Refuses a file that would be taken for text, and is not."""
    import filetype

    if b"\0" not in head:
        return
    table = _TABLES.get(head[:4])
    if table:
        raise InputError(f"{name} is in the {table} format. Name it .{table}, or use --format {table}.")
    kind = filetype.guess_extension(head)
    if kind:
        what = f"a {kind} archive. Unpack it" if kind in _ARCHIVES else f"a {kind} file"
        raise InputError(f"{name} is not text, but {what}.")
    encoding = json.detect_encoding(head)
    if encoding not in ("utf-16", "utf-32") and _NOT_TEXT.search(head.decode(encoding, "ignore")):
        raise InputError(f"{name} is binary data, or UTF-16 with no byte order mark. Text should be saved as UTF-8.")


def refuse_json(head: bytes, name: str, has_suffix: bool) -> None:
    """Refuses JSON that would be taken for text. Under a suffix, such as .ipynb, only JSON Lines count."""
    text = head.decode(json.detect_encoding(head), "ignore")
    pattern = _JSON_LINES if has_suffix else _JSON_START
    if pattern.match(text):
        raise InputError(f"{name} holds JSON. Use --format json, or --format text to train on its syntax.")
