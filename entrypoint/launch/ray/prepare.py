"""Lends a Ray cluster's cores to `prepare`.

For an output on a disk they only tokenize, and the driver reads and writes. For one in S3 they do all three.
"""

import contextlib
import os
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import ray

from entrypoint.host.cpu import usable_cores
from entrypoint.launch.ray import cluster
from trainer.errors import TrainerError
from trainer.prepare.chunks import Chunk, EncodedChunk, encode_chunk
from trainer.prepare.to_s3.workers import Item, Result, Task, Work, Workers, workers_here
from trainer.prepare.workers import encode_here
from trainer.tokens.tokenizer import Tokenizer
from trainer.util import console
from trainer.util.prefetch import prefetch

_MAX_TASKS = 256  # One driver cannot read faster than this many cores tokenize.
_RETRIES = 10  # For a task whose worker is lost.
_LOOK_FOR_NEW_NODES_S = 5.0
_loaded: dict[str, Any] = {}


def encode_on_cluster(tokenizer: Tokenizer, chunks: Iterable[Chunk]) -> Iterator[EncodedChunk]:
    with cluster.connected(None):
        cores = min(_offered_cores(), _MAX_TASKS)
        _say_cores(cores)
        if not cores:
            yield from encode_here(tokenizer, chunks)
            return
        shared = ray.put(_without_engines(tokenizer))
        task = ray.remote(_encode)
        yield from prefetch(lambda chunk: task.remote([shared], chunk).future(), chunks, 2 * cores)


@contextlib.contextmanager
def workers_on_cluster(work: Work) -> Iterator[Workers]:
    with cluster.connected(None):
        cores = _offered_cores()
        _say_cores(cores)
        if cores:
            shared = ray.put(replace(work, tokenizer=_without_engines(work.tokenizer)))
            yield _RayWorkers(work, shared)
            return
    with workers_here(work, usable_cores()) as workers:
        yield workers


class _RayWorkers(Workers):
    """Ray runs a lost task again, and lends a task's core to others while it waits for tasks of its own."""

    can_nest = True

    def __init__(self, work: Work, shared: ray.ObjectRef) -> None:
        super().__init__(work)
        self._shared = shared

    def cores(self) -> int:
        return _offered_cores()

    def run(self, task: Task[Item, Result], items: Iterable[Item], most: int | None = None) -> Iterator[Result]:
        running: list[ray.ObjectRef] = []
        for item in items:
            running.append(_run_task.remote([self._shared], task, item))
            while len(running) >= self.room(most):
                yield from _take_finished(running)
        while running:
            yield from _take_finished(running)


@ray.remote(max_retries=_RETRIES)
def _run_task(shared: list[ray.ObjectRef], task: Task[Any, Any], item: Any) -> Any:
    return task(_RayWorkers(_load(shared), shared[0]), item)


def _take_finished(running: list[ray.ObjectRef]) -> Iterator[Any]:
    """Yields the result of a task that ends soon, if one does. An error of ours is raised as the task raised it."""
    finished, _ = ray.wait(running, timeout=_LOOK_FOR_NEW_NODES_S)
    for reference in finished:
        running.remove(reference)
        try:
            yield ray.get(reference)
        except ray.exceptions.RayTaskError as error:
            if isinstance(error.cause, TrainerError | OSError):
                raise error.cause from None
            raise
        except ray.exceptions.RayError as error:
            raise TrainerError(f"Ray has given up a task. Run the same command to continue. {error}") from error


def _encode(shared: list[ray.ObjectRef], chunk: Chunk) -> EncodedChunk:
    return encode_chunk(_load(shared), chunk)


def _load(shared: list[ray.ObjectRef]) -> Any:
    """Ray does not resolve a reference in a list, so each process loads the tokenizer once."""
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # A task has one core.
    key = shared[0].hex()
    if key not in _loaded:
        _loaded[key] = ray.get(shared[0])
    return _loaded[key]


def _without_engines(tokenizer: Tokenizer) -> Tokenizer:
    """Returns a copy that builds its engines anew. A pickled engine forgets to leave special tokens' text as text."""
    return replace(tokenizer)


def _offered_cores() -> int:
    return int(ray.cluster_resources().get("CPU", 0))


def _say_cores(cores: int) -> None:
    if cores:
        console.say(f"Tokenizing on {cores} cores of the Ray cluster.")
    else:
        console.warn("The Ray cluster offers no CPUs, so this host does the work.")
