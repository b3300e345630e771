"""`trainer prepare`: turns text into token files, on this host or on a Ray cluster."""

import argparse
import collections
import contextlib
import os
import sys
from collections.abc import Callable, Iterator

from entrypoint.launch.ray import ray_environment
from entrypoint.resolve import in_ray_cluster
from trainer.errors import Status, require_extra
from trainer.prepare.documents import format_of
from trainer.prepare.encode import Encoder, encode_here, prepare
from trainer.prepare.inputs import find_inputs
from trainer.prepare.writer import Bookmark
from trainer.tokens.tokenizer import load_tokenizer
from trainer.util import console


def run(options: argparse.Namespace) -> int:
    if options.workers:
        os.environ["RAYON_NUM_THREADS"] = str(options.workers)
    inputs = find_inputs(options.inputs, options.out)
    tokenizer = load_tokenizer(options.tokenizer, options.end_token)
    formats = collections.Counter(options.format or format_of(item.name) for item in inputs)
    kinds = ", ".join(f"{count:,} {name}" for name, count in formats.items())
    console.say(f"Reading {sum(item.size for item in inputs) / 1e6:,.1f} MB. Files: {kinds}.")
    with _progress(len(inputs)) as show:
        manifest = prepare(inputs, tokenizer, options.out, options.text_key, options.format, _encoder(), show)
    if manifest.empty_documents:
        console.warn(f"{manifest.empty_documents:,} documents were empty and gave no tokens.")
    console.say(
        f"{options.out} holds {manifest.tokens:,} tokens from {manifest.documents:,} documents, "
        f"for a vocabulary of {manifest.vocab_size:,}."
    )
    return Status.DONE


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
