"""The speed and memory of prepare, of reading a huge corpus, and of export.

python scripts/bench/data.py prepare TOKENIZER | corpus | export
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np

from trainer.formats import megatron
from trainer.tokens.tokenizer import load_tokenizer


def measured(*arguments: object) -> tuple[float, float]:
    """Seconds and peak megabytes of Python with these arguments. GNU time is used, since a fork inherits its peak."""
    with tempfile.NamedTemporaryFile("r") as report:
        command = ["time", "--format=%e %M", f"--output={report.name}", sys.executable, *map(str, arguments)]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        seconds, kilobytes = map(float, report.read().split())
    return seconds, kilobytes * 1024 / 1e6


def bench_prepare(tokenizer_name: str) -> None:
    text = "".join(topics.values())
    documents = [text[start : start + 4000] for start in range(0, len(text), 4000)]
    block = "".join(json.dumps({"text": document}) + "\n" for document in documents)
    tokenizer = load_tokenizer(tokenizer_name)
    Path("tokenizer.json").write_text(tokenizer.definition)

    def prepare(megabytes: int) -> tuple[float, float, float]:
        copies = round(megabytes * 1e6 / len(text))
        with Path("in.jsonl").open("w") as stream:
            stream.writelines(block for _ in range(copies))
        options = [
            "--tokenizer=tokenizer.json",
            f"--end-token={tokenizer.end_token}",
            f"--out={tempfile.mkdtemp(dir='.')}",
        ]
        seconds, peak = measured("-m", "entrypoint", "prepare", "in.jsonl", *options)
        return copies * len(text) / 1e6 / seconds, peak, seconds

    def bare() -> float:
        started = time.perf_counter()
        for _ in range(10):
            tokenizer.engine.encode_batch_fast(documents * 5, add_special_tokens=False)
        return 50 * len(text) / 1e6 / (time.perf_counter() - started)

    _, small_peak, _ = prepare(50)
    before, (rate, large_peak, _), after = bare(), prepare(500), bare()
    ratio = rate / statistics.mean([before, after])
    print(f"prepare, start-up included: {rate:.2f} MB/s, {ratio:.0%} of the bare {before:.2f} and {after:.2f} MB/s")
    print(f"peak memory: {small_peak:.0f} MB for 50 MB of text, {large_peak:.0f} MB for 500 MB")


def bench_corpus() -> None:
    with Path("huge.idx").open("wb") as index:
        megatron.write_index(index, np.dtype("<i4"), lambda: [np.tile([10**6, 1], (10**6, 1))])
    with Path("huge.bin").open("wb") as sparse:
        sparse.truncate(4 * 10**12)
    code = """
from trainer.config.load import load_config
from trainer.config.sources import from_arguments
from trainer.data.corpus import Corpus
config = load_config("x", from_arguments(["data.path=huge", "data.seq_len=8192"]))
Corpus(config, 128256).read(range(10**8, 10**8 + 256))
"""
    seconds, peak = measured("-c", code)
    print(f"opening a trillion tokens and reading 256 samples of 8,192: {seconds:.2f} s, {peak:.0f} MB")


def bench_export() -> None:
    """The checkpoint is written tile by tile from one block of zeros, so that no 15 GB state has to be held."""
    code = """
from datetime import timedelta
import torch, torch.distributed as dist
from trainer.checkpoint.manifest import Manifest
from trainer.checkpoint.writer import TileWriter
from trainer.backends.base import stored_parts
from trainer.config.schema import ModelConfig
from trainer.distributed.cpu_group import CpuGroup
from trainer.model.hf_config import resolve_shape
from trainer.model.partition import Tile
from trainer.storage.folder import open_folder
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
shape, folder = resolve_shape(ModelConfig("llama3.2-1b")), open_folder("checkpoint")
whole = [Tile(name, (0,) * len(size), torch.zeros(1).expand(size)) for name, size in shape.weight_shapes().items()]
tiles = [part for tile in whole for part in stored_parts(tile)]
files = TileWriter(shape.weight_shapes(), CpuGroup(timedelta(hours=1))).write(folder, tiles)
Manifest(0, 0, 0, 0, False, shape.to_hf(), {"data.seq_len": 1}, {}, files).write(folder)
"""
    measured("-c", code)
    _, peak = measured("-m", "entrypoint", "export", "checkpoint", "--out=out")
    print(f"exporting Llama 3.2 1B in fp32 peaks at {peak:.0f} MB, {peak / (4 * 1235.8144):.0%} of its size")


if __name__ == "__main__":
    name, *rest = sys.argv[1:]
    rest = [str(Path(item).resolve()) if Path(item).exists() else item for item in rest]
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        {"prepare": bench_prepare, "corpus": bench_corpus, "export": bench_export}[name](*rest)
