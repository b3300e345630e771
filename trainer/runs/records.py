"""Reads files of JSON lines, such as metrics.jsonl. A long run's file is searched and sampled, never parsed whole."""

import bisect
import contextlib
import json
import os
from collections.abc import Callable, Iterator
from typing import IO

from trainer.metric_table import EVALUATION_KEYS, Record

_BLOCK_BYTES = 2**20


def parse_records(content: bytes | None) -> list[Record]:
    records = []
    for line in (content or b"").splitlines():
        with contextlib.suppress(ValueError, RecursionError):  # A line that is still being written.
            records.append(json.loads(line))
    return records


class RecordFile:
    """The records that a file holds now, in order. It keeps the file open, so that may be replaced or grow."""

    def __init__(self, stream: IO[bytes]) -> None:
        self._stream = stream
        self._size = os.fstat(stream.fileno()).st_size

    def __iter__(self) -> Iterator[Record]:
        return self._records_from(0)

    def starting_with(self, is_wanted: Callable[[Record], bool]) -> Iterator[Record]:
        """Yields the records from the first that is wanted. All after that one must be wanted too."""

        def is_far_enough(offset: int) -> bool:
            record = self._first_at(offset)
            return record is None or is_wanted(record)

        return self._records_from(bisect.bisect_left(range(self._size), True, key=is_far_enough))

    def at(self, step: int) -> Record | None:
        record = next(self.starting_with(lambda each: each["step"] >= step), None)
        return record if record and record["step"] == step else None

    def having(self, key: str) -> Iterator[bytes]:
        """Yields the lines that have this key, unparsed."""
        mark = f'"{key}"'.encode()
        for block in self._blocks(0):
            at = block.find(mark)
            while at >= 0:
                end = block.index(b"\n", at)
                yield block[block.rfind(b"\n", 0, at) + 1 : end + 1]
                at = block.find(mark, end)

    def overview(self, whole_up_to: int, samples: int = 2000) -> list[Record]:
        """Returns all records of a file that has about `whole_up_to` at most, and otherwise a selection.

        That has the newest records, evenly spaced ones, and evenly spaced ones among the evaluated: `samples` of each.
        """
        head = self._read(0, 2**16)
        line_bytes = len(head) // max(head.count(b"\n"), 1)
        if self._size <= whole_up_to * line_bytes:
            return list(self)
        spaced = (self._first_at(self._size * index // samples) for index in range(samples))
        records = [record for record in spaced if record is not None]

        for key in EVALUATION_KEYS:
            evaluated = list(self.having(key))
            # Taken from the end, so that the newest evaluation is among them.
            stride = 1 + len(evaluated) // samples
            records += parse_records(b"".join([*evaluated[:1], *evaluated[::-stride]]))

        records += self._records_from(self._size - samples * line_bytes)
        by_step = {record["step"]: record for record in records}
        return [by_step[step] for step in sorted(by_step)]

    def _first_at(self, offset: int) -> Record | None:
        """Returns the first record that begins at or after an offset, if there is one."""
        block = next(self._blocks(offset, 2**10), b"")
        records = parse_records(block.partition(b"\n")[0])
        return records[0] if records else None

    def _records_from(self, offset: int) -> Iterator[Record]:
        for block in self._blocks(offset):
            for line in block.splitlines():  # One at a time, since the caller may want only the first.
                yield from parse_records(line)

    def _blocks(self, offset: int, size: int = _BLOCK_BYTES) -> Iterator[bytes]:
        """Yields runs of whole lines, from the first line that begins at or after the offset."""
        # Reading begins one byte early, since only that byte tells whether a line begins right at the offset.
        position = max(offset - 1, 0)
        is_inside_a_line = offset > 0
        while block := self._read(position, size):
            end = block.rfind(b"\n") + 1
            if not end:
                if len(block) < size:  # The file's last line is still being written.
                    return
                size *= 2
                continue
            start = block.index(b"\n") + 1 if is_inside_a_line else 0
            is_inside_a_line = False
            position += end
            if start < end:
                yield block[start:end]

    def _read(self, offset: int, size: int) -> bytes:
        return os.pread(self._stream.fileno(), max(0, min(size, self._size - offset)), offset)
