"""Where a source's documents begin, for the document mask.

Token files list their documents, and an Arrow set has rows. Other tools also pack several documents into a row, or cut
joined text into rows of one length, as AWS's samples do. Then the begin and end tokens tell the documents apart.
"""

import functools
import hashlib
from dataclasses import dataclass, replace

import numpy as np

from trainer.data.source import Source
from trainer.errors import InputError
from trainer.model.shape import ModelShape
from trainer.util import console

_TOKENS_EXAMINED = 2**22  # From a source's start, to learn how it was made. That is 32 rows of 128K tokens.


@dataclass(frozen=True)
class Boundaries:
    """The rule by which the documents of a source are told apart."""

    source: Source
    listed: bool = True  # Whether a document begins where the files begin one, or a row.
    begin_id: int | None = None
    end_id: int | None = None

    @classmethod
    def of(cls, source: Source, shape: ModelShape, beside_examples: bool = False) -> "Boundaries":
        """Infers the rule from a source's first tokens.

        Refuses a source that shows no boundary, unless the mask is there for the examples beside it.
        """
        if source.is_prepared:  # `prepare` has listed exactly the documents.
            return cls(source)
        ids = source.read(0, min(source.length, _TOKENS_EXAMINED))
        rows = np.unique(source.stream.stored_starts(0, len(ids)))
        end_id = next(iter(shape.eos_token_id), None)  # A chat model's further ones end a turn.
        begin_id = None if shape.bos_token_id == end_id else shape.bos_token_id
        is_cut = _mostly_equal(np.diff(rows))
        if not is_cut and _ends_only_turns(ids, rows, begin_id, end_id):
            return cls(source, listed=True, begin_id=begin_id)
        by_tokens = cls(source, listed=False, begin_id=begin_id, end_id=end_id)
        is_packed = np.delete(by_tokens.find(0, ids), rows).any()  # Some document begins inside a row.
        if not is_packed and len(rows) < 2 and not beside_examples:
            raise InputError(
                f"data.document_mask is set, but the first {len(ids):,} tokens of {source.name} are stored as one "
                f"document, with neither the model's bos_token_id ({shape.bos_token_id}) nor its eos_token_id "
                f"({end_id}) inside. Name the id that ends a document with model.overrides.eos_token_id."
            )
        if is_cut and not is_packed:
            console.warn(
                f"The rows of {source.name} have one length, and no id {end_id} inside, so each is taken for a "
                "document. If another id ends the documents in them, name it with model.overrides.eos_token_id."
            )
        return replace(by_tokens, listed=not (is_packed and is_cut))

    @functools.cached_property
    def digest(self) -> str:
        """Changes with the places at which the first documents begin."""
        ids = self.source.read(0, min(self.source.length, _TOKENS_EXAMINED))
        return hashlib.sha256(self.find(0, ids).tobytes()).hexdigest()[:16]

    def find(self, start: int, ids: np.ndarray) -> np.ndarray:
        """Returns whether a document begins at each of these ids, which stand at `start` in the source."""
        begins = np.zeros(len(ids), dtype=bool)
        begins[1:] = (ids[1:] == self.begin_id) | (ids[:-1] == self.end_id)
        if self.listed:
            begins[self.source.stream.stored_starts(start, start + len(ids)) - start] = True
        return begins

    def describe(self) -> str:
        rules = []
        if self.listed:
            rules.append("where its files begin one")
        if self.begin_id is not None:
            rules.append(f"at id {self.begin_id}")
        if self.end_id is not None:
            rules.append(f"after id {self.end_id}")
        return f"In {self.source.name}, a document begins {', and '.join(rules)}."


def _ends_only_turns(ids: np.ndarray, rows: np.ndarray, begin_id: int | None, end_id: int | None) -> bool:
    """Whether the rows may be chats, in which `end_id` ends a turn and no document. Then all rows start alike."""
    first_id = ids[0]
    if len(rows) < 2 or (ids[rows] != first_id).any():
        return False
    if first_id == begin_id:  # Each document has a begin token, which then marks it.
        return True
    # Qwen writes no begin token. If `end_id` ended a document inside a row, the next one would start like the rows.
    after_ends = np.setdiff1d(np.flatnonzero(ids[:-1] == end_id) + 1, rows)
    return len(after_ends) > 0 and not (ids[after_ends] == first_id).any()


def _mostly_equal(lengths: np.ndarray) -> bool:
    """Whether rows of these lengths were cut to size, and so in the middle of documents. A few hold what remained."""
    if len(lengths) <= 1:
        return False
    _, counts = np.unique(lengths, return_counts=True)
    return 2 * counts.max() > len(lengths)
