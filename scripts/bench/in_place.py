"""Measures reading token files in place, from an S3 server that takes 150 ms a request, and 2 s for 1% of them.

python scripts/bench/in_place.py [opening] [reading] [training]
"""

import functools
import itertools
import json
import multiprocessing
import os
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import psutil
from made_up_s3 import VOCAB, serving

from trainer.config.load import load_config
from trainer.config.schema import Config
from trainer.config.sources import from_arguments
from trainer.data.corpus import Corpus
from trainer.data.local_copies import make_local_copies
from trainer.data.opened import OpenSources
from trainer.data.read_ahead import ReadAhead
from trainer.model.hf_config import resolve_shape

SEQ_LEN = 8192
BATCH = 32
STEPS = 120
TOKENS_PER_S = 250_000


def config_for(files: int, *settings: str) -> Config:
    data = [f"data.path=s3://bench/{files}", f"data.seq_len={SEQ_LEN}"]
    return load_config("bench", from_arguments([*data, "model.config=llama3.1-8b", *settings]))


def open_as_a_run_does(files: int) -> dict[str, float]:
    """Makes all the requests of a run's first rank, up to its first sample."""
    began = time.perf_counter()
    config = config_for(files)
    opened = OpenSources(make_local_copies(config))
    source = opened.open(config.data.path[0])
    assert source.file_digests and source.known_parts
    corpus = Corpus(config, VOCAB, opened)
    corpus.identity()
    corpus.read(range(1))
    return {
        "tokens": source.length,
        "seconds": time.perf_counter() - began,
        "peak_bytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024,
        "written_bytes": psutil.Process().io_counters().write_bytes,
    }


def bench_opening(requests: Any) -> Iterator[str]:
    for files in (2000, 200, 4000):
        before = requests.value
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:  # Its peak memory is its own.
            found = process.submit(open_as_a_run_does, files).result()
        yield (
            f"Opening {found['tokens'] / 1e12:.2f}T tokens in {2 * files:,} objects: {found['seconds']:.1f} s, "
            f"{requests.value - before:,} requests, {found['peak_bytes'] / 1e6:.0f} MB at the peak, and "
            f"{found['written_bytes']:,} bytes written."
        )


def read_steps(corpus: Corpus, step_s: float) -> tuple[float, float]:
    """Takes batches as a rank would whose steps take this long. Returns the seconds in all, and those of waiting."""
    steps = itertools.pairwise(range(0, (STEPS + 1) * BATCH, BATCH))
    parcels = ([functools.partial(corpus.sample, at, corpus.order) for at in range(*step)] for step in steps)
    waited_s = 0.0
    began = time.perf_counter()
    with ReadAhead(parcels, SEQ_LEN) as reader:
        for _ in range(STEPS):
            asked = time.perf_counter()
            reader.take()
            waited_s += time.perf_counter() - asked
            time.sleep(step_s)
    return time.perf_counter() - began, waited_s


def bench_reading(requests: Any) -> Iterator[str]:
    for name, mask in (("Plain text", "false"), ("With the document mask", "true")):
        config = config_for(400, f"data.document_mask={mask}")
        corpus = Corpus(config, VOCAB, shape=resolve_shape(config.model))
        before = requests.value
        seconds, _ = read_steps(corpus, step_s=0)
        per_sample = (requests.value - before) / (STEPS * BATCH)
        rate = STEPS * BATCH * SEQ_LEN / seconds
        yield f"{name}: one reader delivers {rate:,.0f} tokens/s, with {per_sample:.2f} requests a sample."
        seconds, waited_s = read_steps(corpus, step_s=BATCH * SEQ_LEN / TOKENS_PER_S)
        yield f"  Steps at {TOKENS_PER_S:,} tokens/s wait for {waited_s / seconds:.2%} of the time, the first included."


def bench_training(_: Any) -> Iterator[str]:
    """Trains a model of one narrow layer, on two tensor-parallel ranks that share their reader."""
    sizes = {"num_hidden_layers": 1, "hidden_size": 16, "intermediate_size": 16, "head_dim": 8}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2, "max_position_embeddings": SEQ_LEN}
    settings = [f"model.overrides.{name}={size}" for name, size in sizes.items()]
    settings += ["data.path=s3://bench/400", f"data.seq_len={SEQ_LEN}", "data.val_fraction=0", "run.dir=run"]
    settings += ["train.global_batch_size=8", "train.micro_batch_size=1", "train.max_steps=20", "log.every_steps=1"]
    settings += ["parallel.procs_per_node=2", "parallel.tp=2"]
    command = [sys.executable, "-m", "entrypoint", "train", "--config=tiny", *settings]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)

    records = [json.loads(line) for line in Path("run/metrics.jsonl").read_text().splitlines()]
    waited_s = sum(record["data_wait_s"] for record in records)
    seconds = sum(8 * SEQ_LEN / record["tokens_per_s"] for record in records)
    rate = records[-1]["tokens"] / seconds
    yield f"Training at {rate:,.0f} tokens/s waits for data for {waited_s / seconds:.2%} of its time."
    yield f"  It has left these beside its run folder: {sorted({path.name for path in Path().iterdir()} - {'run'})}."


BENCHMARKS = {"opening": bench_opening, "reading": bench_reading, "training": bench_training}


def main() -> None:
    with serving() as requests, tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        for name in sys.argv[1:] or BENCHMARKS:
            for line in BENCHMARKS[name](requests):
                print(line, flush=True)


if __name__ == "__main__":
    main()
