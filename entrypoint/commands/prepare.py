"""`trainer prepare`: turns text or conversations into token files, on this host or on a Ray cluster."""

import argparse
import contextlib
import functools
import os
import sys
from collections.abc import Iterator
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
from trainer.prepare.by_group import PreparedGroups, prepare_groups
from trainer.prepare.encode import Encoder, prepare, settle_kind
from trainer.prepare.inputs import Input
from trainer.prepare.options import Options
from trainer.prepare.to_s3.driver import ShowProgress, prepare_to_s3
from trainer.prepare.to_s3.parts import Joined
from trainer.prepare.to_s3.unfinished import require_usable
from trainer.prepare.to_s3.workers import OpenWorkers, workers_here
from trainer.prepare.workers import encode_here
from trainer.prepare.writer import Bookmark
from trainer.runs.disk_rehearsal import require_usable_output
from trainer.storage.folder import S3Folder, as_folder
from trainer.tokens.tokenizer import Tokenizer, load_tokenizer, read_tokenizer, stored_tokenizer
from trainer.util import console
from trainer.util.plural import count_of


def run(flags: argparse.Namespace) -> int:
    if flags.workers:
        os.environ["RAYON_NUM_THREADS"] = str(flags.workers)
    asks_for_chats = flags.chat or bool(flags.chat_template)
    asked = replace(reading_options(flags), chat=asks_for_chats, special_tokens=flags.special_tokens)
    if isinstance(flags.out, S3Folder):
        require_usable(flags.out)
    elif not TokenManifest.read(flags.out):  # Finished token files are only read.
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
    with _progress(len(inputs)) as show:
        prepared = _prepare(inputs, tokenizer, options, flags, show)
    if isinstance(prepared, PreparedGroups):
        report_groups(as_folder(flags.out), prepared, tokenizer)
    else:
        report(as_folder(flags.out), prepared, tokenizer)
    return Status.DONE


def _prepare(
    inputs: list[Input],
    tokenizer: Tokenizer,
    options: Options,
    flags: argparse.Namespace,
    show: ShowProgress,
) -> TokenManifest | PreparedGroups:
    encode: Encoder
    open_workers: OpenWorkers
    if in_ray_cluster(os.environ):
        require_extra("ray", "ray", "Preparing on a Ray cluster")
        os.environ.update(ray_environment(False, os.environ))
        from entrypoint.launch.ray.prepare import encode_on_cluster, workers_on_cluster

        encode = encode_on_cluster
        open_workers = workers_on_cluster
    else:
        cores = flags.workers or usable_cores()
        encode = functools.partial(encode_here, cores=cores)
        open_workers = functools.partial(workers_here, cores=cores)

    if isinstance(flags.out, S3Folder):
        return prepare_to_s3(inputs, tokenizer, flags.out, options, open_workers, show)
    if options.split_by:
        raise_open_file_limit()  # Each source has four files open.
        return prepare_groups(inputs, tokenizer, flags.out, options, encode, show)
    return prepare(inputs, tokenizer, flags.out, options, encode, show)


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
        made_with = stored_tokenizer(as_folder(flags.out))
        if made_with and made_with.encodes_like(read_tokenizer(flags.tokenizer)):
            return made_with
    return load_tokenizer(flags.tokenizer, flags.end_token, flags.begin_token)


def _describe_tokens(tokenizer: Tokenizer) -> str:
    begin = "no token" if tokenizer.begin_id is None else f"{tokenizer.begin_token} (id {tokenizer.begin_id})"
    return (
        f"Each document begins with {begin} and ends with {tokenizer.end_token} (id {tokenizer.end_id}). "
        "--begin-token and --end-token change that."
    )


@contextlib.contextmanager
def _progress(files: int) -> Iterator[ShowProgress]:
    """Yields the function that shows progress: as a spinner on a terminal, and as lines elsewhere."""

    def describe(progress: Bookmark | Joined) -> str:
        if isinstance(progress, Joined):
            return f"Joined {progress.parts_done:,} of {count_of(progress.parts, 'pair')} of files."
        file_number = min(progress.input_index + 1, files)
        documents = count_of(progress.documents, "document")
        tokens = count_of(progress.tokens, "token")
        return f"File {file_number:,} of {files:,}: {documents}, {tokens}."

    def print_line(progress: Bookmark | Joined) -> None:
        if isinstance(progress, Joined) or progress.tokens:
            console.say(describe(progress))

    if sys.stdout.isatty():
        from rich.status import Status as Spinner

        with Spinner("Starting.") as spinner:
            yield lambda progress: spinner.update(describe(progress))
    else:
        yield print_line
