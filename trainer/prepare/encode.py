"""Turns text or conversations into token files. It drives the reading, the encoding and the writing."""

import functools
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from trainer.errors import InputError
from trainer.formats import megatron
from trainer.formats.token_manifest import TokenManifest
from trainer.prepare.chunks import Chunk, EncodedChunk, ReadInput, read_chunks
from trainer.prepare.counts import Counts
from trainer.prepare.documents import DocumentReader
from trainer.prepare.examples import check_template, read_conversation_records
from trainer.prepare.inputs import Input
from trainer.prepare.kinds import find_kind, refuse_both_kinds
from trainer.prepare.options import Options
from trainer.prepare.output import (
    bookmarked_request,
    find_finished,
    finish,
    refuse_other_files,
    request_digest,
    tokenizer_for,
)
from trainer.prepare.tally import Tally, describe_left_out
from trainer.prepare.workers import encode_here
from trainer.prepare.writer import Bookmark, TokenWriter
from trainer.storage.folder import Folder
from trainer.tokens.tokenizer import Tokenizer

BOOKMARK_EVERY_S = 2.0

Encoder = Callable[[Tokenizer, Iterable[Chunk]], Iterator[EncodedChunk]]


def settle_kind(inputs: Sequence[Input], tokenizer: Tokenizer, out: Path | Folder, options: Options) -> Options:
    """Returns the options with `chat` decided: by the user, by finished token files, or by the first records."""
    refuse_both_kinds(options)
    if options.asks_for_documents:
        return options
    finished = TokenManifest.read(out)
    if finished:
        return replace(options, chat=options.asks_for_conversations or finished.has_examples)
    chat, sample = find_kind(inputs, tokenizer, options)
    if chat:
        check_template(tokenizer, sample, options)
    return replace(options, chat=chat)


def prepare(
    inputs: Sequence[Input],
    tokenizer: Tokenizer,
    out: Path,
    options: Options | None = None,
    encode: Encoder = encode_here,
    on_progress: Callable[[Bookmark], None] = lambda _: None,
) -> TokenManifest:
    """Writes the inputs' tokens into `out`. The same call continues after a kill, and does nothing once it is done.

    `options` are those that `settle_kind` has returned.
    """
    options = options or settle_kind(inputs, tokenizer, out, Options())
    finished = find_finished(out, inputs, tokenizer, options)
    if finished:
        return finished
    tokenizer = tokenizer_for(options, tokenizer)
    request = request_digest(inputs, tokenizer, options)
    refuse_other_files(out, tokenizer)

    dtype = megatron.token_type(tokenizer.vocab_size)
    with TokenWriter(out, dtype, bookmarked_request(request, tokenizer)) as writer:
        on_progress(writer.bookmark)
        chunks = read_chunks(inputs, reader_for(options, tokenizer), options, writer.position)
        _write_chunks(encode(tokenizer, chunks), writer, options.skip_broken, on_progress)
        if not writer.bookmark.documents:
            problem = why_nothing(inputs, writer.bookmark, writer.first_skipped(), options)
            writer.clean_up()
            raise InputError(problem)
        return finish(writer, tokenizer, request)


def reader_for(options: Options, tokenizer: Tokenizer) -> ReadInput:
    if options.chat:
        return functools.partial(read_conversation_records, options=options)
    return DocumentReader(options, tokenizer).read


def refuse_skipped(chunk: EncodedChunk, skip_broken: bool) -> None:
    if chunk.skipped and not skip_broken:
        raise broken_record(chunk.skipped[0])


def broken_record(report: str) -> InputError:
    return InputError(f"{report} To go on without such records, add --skip-broken.")


def _write_chunks(
    chunks: Iterable[EncodedChunk], writer: TokenWriter, skip_broken: bool, on_progress: Callable[[Bookmark], None]
) -> None:
    """Writes the chunks in order, and saves a bookmark every few seconds."""
    bookmarked_at = time.monotonic()
    for chunk in chunks:
        refuse_skipped(chunk, skip_broken)
        writer.write(chunk)
        if time.monotonic() - bookmarked_at > BOOKMARK_EVERY_S:
            writer.save_bookmark()
            on_progress(writer.bookmark)
            bookmarked_at = time.monotonic()


def why_nothing(inputs: Sequence[Input], counts: Counts, first_skipped: str, options: Options) -> str:
    """Explains why the inputs have given no document at all."""
    missing = "nothing to learn" if options.chat else "no text"
    where = inputs[0].name
    if len(inputs) > 1:
        where += " or the other inputs"
    left_out = describe_left_out(Tally.from_json(counts.tally))
    sentences = [f"There is {missing} in {where}.", *left_out]
    if counts.skipped_records:
        which = "Every other record" if left_out else "Every record"
        sentences.append(f"{which} was skipped, the first at {first_skipped}")
    return " ".join(sentences)
