"""Writes one pair of token files, in a way that can be continued after a kill."""

import contextlib
import fcntl
import json
import os
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path

import numpy as np

from trainer.errors import TrainerError
from trainer.formats import megatron
from trainer.formats.token_manifest import PREFIX, SKIPPED
from trainer.storage.folder import LocalFolder
from trainer.util import console

_TOKENS, _SEQUENCES, _BOOKMARK = f".{PREFIX}.partial", ".sequences.partial", ".bookmark.json"
_SKIPPED, _MASK = f".{SKIPPED}.partial", ".mask.partial"
_SEQUENCE_BYTES = 8  # Two int32: the length, and whether it ends a document.


@dataclass
class Bookmark:
    request: str
    input_index: int = 0
    passages_of_input: int = 0
    sequences: int = 0
    documents: int = 0
    empty_documents: int = 0
    tokens: int = 0
    largest_id: int = 0
    skipped_records: int = 0
    skipped_bytes: int = 0  # Of the list of those records.
    counted_tokens: int | None = None  # Only examples have it, and a mask.
    turn_end_id: int | None = None
    tally: dict[str, dict[str, int]] = field(default_factory=dict)


class TokenWriter(contextlib.AbstractContextManager):
    """Continues from the bookmark that the same request left in the folder, if there is one."""

    def __init__(self, folder: Path, dtype: np.dtype, request: str) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.folder, self.dtype = folder, dtype
        self._streams = [(folder / name).open("a+b") for name in (_TOKENS, _SEQUENCES, _SKIPPED, _MASK)]
        self._tokens, self._sequences, self._skipped, self._mask = self._streams
        try:
            fcntl.flock(self._sequences, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError as error:
            raise TrainerError(f"Another prepare is writing to {folder}.") from error
        except OSError:
            pass  # This file system has no locks.
        saved = LocalFolder(str(folder)).read(_BOOKMARK)
        stored = json.loads(saved) if saved else {"request": request}
        is_ours = stored["request"] == request
        self.bookmark = Bookmark(**stored) if is_ours else Bookmark(request)
        if not is_ours or self._tokens.tell() < self.bookmark.tokens * dtype.itemsize:
            console.warn(f"Starting again, because the unfinished work in {folder} has other inputs, options or rules.")
            (folder / _BOOKMARK).unlink()
            self.bookmark = Bookmark(request)
        self._tokens.truncate(self.bookmark.tokens * dtype.itemsize)
        self._sequences.truncate(self.bookmark.sequences * _SEQUENCE_BYTES)
        self._skipped.truncate(self.bookmark.skipped_bytes)
        self._mask.truncate(0 if self.bookmark.counted_tokens is None else self.bookmark.tokens)

    def __exit__(self, *_: object) -> None:
        for stream in self._streams:
            stream.close()

    def append(self, ids: np.ndarray, sequences: Sequence[tuple[int, bool]], counted: np.ndarray | None = None) -> None:
        """Adds tokens. `sequences` gives the length of each sequence in `ids`, and whether it ends a document."""
        if counted is not None:
            self._mask.write(counted.astype(np.uint8).tobytes())
            self.bookmark.counted_tokens = (self.bookmark.counted_tokens or 0) + int(counted.sum())
        self._tokens.write(ids.astype(self.dtype).tobytes())
        self._sequences.write(np.array(sequences, dtype="<i4").tobytes())
        self.bookmark.sequences += len(sequences)
        self.bookmark.documents += sum(ends for _, ends in sequences)
        self.bookmark.tokens += len(ids)
        self.bookmark.largest_id = max(self.bookmark.largest_id, int(ids.max(initial=0)))

    def note_skipped(self, reports: Sequence[str]) -> None:
        lines = "".join(f"{report}\n" for report in reports)
        self.bookmark.skipped_bytes += self._skipped.write(lines.encode(errors="backslashreplace"))
        self.bookmark.skipped_records += len(reports)

    def first_skipped(self) -> str:
        self._skipped.seek(0)
        return self._skipped.readline().decode().rstrip()

    def save_bookmark(self) -> None:
        for stream in self._streams:
            stream.flush()
            os.fsync(stream.fileno())
        LocalFolder(str(self.folder)).write(_BOOKMARK, json.dumps(asdict(self.bookmark)).encode())

    def publish(self) -> None:
        self.save_bookmark()
        with LocalFolder(str(self.folder)).create(f"{PREFIX}.idx") as stream:
            megatron.write_index(stream, self.dtype, self._sequence_blocks)
        (self.folder / _TOKENS).replace(self.folder / f"{PREFIX}.bin")
        if self.bookmark.counted_tokens is not None:
            (self.folder / _MASK).replace(self.folder / f"{PREFIX}{megatron.MASK_SUFFIX}")
        if self.bookmark.skipped_records:
            (self.folder / _SKIPPED).replace(self.folder / SKIPPED)

    def clean_up(self) -> None:
        for name in (_BOOKMARK, _TOKENS, _SKIPPED, _MASK, _SEQUENCES):
            (self.folder / name).unlink(missing_ok=True)

    @staticmethod
    def left_unfinished(folder: Path) -> bool:
        return (folder / _SEQUENCES).exists()

    def _sequence_blocks(self) -> Iterator[np.ndarray]:
        self._sequences.seek(0)
        while block := self._sequences.read(2**17 * _SEQUENCE_BYTES):
            yield np.frombuffer(block, dtype="<i4").reshape(-1, 2)
