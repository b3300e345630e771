"""Tokenizes on a Ray cluster. The driver still reads and writes, so the files come out as they do on one host."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import replace

import ray

from entrypoint.launch.ray import cluster
from trainer.prepare.chunks import Chunk, EncodedChunk, encode_chunk
from trainer.prepare.workers import encode_here
from trainer.tokens.tokenizer import Tokenizer
from trainer.util import console
from trainer.util.prefetch import prefetch

_MAX_TASKS = 256  # One driver cannot read faster than this many cores tokenize.
_loaded: dict[str, Tokenizer] = {}


def encode_on_cluster(tokenizer: Tokenizer, chunks: Iterable[Chunk]) -> Iterator[EncodedChunk]:
    with cluster.connected(None):
        offered = int(ray.cluster_resources().get("CPU", 0))
        cores = min(offered, _MAX_TASKS)
        if not cores:
            console.warn("The Ray cluster offers no CPUs, so this host does the work.")
            yield from encode_here(tokenizer, chunks)
            return
        console.say(f"Tokenizing on {cores} cores of the Ray cluster.")
        # The copy builds its engines anew. A pickled engine forgets to leave the text of special tokens as text.
        shared = ray.put(replace(tokenizer))
        task = ray.remote(_encode)
        yield from prefetch(lambda chunk: task.remote([shared], chunk).future(), chunks, 2 * cores)


def _encode(shared: list[ray.ObjectRef], chunk: Chunk) -> EncodedChunk:
    """Tokenizes one chunk. Ray does not resolve a reference in a list, so each process loads the tokenizer once."""
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # A task has one core.
    key = shared[0].hex()
    if key not in _loaded:
        _loaded[key] = ray.get(shared[0])
    return encode_chunk(_loaded[key], chunk)
