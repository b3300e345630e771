"""`trainer prepare`: turns text or conversations into token files, on this host or on a Ray cluster."""

import argparse
import contextlib
import functools
import os
import sys
from collections.abc import Callable, Iterator
from dataclasses import replace

from entrypoint.commands.inputs import describe_inputs, inputs_of, reading_options
from entrypoint.host.cpu import usable_cores
from entrypoint.host.open_files import raise_open_file_limit
from entrypoint.launch.ray import ray_environment
from entrypoint.report.prepared import report, report_groups
from entrypoint.resolve import in_ray_cluster
from trainer.chat.template import with_template
from trainer.errors import Status, require_extra
from trainer.formats.token_manifest import TokenManifest
from trainer.prepare.by_group import prepare_groups
from trainer.prepare.encode import Encoder, prepare, settle_kind
from trainer.prepare.workers import encode_here
from trainer.prepare.writer import Bookmark
from trainer.runs.disk_rehearsal import require_usable_output
from trainer.storage.folder import open_folder
from trainer.tokens.tokenizer import Tokenizer, load_tokenizer, read_tokenizer, stored_tokenizer
from trainer.util import console
from trainer.util.plural import count_of


def run(flags: argparse.Namespace) -> int:
    if flags.workers:
        os.environ["RAYON_NUM_THREADS"] = str(flags.workers)
    asks_for_chats = flags.chat or bool(flags.chat_template)
    asked = replace(reading_options(flags), chat=asks_for_chats, special_tokens=flags.special_tokens)
    if not TokenManifest.read(flags.out):  # Finished token files are only read.
        require_usable_output("--out", flags.out, appends=True)
    inputs = inputs_of(flags)
    tokenizer = _with_named_template(_tokenizer(flags), flags)
    options = settle_kind(inputs, tokenizer, flags.out, asked)
    if options.chat:
        template_of = flags.chat_template or tokenizer.name
        console.say(f"Each record is a conversation, under the chat template of {template_of}.")
    else:
        console.say(_describe_tokens(tokenizer))
    console.say(describe_inputs(inputs, options))
    encode = _encoder(flags.workers)
    if options.split_by:
        raise_open_file_limit()  # Each source has four files open.
        with _progress(len(inputs)) as show:
            groups = prepare_groups(inputs, tokenizer, flags.out, options, encode, show)
        report_groups(flags.out, groups, tokenizer)
        return Status.DONE
    with _progress(len(inputs)) as show:
        manifest = prepare(inputs, tokenizer, flags.out, options, encode, show)
    report(flags.out, manifest, tokenizer)
    return Status.DONE


def _with_named_template(tokenizer: Tokenizer, flags: argparse.Namespace) -> Tokenizer:
    if not flags.chat_template:
        return tokenizer
    tokenizer = with_template(tokenizer, flags.chat_template)
    named_tokens = {}  # The template takes them from the settings.
    if flags.begin_token is not None:
        named_tokens["bos_token"] = tokenizer.begin_token
    if flags.end_token is not None:
        named_tokens["eos_token"] = tokenizer.end_token
    return replace(tokenizer, settings=tokenizer.settings | named_tokens)


def _tokenizer(flags: argparse.Namespace) -> Tokenizer:
    """Finished token files keep the begin and end tokens that they were made with, unless a flag names others."""
    names_a_token = flags.end_token is not None or flags.begin_token is not None
    if not names_a_token and TokenManifest.read(flags.out):
        made_with = stored_tokenizer(open_folder(flags.out))
        if made_with and made_with.encodes_like(read_tokenizer(flags.tokenizer)):
            return made_with
    return load_tokenizer(flags.tokenizer, flags.end_token, flags.begin_token)


def _describe_tokens(tokenizer: Tokenizer) -> str:
    begin = "no token" if tokenizer.begin_id is None else f"{tokenizer.begin_token} (id {tokenizer.begin_id})"
    return (
        f"Each document begins with {begin} and ends with {tokenizer.end_token} (id {tokenizer.end_id}). "
        "--begin-token and --end-token change that."
    )


def _encoder(workers: int | None) -> Encoder:
    if not in_ray_cluster(os.environ):
        return functools.partial(encode_here, cores=workers or usable_cores())
    require_extra("ray", "ray", "Preparing on a Ray cluster")
    os.environ.update(ray_environment(False, os.environ))
    from entrypoint.launch.ray.prepare import encode_on_cluster

    return encode_on_cluster


@contextlib.contextmanager
def _progress(files: int) -> Iterator[Callable[[Bookmark], None]]:
    """Yields the function that shows progress: as a spinner on a terminal, and as lines elsewhere."""

    def describe(bookmark: Bookmark) -> str:
        file_number = min(bookmark.input_index + 1, files)
        documents = count_of(bookmark.documents, "document")
        tokens = count_of(bookmark.tokens, "token")
        return f"File {file_number:,} of {files:,}: {documents}, {tokens}."

    def print_line(bookmark: Bookmark) -> None:
        if bookmark.tokens:
            console.say(describe(bookmark))

    if sys.stdout.isatty():
        from rich.status import Status as Spinner

        with Spinner("Starting.") as spinner:
            yield lambda bookmark: spinner.update(describe(bookmark))
    else:
        yield print_line
