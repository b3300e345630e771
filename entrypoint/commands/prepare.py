"""`trainer prepare`: turns text or conversations into token files, on this host or on a Ray cluster."""

import argparse
import collections
import contextlib
import itertools
import os
import sys
from collections.abc import Callable, Iterator
from dataclasses import replace

from entrypoint.launch.ray import ray_environment
from entrypoint.resolve import in_ray_cluster
from trainer.errors import InputError, Status, require_extra
from trainer.prepare.conversations import form_of
from trainer.prepare.documents import format_of
from trainer.prepare.encode import Encoder, encode_here, prepare
from trainer.prepare.examples import check_template, first_record, is_tokenized
from trainer.prepare.inputs import Input, find_inputs
from trainer.prepare.writer import Bookmark
from trainer.tokens.chat_template import with_template
from trainer.tokens.token_manifest import SKIPPED, TokenManifest
from trainer.tokens.tokenizer import Tokenizer, load_tokenizer, read_tokenizer, stored_tokenizer
from trainer.util import console
from trainer.util.storage import open_folder


def run(options: argparse.Namespace) -> int:
    if options.workers:
        os.environ["RAYON_NUM_THREADS"] = str(options.workers)
    inputs = find_inputs(options.inputs, options.out)
    tokenizer = _tokenizer(options)
    named = options.chat_template
    if named:
        tokenizer = with_template(tokenizer, named)
    for key, flag, token in (
        ("bos_token", options.begin_token, tokenizer.begin_token),
        ("eos_token", options.end_token, tokenizer.end_token),
    ):
        if named and flag is not None:  # The template takes them from the settings.
            tokenizer = replace(tokenizer, settings=tokenizer.settings | {key: token})
    if chat := _reads_conversations(options, inputs[0], tokenizer):
        console.say(f"Each record is a conversation, under the chat template of {named or tokenizer.name}.")
    else:
        console.say(_describe_tokens(tokenizer))
    formats = collections.Counter(options.format or format_of(item.name) for item in inputs)
    kinds = ", ".join(f"{count:,} {name}" for name, count in formats.items())
    console.say(f"Reading {sum(item.size for item in inputs) / 1e6:,.1f} MB. Files: {kinds}.")
    with _progress(len(inputs)) as show:
        reading = options.text_key, options.format
        manifest = prepare(inputs, tokenizer, options.out, *reading, _encoder(), show, options.skip_broken, chat)
    if manifest.skipped_records:
        console.warn(f"Broken records skipped: {manifest.skipped_records:,}. {options.out / SKIPPED} lists them all.")
        with contextlib.suppress(OSError), (options.out / SKIPPED).open(encoding="utf-8") as listed:
            console.note("".join(f"  {line}" for line in itertools.islice(listed, 5)).rstrip())
    if manifest.empty_documents:
        console.note(f"{manifest.empty_documents:,} documents were empty and gave no tokens.")
    console.say(
        f"{options.out} holds {manifest.tokens:,} tokens from {manifest.documents:,} "
        f"{'examples' if chat else 'documents'}, for a vocabulary of {manifest.vocab_size:,}."
    )
    if chat:
        _describe_answers(manifest, tokenizer, lambda: is_tokenized(first_record(inputs[0], options.format)))
    return Status.DONE


def _reads_conversations(options: argparse.Namespace, first: Input, tokenizer: Tokenizer) -> bool:
    """A flag decides, or else the first record. One that has the text's field is a document."""
    asked = options.chat or bool(options.chat_template)
    if asked and options.text_key != "text":
        raise InputError("--text-key names a document's field, so it does not go with --chat or --chat-template.")
    if finished := TokenManifest.read(options.out):
        return asked or finished.has_examples
    record = first_record(first, options.format) if options.text_key == "text" else {}
    if not asked and (form := form_of(record)) and "text" in record:
        console.say(f"Taking the field text. With --chat, {' and '.join(form)} would make examples for fine-tuning.")
    if chat := asked or (bool(form_of(record)) and "text" not in record):
        check_template(tokenizer, record)
    return chat


def _describe_answers(manifest: TokenManifest, tokenizer: Tokenizer, came_as_ids: Callable[[], bool]) -> None:
    counts = f"{manifest.counted_tokens:,} of them count in the loss: the answers"
    if manifest.turn_end_id is not None:
        console.say(f"{counts}, each with its {tokenizer.engine.id_to_token(manifest.turn_end_id)}.")
        return
    console.say(f"{counts}.")
    if not came_as_ids():
        console.warn(
            "These token files are of an earlier release, and their answers end with no token. A model will not learn "
            "to stop from them, so prepare them again into another --out."
        )


def _tokenizer(options: argparse.Namespace) -> Tokenizer:
    """Finished token files keep the begin and end tokens that they were made with, unless a flag names others."""
    named = options.end_token, options.begin_token
    if named == (None, None) and TokenManifest.read(options.out):
        made_with = stored_tokenizer(open_folder(options.out))
        if made_with and made_with.encodes_like(read_tokenizer(options.tokenizer)):
            return made_with
    return load_tokenizer(options.tokenizer, *named)


def _describe_tokens(tokenizer: Tokenizer) -> str:
    begin = "no token" if tokenizer.begin_id is None else f"{tokenizer.begin_token} (id {tokenizer.begin_id})"
    return (
        f"Each document begins with {begin} and ends with {tokenizer.end_token} (id {tokenizer.end_id}). "
        "--begin-token and --end-token change that."
    )


def _encoder() -> Encoder:
    if not in_ray_cluster(os.environ):
        return encode_here
    require_extra("ray", "ray", "Preparing on a Ray cluster")
    os.environ.update(ray_environment(False, os.environ))
    from entrypoint.launch.ray.prepare import encode_on_cluster

    return encode_on_cluster


@contextlib.contextmanager
def _progress(files: int) -> Iterator[Callable[[Bookmark], None]]:
    def describe(bookmark: Bookmark) -> str:
        done = f"{bookmark.documents:,} documents, {bookmark.tokens:,} tokens"
        return f"File {bookmark.input_index + 1:,} of {files:,}: {done}."

    if sys.stdout.isatty():
        from rich.status import Status as Spinner

        with Spinner("Starting.") as spinner:
            yield lambda bookmark: spinner.update(describe(bookmark))
    else:
        yield lambda bookmark: console.say(describe(bookmark)) if bookmark.tokens else None
