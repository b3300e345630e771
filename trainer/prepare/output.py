"""An output folder of `prepare`: which command made it, what must not be overwritten, and how it is finished."""

import hashlib
from collections.abc import Sequence
from pathlib import Path

from trainer.chat.turn_ends import with_ended_answers
from trainer.errors import InputError
from trainer.formats.token_manifest import FILE_OF_A_PART, GROUPS, OUTPUT_FILES, UNFINISHED, TokenManifest
from trainer.prepare.counts import Counts
from trainer.prepare.inputs import Input
from trainer.prepare.options import Options
from trainer.prepare.writer import TokenWriter
from trainer.storage.folder import Folder, as_folder
from trainer.tokens.tokenizer import MODEL_FILE, Tokenizer

_RULES = 2  # Raise this when the same input gives other ids, so that unfinished work is not continued under new rules.


def request_digest(inputs: Sequence[Input], tokenizer: Tokenizer, options: Options) -> str:
    """Returns a digest of the inputs and the options. Finished token files store it, so defaults add nothing to it.

    `skip_broken` is left out, so that adding it continues the work that a broken record has stopped.
    """
    settings: list[object] = [tokenizer.sha256, tokenizer.end_token, options.text_key or "text", options.format_name]
    if options.chat:
        settings.append(tokenizer.settings.get("chat_template"))
    named_fields = options.field_names.by_role()
    if named_fields or options.ignored_fields or options.special_tokens != "auto":
        settings += [named_fields, options.ignored_fields, options.special_tokens]
    if options.split_by:
        settings.append(f"split by {options.split_by}")
    files = [(item.name, item.size, item.version) for item in inputs]
    return hashlib.sha256(repr([files, settings]).encode()).hexdigest()


def bookmarked_request(request: str, tokenizer: Tokenizer) -> str:
    """Returns what unfinished work must have been begun with, to be continued."""
    return f"{request}, from {tokenizer.begin_id}, by rules {_RULES}"


def find_finished(
    out: Path | Folder, inputs: Sequence[Input], tokenizer: Tokenizer, options: Options
) -> TokenManifest | None:
    """Returns the manifest in `out` if the same command has written it. The tokenizer is as the user gave it."""
    finished = TokenManifest.read(out)
    if not finished or finished.begin_id != tokenizer.begin_id:
        return None
    # Release 0.2.0 took every template as it was given.
    candidates = (tokenizer_for(options, tokenizer), tokenizer)
    is_same = any(finished.request == request_digest(inputs, candidate, options) for candidate in candidates)
    return finished if is_same else None


def tokenizer_for(options: Options, tokenizer: Tokenizer) -> Tokenizer:
    """Returns the tokenizer as it encodes these records, and as it is stored with them."""
    return with_ended_answers(tokenizer) if options.chat else tokenizer


def refuse_other_files(out: Path | Folder, tokenizer: Tokenizer) -> None:
    """Refuses to overwrite anything but unfinished work, and this tokenizer's own tokenizer.model."""
    folder = as_folder(out)
    names = folder.files()
    if GROUPS in names:
        raise InputError(f"{out} already holds the sources of another --split-by. Choose another --out.")
    present = [name for name in OUTPUT_FILES if name in names]
    first_part_files = sorted(filter(FILE_OF_A_PART.fullmatch, names))[:2]
    present += first_part_files
    if MODEL_FILE in present and folder.read(MODEL_FILE) == tokenizer.model_file:
        present.remove(MODEL_FILE)
    is_unfinished = TokenWriter.left_unfinished(out) if isinstance(out, Path) else UNFINISHED in names
    if TokenManifest.read(out) or (present and not is_unfinished):
        raise InputError(f"{out} already holds other token files ({', '.join(present)}). Choose another --out.")


def finish(writer: TokenWriter, tokenizer: Tokenizer, request: str) -> TokenManifest:
    """Publishes a writer's token files, with their tokenizer."""
    writer.publish()
    manifest = manifest_of(writer.bookmark, tokenizer, request)
    describe_tokens(as_folder(writer.folder), tokenizer, manifest)
    writer.clean_up()
    return manifest


def describe_tokens(folder: Folder, tokenizer: Tokenizer, manifest: TokenManifest) -> None:
    """Writes the tokenizer beside whole token files. The manifest comes last, because it marks them as finished."""
    for name, content in tokenizer.files().items():
        folder.write(name, content)
    manifest.write(folder)


def manifest_of(counts: Counts, tokenizer: Tokenizer, request: str) -> TokenManifest:
    return TokenManifest(
        documents=counts.documents,
        empty_documents=counts.empty_documents,
        tokens=counts.tokens,
        largest_id=counts.largest_id,
        tokenizer=tokenizer.name,
        tokenizer_sha256=tokenizer.sha256,
        vocab_size=tokenizer.vocab_size,
        begin_id=tokenizer.begin_id,
        end_id=tokenizer.end_id,
        request=request,
        skipped_records=counts.skipped_records,
        tally=counts.tally,
        counted_tokens=counts.counted_tokens,
        turn_end_id=counts.turn_end_id,
    )
