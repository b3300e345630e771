"""Text or conversations to token files."""

import collections
import functools
import hashlib
import itertools
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from trainer.errors import InputError
from trainer.prepare.documents import Fields, Passage, Records, read_passages
from trainer.prepare.examples import encode_examples
from trainer.prepare.inputs import Input
from trainer.prepare.writer import Bookmark, TokenWriter
from trainer.tokens import megatron
from trainer.tokens.token_manifest import OUTPUT_FILES, TokenManifest
from trainer.tokens.tokenizer import MODEL_FILE, Tokenizer
from trainer.tokens.turn_ends import with_ended_answers
from trainer.util.prefetch import prefetch
from trainer.util.storage import LocalFolder

_CHUNK_CHARACTERS = 2**21
_BOOKMARK_EVERY_S = 2.0


@dataclass
class Chunk:
    """Passages that are encoded together, and the place in the inputs that follows them."""

    passages: list[Passage]
    input_index: int = 0
    passages_of_input: int = 0
    skipped: list[str] = field(default_factory=list)  # The place and the fault of each broken record.
    conversations: list[Fields] = field(default_factory=list)


@dataclass(kw_only=True)
class EncodedChunk:
    ids: np.ndarray
    sequences: list[tuple[int, bool]]  # The length of each, and whether it ends a document.
    empty_documents: int
    input_index: int
    passages_of_input: int
    skipped: list[str]
    counted: np.ndarray | None  # For examples: whether each id counts in the loss.
    turn_ends: dict[str, int]


Encoder = Callable[[Tokenizer, Iterable[Chunk]], Iterator[EncodedChunk]]


def encode_here(tokenizer: Tokenizer, chunks: Iterable[Chunk]) -> Iterator[EncodedChunk]:
    """Tokenizes on all cores of this host. A second chunk keeps them busy while Python reads and writes."""
    with ThreadPoolExecutor(2, "encode") as pool:
        yield from prefetch(lambda chunk: pool.submit(encode_chunk, tokenizer, chunk), chunks, 2)


def prepare(
    inputs: Sequence[Input],
    tokenizer: Tokenizer,
    out: Path,
    text_key: str = "text",
    format_name: str | None = None,
    encode: Encoder = encode_here,
    on_progress: Callable[[Bookmark], None] = lambda _: None,
    skip_broken: bool = False,
    chat: bool = False,
) -> TokenManifest:
    """Writes the inputs' tokens into `out`. The same call continues after a kill, and does nothing once it is done.

    With `chat`, each record is a conversation, and goes through the tokenizer's chat template.
    """
    as_given = _request(inputs, tokenizer, text_key, format_name, chat)
    if chat:
        tokenizer = with_ended_answers(tokenizer)
    request = _request(inputs, tokenizer, text_key, format_name, chat)
    finished, files = TokenManifest.read(out), tokenizer.files()
    # Release 0.2.0 took every template as it was given.
    if finished and finished.request in (request, as_given) and finished.begin_id == tokenizer.begin_id:
        return finished
    present = [name for name in OUTPUT_FILES if (out / name).exists()]
    if MODEL_FILE in present and LocalFolder(str(out)).read(MODEL_FILE) == tokenizer.model_file:
        present.remove(MODEL_FILE)
    if finished or (present and not TokenWriter.left_unfinished(out)):
        raise InputError(f"{out} already holds other token files ({', '.join(present)}). Choose another --out.")

    dtype = megatron.token_type(tokenizer.vocab_size)
    with TokenWriter(out, dtype, f"{request}, from {tokenizer.begin_id}") as writer:
        bookmark, bookmarked_at = writer.bookmark, time.monotonic()
        on_progress(bookmark)
        read = functools.partial(
            read_passages, text_key=None if chat else text_key, format_name=format_name, skip_broken=skip_broken
        )
        for chunk in encode(tokenizer, _chunks(inputs, read, bookmark.input_index, bookmark.passages_of_input)):
            if chunk.skipped and not skip_broken:
                raise InputError(f"{chunk.skipped[0]} To go on without such records, add --skip-broken.")
            writer.append(chunk.ids, chunk.sequences, chunk.counted)
            bookmark.turn_ends = dict(collections.Counter(bookmark.turn_ends) + collections.Counter(chunk.turn_ends))
            writer.note_skipped(chunk.skipped)
            bookmark.empty_documents += chunk.empty_documents
            bookmark.input_index, bookmark.passages_of_input = chunk.input_index, chunk.passages_of_input
            if time.monotonic() - bookmarked_at > _BOOKMARK_EVERY_S:
                writer.save_bookmark()
                on_progress(bookmark)
                bookmarked_at = time.monotonic()
        if not bookmark.documents:
            why = (
                f" Every record was skipped, the first at {writer.first_skipped()}" if bookmark.skipped_records else ""
            )
            writer.clean_up()
            raise InputError(f"There is no text in {inputs[0].name}{' or the other inputs' * (len(inputs) > 1)}.{why}")
        writer.publish()
        for name, content in files.items():
            LocalFolder(str(out)).write(name, content)
        manifest = _describe(bookmark, tokenizer, request)
        manifest.write(out)
        writer.clean_up()
    return manifest


def _request(inputs: Sequence[Input], tokenizer: Tokenizer, text_key: str, format_name: str | None, chat: bool) -> str:
    """Returns a digest of the inputs and the options.

    `skip_broken` is left out, so that adding it continues the work that a broken record has stopped.
    """
    options = [tokenizer.sha256, tokenizer.end_token, text_key, format_name]
    options += [tokenizer.settings.get("chat_template")] * chat
    files = [(item.name, item.size, item.version) for item in inputs]
    return hashlib.sha256(repr([files, options]).encode()).hexdigest()


def encode_chunk(tokenizer: Tokenizer, chunk: Chunk) -> EncodedChunk:
    if chunk.conversations:
        return _encode_conversations(tokenizer, chunk)
    passages = [passage for passage in chunk.passages if passage != Passage("")]
    nothing = np.empty(0, dtype=np.int32)
    begin = nothing if tokenizer.begin_id is None else np.array([tokenizer.begin_id], dtype=np.int32)
    end = np.array([tokenizer.end_id], dtype=np.int32)
    pieces, sequences = [nothing], []
    for passage, ids in zip(passages, _encode_in_context(tokenizer, passages), strict=True):
        parts = [begin if passage.begins else nothing, ids, end if passage.ends else nothing]
        pieces += parts
        sequences.append((sum(map(len, parts)), passage.ends))
    return EncodedChunk(
        ids=np.concatenate(pieces),
        sequences=sequences,
        empty_documents=len(chunk.passages) - len(passages),
        input_index=chunk.input_index,
        passages_of_input=chunk.passages_of_input,
        skipped=chunk.skipped,
        counted=None,
        turn_ends={},
    )


def _encode_conversations(tokenizer: Tokenizer, chunk: Chunk) -> EncodedChunk:
    encoded, turn_ends, unusable = encode_examples(tokenizer, chunk.conversations)
    ids, counted = (np.concatenate([np.empty(0, bool), *(each[part] for each in encoded)]) for part in (0, 1))
    return EncodedChunk(
        ids=ids,
        sequences=[(len(each[0]), True) for each in encoded],
        empty_documents=0,
        input_index=chunk.input_index,
        passages_of_input=chunk.passages_of_input,
        skipped=chunk.skipped + unusable,
        counted=counted,
        turn_ends=turn_ends,
    )


def _encode_in_context(tokenizer: Tokenizer, passages: Sequence[Passage]) -> Iterator[np.ndarray]:
    """Encodes each passage as it would be encoded inside its whole document.

    Llama 2's tokenizer puts a space before any text, so a later passage is given a line break to take that.
    """
    line_break, *encoded = tokenizer.encode(["\n", *(text if begins else f"\n{text}" for text, begins, _ in passages)])
    for passage, ids in zip(passages, encoded, strict=True):
        if passage.begins:
            yield ids
        elif np.array_equal(ids[: len(line_break)], line_break):
            yield ids[len(line_break) :]
        else:
            yield tokenizer.encode([passage.text])[0]


def _chunks(inputs: Sequence[Input], read: Callable[[Input], Records], first_input: int, done: int) -> Iterator[Chunk]:
    chunk, size = Chunk([]), 0
    for index in range(first_input, len(inputs)):
        numbered = enumerate(read(inputs[index]), 1)
        for count, record in itertools.islice(numbered, done if index == first_input else 0, None):
            if isinstance(record, Passage):
                chunk.passages.append(record)
            elif isinstance(record, Fields):
                chunk.conversations.append(record)
            else:
                chunk.skipped.append(str(record))
            chunk.input_index, chunk.passages_of_input = index, count
            size += len(record.text if isinstance(record, Passage) else str(record)) + 64  # Even "" takes memory.
            if size >= _CHUNK_CHARACTERS:
                yield chunk
                chunk, size = Chunk([]), 0
    if size:
        yield chunk


def _describe(bookmark: Bookmark, tokenizer: Tokenizer, request: str) -> TokenManifest:
    turn_end = max(bookmark.turn_ends, key=bookmark.turn_ends.__getitem__, default="")
    return TokenManifest(
        documents=bookmark.documents,
        empty_documents=bookmark.empty_documents,
        tokens=bookmark.tokens,
        largest_id=bookmark.largest_id,
        tokenizer=tokenizer.name,
        tokenizer_sha256=tokenizer.sha256,
        vocab_size=tokenizer.vocab_size,
        begin_id=tokenizer.begin_id,
        end_id=tokenizer.end_id,
        request=request,
        skipped_records=bookmark.skipped_records,
        counted_tokens=bookmark.counted_tokens,
        turn_end_id=int(turn_end) if turn_end.isdecimal() else None,
    )
