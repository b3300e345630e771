"""The unit of `prepare`'s work: records are read into chunks, and any thread or host can encode one."""

import collections
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from trainer.errors import InputError
from trainer.prepare.documents import Document, encode_documents, is_empty
from trainer.prepare.examples import encode_examples
from trainer.prepare.inputs import Input
from trainer.prepare.lookup import find_field
from trainer.prepare.options import Options
from trainer.prepare.readers.records import Record
from trainer.prepare.tally import Tally
from trainer.tokens.tokenizer import Tokenizer

_CHUNK_CHARACTERS = 2**21
_CHUNK_CHARACTERS_OF_CHATS = 2**18  # One core encodes such a chunk, where all share one of documents.
_CHARACTERS_OF_ANY_RECORD = 64  # Even an empty one takes memory.

ReadInput = Callable[[Input], Iterator[Document | Record | InputError]]


@dataclass(frozen=True, order=True)
class Position:
    """A place in the inputs."""

    input_index: int = 0
    records_done: int = 0


@dataclass
class Chunk:
    """Records that are encoded together. They are either all documents or all conversations."""

    options: Options
    end: Position = Position()
    documents: list[Document] = field(default_factory=list)
    conversations: list[Record] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)  # The place and the fault of each broken record.
    group: str | None = None  # That of all its records, once --split-by has sorted them.

    def add(self, item: Document | Record) -> None:
        if isinstance(item, Document):
            self.documents.append(item)
        else:
            self.conversations.append(item)


@dataclass(kw_only=True)
class EncodedChunk:
    """A chunk's ids, and what is to be reported of its records."""

    ids: np.ndarray
    sequences: list[tuple[int, bool]]  # The length of each, and whether it ends a document.
    end: Position
    skipped: list[str]
    tally: Tally
    empty_documents: int = 0
    counted: np.ndarray | None = None  # For examples: whether each id counts in the loss.
    turn_end_id: int | None = None
    group: str | None = None


def chunk_characters(options: Options) -> int:
    return min(_CHUNK_CHARACTERS, _CHUNK_CHARACTERS_OF_CHATS) if options.chat else _CHUNK_CHARACTERS


def read_chunks(inputs: Sequence[Input], read: ReadInput, options: Options, start: Position) -> Iterator[Chunk]:
    """Yields the inputs from `start` on. Unless broken records are skipped, the first of them ends the last chunk."""
    chunk = Chunk(options)
    size = 0
    limit = chunk_characters(options)
    for index in range(start.input_index, len(inputs)):
        done = start.records_done if index == start.input_index else 0
        numbered_items = enumerate(read(inputs[index]), 1)
        for count, item in itertools.islice(numbered_items, done, None):
            size += _CHARACTERS_OF_ANY_RECORD
            if isinstance(item, Document):
                chunk.documents.append(item)
                size += len(item.passage.text)
            elif isinstance(item, Record):
                chunk.conversations.append(item)
                size += len(str(item.value))
            else:
                chunk.skipped.append(str(item))
            must_stop = bool(chunk.skipped) and not options.skip_broken
            if size >= limit or must_stop:
                chunk.end = Position(index, count)
                yield chunk
                if must_stop:
                    return
                chunk = Chunk(options)
                size = 0
    if size:
        chunk.end = Position(len(inputs))
        yield chunk


def encode_chunk(tokenizer: Tokenizer, chunk: Chunk) -> EncodedChunk:
    encode = _encode_conversations if chunk.conversations else _encode_documents
    encoded = encode(tokenizer, chunk)
    encoded.group = chunk.group
    if chunk.options.split_by:
        encoded.tally.note_split_field(chunk.options.split_by)
    return encoded


def _encode_documents(tokenizer: Tokenizer, chunk: Chunk) -> EncodedChunk:
    documents = [document for document in chunk.documents if not is_empty(document)]
    encoded = encode_documents(tokenizer, documents)
    return EncodedChunk(
        ids=np.concatenate([np.empty(0, np.int32), *encoded]),
        sequences=[(len(ids), document.passage.ends) for ids, document in zip(encoded, documents, strict=True)],
        end=chunk.end,
        skipped=chunk.skipped,
        tally=_tally_of(documents, chunk.options.text_key or "text"),
        empty_documents=len(chunk.documents) - len(documents),
    )


def _tally_of(documents: list[Document], text_key: str) -> Tally:
    tally = Tally(events=collections.Counter(document.event for document in documents if document.event))
    for names, records in collections.Counter(document.field_names for document in documents).items():
        if names:
            used = text_key if text_key in names else find_field(names, text_key)
            tally.note_fields([f"text={text_key}"], [name for name in names if name != used], records)
    return tally


def _encode_conversations(tokenizer: Tokenizer, chunk: Chunk) -> EncodedChunk:
    examples = encode_examples(tokenizer, chunk.conversations, chunk.options)
    return EncodedChunk(
        ids=np.concatenate([np.empty(0, np.int32), *(example.ids for example in examples.encoded)]),
        counted=np.concatenate([np.empty(0, bool), *(example.counted for example in examples.encoded)]),
        sequences=[(len(example.ids), True) for example in examples.encoded],
        end=chunk.end,
        skipped=examples.unusable + chunk.skipped,
        tally=examples.tally,
        turn_end_id=examples.turn_end_id,
    )
