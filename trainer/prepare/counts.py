"""What `prepare` has made of some records, in numbers that can be added up."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from trainer.prepare.chunks import EncodedChunk
from trainer.prepare.tally import Tally


@dataclass(kw_only=True)
class Counts:
    """Unfinished work stores them under these names."""

    sequences: int = 0
    documents: int = 0
    empty_documents: int = 0
    tokens: int = 0
    largest_id: int = 0
    skipped_records: int = 0
    skipped_bytes: int = 0  # This is the size of the list of those records.
    counted_tokens: int | None = None  # Only examples have it, and a mask.
    turn_end_id: int | None = None
    tally: dict[str, dict[str, int]] = field(default_factory=dict)

    def add(self, later: "Counts") -> None:
        self.sequences += later.sequences
        self.documents += later.documents
        self.empty_documents += later.empty_documents
        self.tokens += later.tokens
        self.largest_id = max(self.largest_id, later.largest_id)
        self.skipped_records += later.skipped_records
        self.skipped_bytes += later.skipped_bytes
        if later.counted_tokens is not None:
            self.counted_tokens = (self.counted_tokens or 0) + later.counted_tokens
        if self.turn_end_id is None:
            self.turn_end_id = later.turn_end_id
        if later.tally:
            tally = Tally.from_json(self.tally)
            tally.add(Tally.from_json(later.tally))
            self.tally = tally.to_json()


def count_tokens(ids: np.ndarray, sequences: Sequence[tuple[int, bool]], counted: np.ndarray | None) -> Counts:
    return Counts(
        sequences=len(sequences),
        documents=sum(1 for _, ends_document in sequences if ends_document),
        tokens=len(ids),
        largest_id=int(ids.max(initial=0)),
        counted_tokens=None if counted is None else int(counted.sum()),
    )


def count_records(chunk: EncodedChunk) -> Counts:
    """Returns what is to be reported of a chunk's records, apart from their tokens."""
    return Counts(
        empty_documents=chunk.empty_documents,
        skipped_records=len(chunk.skipped),
        skipped_bytes=len(skipped_lines(chunk)),
        turn_end_id=chunk.turn_end_id,
        tally=chunk.tally.to_json(),
    )


def skipped_lines(chunk: EncodedChunk) -> bytes:
    """Returns a chunk's lines in the list of broken records. Each gives a record's place and its fault."""
    lines = "".join(f"{report}\n" for report in chunk.skipped)
    return lines.encode(errors="backslashreplace")
