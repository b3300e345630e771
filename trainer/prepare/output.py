"""An output folder of `prepare`: which command made it, what must not be overwritten, and how it is finished."""

import hashlib
from collections.abc import Sequence
from pathlib import Path

from trainer.errors import InputError
from trainer.formats.token_manifest import GROUPS, OUTPUT_FILES, TokenManifest
from trainer.prepare.inputs import Input
from trainer.prepare.options import Options
from trainer.prepare.writer import TokenWriter
from trainer.storage.folder import LocalFolder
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


def refuse_other_files(out: Path, tokenizer: Tokenizer) -> None:
    """Refuses to overwrite anything but unfinished work, and this tokenizer's own tokenizer.model."""
    if (out / GROUPS).exists():
        raise InputError(f"{out} already holds the sources of another --split-by. Choose another --out.")
    present = [name for name in OUTPUT_FILES if (out / name).exists()]
    if MODEL_FILE in present and LocalFolder(str(out)).read(MODEL_FILE) == tokenizer.model_file:
        present.remove(MODEL_FILE)
    if TokenManifest.read(out) or (present and not TokenWriter.left_unfinished(out)):
        raise InputError(f"{out} already holds other token files ({', '.join(present)}). Choose another --out.")


def finish(writer: TokenWriter, tokenizer: Tokenizer, request: str) -> TokenManifest:
    """Publishes a writer's token files, with their tokenizer."""
    writer.publish()
    for name, content in tokenizer.files().items():
        LocalFolder(str(writer.folder)).write(name, content)
    bookmark = writer.bookmark
    manifest = TokenManifest(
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
    manifest.write(writer.folder)  # The manifest comes last, because it marks the files as finished.
    writer.clean_up()
    return manifest
