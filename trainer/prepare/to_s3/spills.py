"""A spill is a hidden object with the tokens of some chunks. S3 shows it only once it is whole.

It has the length of its header, the header in JSON, and then the content of each section that the header lists: the
ids, any mask, the sequences, and the lines for the list of broken records.
"""

import collections
import json
import struct
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass

import numpy as np

from trainer.prepare.chunks import EncodedChunk
from trainer.prepare.counts import Counts, count_records, count_tokens, skipped_lines
from trainer.storage.folder import Folder
from trainer.storage.many_requests import for_each
from trainer.storage.ranges import Range

SPILLS = ".spills"  # Their folder in the output.
NO_GROUP = ""  # The section of all records without --split-by, and of the unreadable ones with it.
_LAST = "-last"
_HEADER_LENGTH = struct.Struct("<Q")
_USUAL_HEADER_BYTES = 2**13


@dataclass(frozen=True, slots=True)
class Section:
    """Where a spill has the tokens of one group."""

    stored: Range  # The ids, any mask, and the sequences.
    tokens: int
    ends_document: bool  # A text file may go on in the next spill.


@dataclass(frozen=True)
class Entry:
    """What a spill's header says of one group."""

    group: str
    counts: Counts
    section: Section
    skipped: Range


def spill_name(bundle: str, number: int, is_last: bool) -> str:
    return f"{SPILLS}/{bundle}/{number:08d}{_LAST if is_last else ''}"


def list_spills(out: Folder) -> dict[str, list[str]]:
    """Returns the names of the spills that are there, in their order, by bundle."""
    by_bundle = collections.defaultdict(list)
    for name in sorted((out / SPILLS).files(recursive=True)):
        bundle = name.partition("/")[0]
        by_bundle[bundle].append(f"{SPILLS}/{name}")
    return dict(by_bundle)


def bytes_by_bundle(out: Folder) -> dict[str, int]:
    sizes = collections.Counter[str]()
    for name, size in (out / SPILLS).files(recursive=True).items():
        sizes[name.partition("/")[0]] += size
    return sizes


def spills_of(out: Folder, bundle: str) -> set[str]:
    return {f"{SPILLS}/{bundle}/{name}" for name in (out / SPILLS / bundle).files()}


def remove_spills(out: Folder) -> None:
    """Some servers keep a folder that has become empty, so the folders are removed too."""
    spills = out / SPILLS
    spills.delete_all(spills.files(recursive=True))
    for_each(lambda bundle: (spills / bundle).delete_if_empty(), spills.folders())
    spills.delete_if_empty()


def are_all(bundle: str, names: Sequence[str]) -> bool:
    """Whether a bundle has no other spills than these."""
    return bool(names) and names[-1] == spill_name(bundle, len(names) - 1, is_last=True)


def write_spill(out: Folder, name: str, chunks: Iterable[EncodedChunk], dtype: np.dtype) -> dict[str, Counts]:
    """Writes the chunks, sorted by group. Returns each group's counts."""
    drafts: dict[str, _Draft] = collections.defaultdict(_Draft)
    for chunk in chunks:
        drafts[chunk.group or NO_GROUP].add(chunk, dtype)
    header = json.dumps({group: draft.describe() for group, draft in drafts.items()}).encode()
    with out.create(name) as stream:
        stream.write(_HEADER_LENGTH.pack(len(header)) + header)
        for draft in drafts.values():
            for content in (draft.ids, draft.mask, draft.sequences, draft.skipped):
                stream.write(content)
    return {group: draft.counts for group, draft in drafts.items()}


def read_header(out: Folder, name: str) -> list[Entry]:
    head = out.read_range(name, 0, _USUAL_HEADER_BYTES)
    (header_bytes,) = _HEADER_LENGTH.unpack_from(head)
    start = _HEADER_LENGTH.size + header_bytes
    if len(head) < start:
        head = out.read_range(name, 0, start)
    header = json.loads(head[_HEADER_LENGTH.size : start])

    entries = []
    for group, described in header.items():
        counts = Counts(**described["counts"])
        stored = Range(name, start, described["bytes"])
        skipped = Range(name, start + stored.length, counts.skipped_bytes)
        entries.append(Entry(group, counts, Section(stored, counts.tokens, described["ends_document"]), skipped))
        start += stored.length + skipped.length
    return entries


class _Draft:
    """One group's content, until the spill is written."""

    def __init__(self) -> None:
        self.counts = Counts()
        self.ids = bytearray()
        self.mask = bytearray()
        self.sequences = bytearray()
        self.skipped = bytearray()
        self._ends_document = True

    def add(self, chunk: EncodedChunk, dtype: np.dtype) -> None:
        self.counts.add(count_tokens(chunk.ids, chunk.sequences, chunk.counted))
        self.counts.add(count_records(chunk))
        self.ids += chunk.ids.astype(dtype).tobytes()
        if chunk.counted is not None:
            self.mask += chunk.counted.astype(np.uint8).tobytes()
        self.sequences += np.array(chunk.sequences, dtype="<i4").tobytes()
        self.skipped += skipped_lines(chunk)
        if chunk.sequences:
            _, self._ends_document = chunk.sequences[-1]

    def describe(self) -> dict[str, object]:
        size = len(self.ids) + len(self.mask) + len(self.sequences)
        return {"counts": asdict(self.counts), "bytes": size, "ends_document": self._ends_document}
