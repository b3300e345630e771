"""Encodes chunks on all cores of this host."""

import contextlib
import ctypes
import gc
import itertools
import multiprocessing
import os
import platform
import signal
import threading
from collections.abc import Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import Any

from trainer.errors import TrainerError
from trainer.prepare.chunks import Chunk, EncodedChunk, encode_chunk
from trainer.tokens.tokenizer import Tokenizer
from trainer.util.prefetch import prefetch

_MOST_PROCESSES = 32  # The one process that reads cannot keep more of them busy.
_M_MXFAST = 1  # This is mallopt's number for the size limit of glibc's fast bins.
_inherited: list[object] = []  # In a worker process: what its parent shares with it.


def encode_here(tokenizer: Tokenizer, chunks: Iterable[Chunk], cores: int | None = None) -> Iterator[EncodedChunk]:
    """Yields the chunks' results in order.

    The tokenizer spreads documents over the cores by itself. A conversation also takes much work in Python, which
    only processes can share.
    """
    chunks = iter(chunks)
    first_two = list(itertools.islice(chunks, 2))
    all_chunks = itertools.chain(first_two, chunks)
    processes = min(cores or os.cpu_count() or 1, _MOST_PROCESSES)
    if processes > 1 and len(first_two) > 1 and first_two[0].options.chat:
        return _in_processes(tokenizer, all_chunks, processes)
    return _in_threads(tokenizer, all_chunks)


def _in_threads(tokenizer: Tokenizer, chunks: Iterable[Chunk]) -> Iterator[EncodedChunk]:
    """A second chunk keeps the cores busy while Python reads and writes."""
    with ThreadPoolExecutor(2, "encode") as pool:
        yield from prefetch(lambda chunk: pool.submit(encode_chunk, tokenizer, chunk), chunks, 2)


def _in_processes(tokenizer: Tokenizer, chunks: Iterable[Chunk], processes: int) -> Iterator[EncodedChunk]:
    with forked_pool(processes, tokenizer) as pool:
        yield from prefetch(lambda chunk: pool.submit(_encode, chunk), chunks, 2 * processes)


@contextlib.contextmanager
def forked_pool(processes: int, shared: object) -> Iterator[ProcessPoolExecutor]:
    """The workers are forks. They find `shared` through `inherited`, and do not run a caller's script again."""
    pool = ProcessPoolExecutor(processes, multiprocessing.get_context("fork"), _start_worker, (shared,))
    try:
        yield pool
    except BrokenProcessPool as error:
        stop_sending(pool)
        raise TrainerError("A worker was killed, perhaps for lack of memory. Continue with fewer --workers.") from error
    finally:
        pool.shutdown(cancel_futures=True)


def stop_sending(pool: ProcessPoolExecutor) -> None:
    """Before Python 3.11.5, a pool would wait for ever to send a chunk that no worker reads: cpython issue 94777."""
    pool._call_queue._reader.close()  # type: ignore[attr-defined]


def inherited() -> Any:
    return _inherited[0]


def _start_worker(shared: object) -> None:
    _inherited.append(shared)
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # A worker has one core.
    gc.freeze()  # Otherwise the collector would go over all that was inherited, and so copy it.
    if platform.libc_ver()[0] == "glibc":
        # The tokenizer frees millions of small blocks. In glibc's fast bins they scatter, which costs a quarter more.
        ctypes.CDLL(None).mallopt(_M_MXFAST, 0)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent answers Ctrl-C.
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    """After a kill, a worker would wait for ever, and would keep the lock on the output."""
    parent = multiprocessing.parent_process()
    if parent:
        parent.join()
        os._exit(1)


def _encode(chunk: Chunk) -> EncodedChunk:
    return encode_chunk(inherited(), chunk)
