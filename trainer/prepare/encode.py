"""Turns text or conversations into token files. It drives the reading, the encoding and the writing."""

import functools
import hashlib
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from trainer.chat.turn_ends import with_ended_answers
from trainer.errors import InputError
from trainer.formats import megatron
from trainer.formats.token_manifest import OUTPUT_FILES, TokenManifest
from trainer.prepare.chunks import Chunk, EncodedChunk, Position, ReadInput, read_chunks
from trainer.prepare.documents import DocumentReader
from trainer.prepare.examples import check_template, read_conversation_records
from trainer.prepare.inputs import Input
from trainer.prepare.kinds import KindFinder
from trainer.prepare.options import Options
from trainer.prepare.tally import Tally, describe_left_out
from trainer.prepare.workers import encode_here
from trainer.prepare.writer import Bookmark, TokenWriter
from trainer.storage.folder import LocalFolder
from trainer.tokens.tokenizer import MODEL_FILE, Tokenizer

_BOOKMARK_EVERY_S = 2.0
_RULES = 2  # Raise this when the same input gives other ids, so that unfinished work is not continued under new rules.

Encoder = Callable[[Tokenizer, Iterable[Chunk]], Iterator[EncodedChunk]]


def settle_kind(inputs: Sequence[Input], tokenizer: Tokenizer, out: Path, options: Options) -> Options:
    """Returns the options with `chat` decided: by the user, by finished token files, or by the first records."""
    if options.asks_for_conversations and options.text_key not in (None, "text"):
        raise InputError(
            "--text-key names a document's field, so it does not go with --chat, --chat-template or --field."
        )
    if options.text_key and not options.asks_for_conversations:
        return options
    finished = TokenManifest.read(out)
    if finished:
        return replace(options, chat=options.asks_for_conversations or finished.has_examples)
    kinds = KindFinder(replace(options, text_key=None), tokenizer)
    sample = kinds.sample(inputs)
    chat = options.asks_for_conversations or any(map(kinds.is_conversation, sample))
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
    request_in_0_2 = _request(inputs, tokenizer, options)  # Release 0.2.0 took every template as it was given.
    if options.chat:
        tokenizer = with_ended_answers(tokenizer)
    request = _request(inputs, tokenizer, options)
    finished = TokenManifest.read(out)
    if finished and finished.request in (request, request_in_0_2) and finished.begin_id == tokenizer.begin_id:
        return finished
    _refuse_other_files(out, tokenizer, is_finished=bool(finished))

    files = tokenizer.files()
    dtype = megatron.token_type(tokenizer.vocab_size)
    bookmarked_request = f"{request}, from {tokenizer.begin_id}, by rules {_RULES}"
    with TokenWriter(out, dtype, bookmarked_request) as writer:
        bookmark = writer.bookmark
        on_progress(bookmark)
        start = Position(bookmark.input_index, bookmark.passages_of_input)
        chunks = read_chunks(inputs, _reader(options, tokenizer), options, start)
        _write_chunks(encode(tokenizer, chunks), writer, options.skip_broken, on_progress)
        if not bookmark.documents:
            problem = _why_nothing(inputs, writer, options)
            writer.clean_up()
            raise InputError(problem)

        writer.publish()
        for name, content in files.items():
            LocalFolder(str(out)).write(name, content)
        manifest = _manifest(bookmark, tokenizer, request)
        manifest.write(out)  # The manifest comes last, because it marks the files as finished.
        writer.clean_up()
    return manifest


def _request(inputs: Sequence[Input], tokenizer: Tokenizer, options: Options) -> str:
    """Returns a digest of the inputs and the options. Finished token files store it, so defaults add nothing to it.

    `skip_broken` is left out, so that adding it continues the work that a broken record has stopped.
    """
    settings: list[object] = [tokenizer.sha256, tokenizer.end_token, options.text_key or "text", options.format_name]
    if options.chat:
        settings.append(tokenizer.settings.get("chat_template"))
    named_fields = options.field_names.by_role()
    if named_fields or options.ignored_fields or options.special_tokens != "auto":
        settings += [named_fields, options.ignored_fields, options.special_tokens]
    files = [(item.name, item.size, item.version) for item in inputs]
    return hashlib.sha256(repr([files, settings]).encode()).hexdigest()


def _refuse_other_files(out: Path, tokenizer: Tokenizer, is_finished: bool) -> None:
    """Refuses to overwrite anything but unfinished work, and this tokenizer's own tokenizer.model."""
    present = [name for name in OUTPUT_FILES if (out / name).exists()]
    if MODEL_FILE in present and LocalFolder(str(out)).read(MODEL_FILE) == tokenizer.model_file:
        present.remove(MODEL_FILE)
    if is_finished or (present and not TokenWriter.left_unfinished(out)):
        raise InputError(f"{out} already holds other token files ({', '.join(present)}). Choose another --out.")


def _reader(options: Options, tokenizer: Tokenizer) -> ReadInput:
    if options.chat:
        return functools.partial(read_conversation_records, options=options)
    return DocumentReader(options, tokenizer).read


def _write_chunks(
    chunks: Iterable[EncodedChunk], writer: TokenWriter, skip_broken: bool, on_progress: Callable[[Bookmark], None]
) -> None:
    """Writes the chunks in order, and saves a bookmark every few seconds."""
    bookmarked_at = time.monotonic()
    for chunk in chunks:
        if chunk.skipped and not skip_broken:
            raise InputError(f"{chunk.skipped[0]} To go on without such records, add --skip-broken.")
        _write_chunk(chunk, writer)
        if time.monotonic() - bookmarked_at > _BOOKMARK_EVERY_S:
            writer.save_bookmark()
            on_progress(writer.bookmark)
            bookmarked_at = time.monotonic()


def _write_chunk(chunk: EncodedChunk, writer: TokenWriter) -> None:
    writer.append(chunk.ids, chunk.sequences, chunk.counted)
    writer.note_skipped(chunk.skipped)
    bookmark = writer.bookmark
    bookmark.input_index = chunk.end.input_index
    bookmark.passages_of_input = chunk.end.records_done
    bookmark.empty_documents += chunk.empty_documents
    if bookmark.turn_end_id is None:
        bookmark.turn_end_id = chunk.turn_end_id
    tally = Tally.from_json(bookmark.tally)
    tally.add(chunk.tally)
    bookmark.tally = tally.to_json()


def _why_nothing(inputs: Sequence[Input], writer: TokenWriter, options: Options) -> str:
    """Explains why the inputs have given no document at all."""
    missing = "nothing to learn" if options.chat else "no text"
    where = inputs[0].name
    if len(inputs) > 1:
        where += " or the other inputs"
    left_out = describe_left_out(Tally.from_json(writer.bookmark.tally))
    sentences = [f"There is {missing} in {where}.", *left_out]
    if writer.bookmark.skipped_records:
        which = "Every other record" if left_out else "Every record"
        sentences.append(f"{which} was skipped, the first at {writer.first_skipped()}")
    return " ".join(sentences)


def _manifest(bookmark: Bookmark, tokenizer: Tokenizer, request: str) -> TokenManifest:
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
        tally=bookmark.tally,
        counted_tokens=bookmark.counted_tokens,
        turn_end_id=bookmark.turn_end_id,
    )
