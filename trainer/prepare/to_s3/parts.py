"""The second pass: joins the sections of the spills into large pairs of token files."""

import collections
import contextlib
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from trainer.errors import TrainerError
from trainer.formats import megatron
from trainer.formats.token_manifest import PREFIX
from trainer.prepare.counts import Counts
from trainer.prepare.to_s3.spills import Entry, Section, read_header
from trainer.prepare.to_s3.workers import Workers
from trainer.storage.folder import Folder
from trainer.storage.many_requests import in_threads
from trainer.storage.ranges import Range, Reading

_PART_TOKENS = 2**29  # A trillion tokens make under 2,000 parts.
_BYTES_READ_AHEAD = 2**26
_MOST_STREAMS = 32


@dataclass
class Part:
    """One pair of token files. It holds whole documents."""

    group: str
    prefix: str
    sections: list[Section] = field(default_factory=list)
    tokens: int = 0

    @property
    def is_full(self) -> bool:
        return self.tokens >= _PART_TOKENS and self.sections[-1].ends_document

    def is_among(self, names: Collection[str], has_mask: bool) -> bool:
        """Whether a folder with these files has the part. S3 shows a file only once it is whole."""
        suffixes = [*megatron.PAIR_SUFFIXES, megatron.MASK_SUFFIX] if has_mask else megatron.PAIR_SUFFIXES
        return all(self.prefix + suffix in names for suffix in suffixes)


@dataclass(frozen=True)
class Joined:
    """How far the second pass has come. The parts that an earlier command has written count as done."""

    parts_done: int
    parts: int


class Contents:
    """All that the spills hold, and the parts into which it goes."""

    def __init__(self, out: Folder, spills: Iterable[str], digest: str) -> None:
        """`digest` goes into each part's name, so that a late worker of another command cannot replace a part."""
        self.total = Counts()
        self.counts: dict[str, Counts] = collections.defaultdict(Counts)  # By group.
        self.parts: dict[str, list[Part]] = {}  # By group, for those that have tokens.
        self.skipped: list[Range] = []  # The lines for the list of broken records.
        self._digest = digest
        for entries in in_threads(lambda name: read_header(out, name), spills):
            for entry in entries:
                self._add(entry)

    def _add(self, entry: Entry) -> None:
        self.total.add(entry.counts)
        self.counts[entry.group].add(entry.counts)
        if entry.skipped.length:
            self.skipped.append(entry.skipped)
        if not entry.counts.sequences:
            return
        parts = self.parts.setdefault(entry.group, [])
        if not parts or parts[-1].is_full:
            parts.append(Part(entry.group, f"{PREFIX}-{len(parts):06d}-{self._digest}"))
        parts[-1].sections.append(entry.section)
        parts[-1].tokens += entry.section.tokens


def part_tokens() -> int:
    return _PART_TOKENS


def folder_of(out: Folder, group: str) -> Folder:
    return out / group if group else out


def write_part(workers: Workers, part: Part) -> None:
    work = workers.work
    folder = folder_of(work.out, part.group)
    dtype = megatron.token_type(work.tokenizer.vocab_size)
    contents = read_ranges(work.out, [section.stored for section in part.sections])
    sequences = []
    with contextlib.ExitStack() as uploads:
        ids = uploads.enter_context(folder.create(f"{part.prefix}.bin"))
        mask = uploads.enter_context(folder.create(part.prefix + megatron.MASK_SUFFIX)) if work.options.chat else None
        for section, content in zip(part.sections, contents, strict=True):
            mask_at = section.tokens * dtype.itemsize
            sequences_at = mask_at + section.tokens if mask else mask_at
            ids.write(content[:mask_at])
            if mask:
                mask.write(content[mask_at:sequences_at])
            sequences.append(np.frombuffer(content[sequences_at:], dtype="<i4").reshape(-1, 2))
    with folder.create(f"{part.prefix}.idx") as index:
        megatron.write_index(index, dtype, lambda: sequences)


def read_ranges(out: Folder, ranges: Sequence[Range]) -> Iterator[bytes]:
    """Yields the content of ranges of spills, in order. Small ones are read many at a time."""
    largest = max(wanted.length for wanted in ranges)
    streams = int(np.clip(_BYTES_READ_AHEAD // largest, 2, _MOST_STREAMS))
    for wanted, content in Reading(largest, streams).read(out, ranges):
        if len(content) != wanted.length:
            raise TrainerError(f"{out.path_of(wanted.name)} is cut short. Delete it, and run the same command again.")
        yield content
