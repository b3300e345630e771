"""What surrounds the model's own work.

python scripts/bench/overheads.py loop | start | loader | memory
"""

import contextlib
import functools
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any

import probed
import psutil

TRAINER = [sys.executable, "-m", "entrypoint"]


def bench_loop() -> None:
    """The share of a `bench` step that is not the forward pass, the backward pass or the update."""
    if "LOCAL_RANK" not in os.environ:
        sys.exit(probed.launch([__file__, "loop"], ["--config=bench", "train.max_steps=10", "log.every_steps=1"]))
    from trainer.backends.native.backend import NativeBackend
    from trainer.backends.runner import MicroBatchRunner

    spans: list[tuple[float, float]] = []

    def timed(method: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any) -> Any:
            started, result = time.perf_counter(), method(*arguments)
            spans.append((started, time.perf_counter()))
            if len(spans) == 19:  # Two for each step, and the next one's start.
                steps = zip(spans[0::2], spans[1::2], spans[2::2], strict=False)
                shares = [1 - (a[1] - a[0] + b[1] - b[0]) / (c[0] - a[0]) for a, b, c in steps]
                print(f"Lightning, data and logging: {statistics.median(shares):.2%} of a step", flush=True)
            return result

        return call

    MicroBatchRunner.train = timed(MicroBatchRunner.train)
    NativeBackend.update = timed(NativeBackend.update)
    probed.run_rank()


def seconds_until(prefix: str, command: list[str]) -> float:
    started = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as process:
        next(line for line in process.stdout if line.startswith(prefix))
        seconds = time.perf_counter() - started
        process.stdout.read()
    return seconds


def bench_start() -> None:
    imports = ["torch.distributed.run", "torch, pytorch_lightning"]
    pairs = []
    for number in range(5):
        floor = sum(seconds_until("in", [sys.executable, "-uc", f"import {names}; print('in')"]) for names in imports)
        command = [*TRAINER, "--config=tiny", "parallel.device=cpu", "train.stop_after_steps=1", f"run.dir={number}"]
        pairs.append((seconds_until("step=1 ", command), floor))
    ours, floor = map(statistics.median, zip(*pairs, strict=True))
    ratio = statistics.median(ours / floor for ours, floor in pairs)
    print(f"to the end of the first step: {ours:.1f} s, {ratio:.2f} x the imports ({floor:.1f} s)")


def bench_loader() -> None:
    from peers import write_tokens

    from trainer.batches import TrainingBatches
    from trainer.config.load import load_config
    from trainer.config.sources import from_arguments
    from trainer.data.corpus import Corpus

    write_tokens(128256, 2**27)
    for seq_len in (512, 8192):
        corpus = Corpus(load_config("bench", from_arguments(["data.path=tokens", f"data.seq_len={seq_len}"])), 128256)
        batches = TrainingBatches(
            read=functools.partial(corpus.sample, order=corpus.order),
            position=0,
            steps=2**26 // (32 * seq_len),
            global_batch_size=32,
            micro_batch_size=1,
            dp_rank=0,
            dp=1,
            seq_len=seq_len,
            masked=False,
            has_examples=False,
            pinned=False,
        )
        rates = []
        for _ in range(3):
            started = time.perf_counter()
            rates.append(sum(batch.tokens.numel() for batch in batches) / (time.perf_counter() - started))
        print(f"samples of {seq_len}, 32 a step: {statistics.median(rates) / 1e6:.0f}M tokens/s")


def bench_memory() -> None:
    """Prints the memory of all the run's processes, with a save and an evaluation every 100 steps."""
    settings = ["train.max_steps=5001", "train.global_batch_size=2", "train.micro_batch_size=1", "data.seq_len=32"]
    command = [*TRAINER, "--config=tiny", "parallel.device=cpu", *settings, "data.val_fraction=0.001"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        for line in process.stdout:
            if line.startswith(tuple(f"step={step} " for step in (490, 990, 1990, 2990, 3990, 4990))):
                family = [root := psutil.Process(process.pid), *root.children(recursive=True)]
                print(f"{line.split()[0]}: {sum(member.memory_info().rss for member in family) / 1e6:.1f} MB")


if __name__ == "__main__":
    bench = {"loop": bench_loop, "start": bench_start, "loader": bench_loader, "memory": bench_memory}[sys.argv[1]]
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        bench()
