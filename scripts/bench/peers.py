"""Whole training steps of this trainer, of transformers' Llama and of litgpt's, and the matmul limit.

python scripts/bench/peers.py bench | deep | cuda-1b | cuda-8b [--rounds N] [key=value ...]

Each contender is a process that prints a line after every step. On a CPU they take turns, a step each, so that a noisy
machine slows all alike. On a GPU they would not fit together, and run one after another. The peers get our
allocator settings.
"""

import argparse
import contextlib
import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil

from entrypoint.stacks.native import KEEP_MEMORY
from trainer.formats import megatron
from trainer.job.hardware import peak_flops_per_rank

ONE_SAMPLE = ["train.global_batch_size=1", "train.micro_batch_size=1"]
ON_GPU = ["--config=llama3.1-8b-gpu", "parallel.instance_type=null", "parallel.procs_per_node=1", *ONE_SAMPLE]
DEEP = "{vocab_size: 128256, hidden_size: 256, intermediate_size: 896, num_hidden_layers: 12, num_attention_heads: 4}"
SHAPES = {
    "bench": ["--config=bench"],
    "deep": ["--config=bench", f"model.overrides={DEEP}", "data.seq_len=1024", *ONE_SAMPLE],
    "cuda-1b": [*ON_GPU, "model.config=llama3.2-1b"],
    # As many layers as the eager peers should fit in 80 GB.
    "cuda-8b": [*ON_GPU, "model.overrides.num_hidden_layers=6"],
}
PEERS = ["transformers eager", "transformers compiled", "litgpt eager", "litgpt compiled"]
OURS, LIMIT, WARM_UP_STEPS = "this trainer", "matmul limit", 2
TRAINER = [sys.executable, "-m", "entrypoint"]


class Contender:
    def __init__(self, command: list[str], variables: dict[str, str], on_gpu: bool) -> None:
        # In a session of its own: the kernel hangs up on a group with stopped members when its shell exits.
        options = {"stdout": subprocess.PIPE, "text": True, "start_new_session": True}
        self.process = subprocess.Popen(command, env=os.environ | variables, **options)
        self.on_gpu, self.seconds, self.peak_bytes = on_gpu, [], 0
        for _ in range(WARM_UP_STEPS):
            self._await_step()
        root = psutil.Process(self.process.pid)
        self.family = [root, *root.children(recursive=True)]
        self._signal(signal.SIGSTOP)

    def take_turn(self) -> None:
        started = time.perf_counter()
        self._signal(signal.SIGCONT)
        self._await_step()
        self.seconds.append(time.perf_counter() - started)
        if not self.on_gpu:  # A GPU would work on while its process is stopped.
            self._signal(signal.SIGSTOP)

    def end(self) -> None:
        if self.on_gpu:
            self.peak_bytes = int(ask_gpu("memory.used")) * 2**20
        else:  # Of the process that trains, not of its launcher or compile workers.
            self.peak_bytes = max(map(peak_memory, self.family))
        self._signal(signal.SIGKILL)
        self.process.wait()

    def _await_step(self) -> None:
        if not any(line.startswith("step=") for line in self.process.stdout):
            sys.exit(f"{self.process.args} ended early, with status {self.process.wait()}.")

    def _signal(self, number: int) -> None:
        for process in self.family:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(number)


def peak_memory(process: psutil.Process) -> int:
    with contextlib.suppress(OSError, IndexError):  # A helper that has ended.
        return 1024 * int(Path(f"/proc/{process.pid}/status").read_text().partition("VmHWM:")[2].split()[0])
    return 0


def ask_gpu(field: str) -> str:
    query = ["nvidia-smi", "--id=0", f"--query-gpu={field}", "--format=csv,noheader,nounits"]
    return subprocess.run(query, capture_output=True, text=True, check=True).stdout.strip()


def write_tokens(vocab_size: int, count: int = 2**22) -> None:
    np.random.default_rng(0).integers(vocab_size, size=count, dtype="<i4").tofile("tokens.bin")
    with Path("tokens.idx").open("wb") as index:
        megatron.write_index(index, np.dtype("<i4"), lambda: [np.array([[count, 1]])])


def race(commands: dict[str, tuple[list[str], dict[str, str]]], rounds: int, on_gpu: bool) -> dict[str, Contender]:
    field = {}
    for names in [[name] for name in commands] if on_gpu else [list(commands)]:
        with contextlib.ExitStack() as running:
            for name in names:
                field[name] = Contender(*commands[name], on_gpu)
                running.callback(field[name].end)
            if on_gpu:
                field[names[0]].take_turn()  # It began before the stop.
                field[names[0]].seconds.clear()
            for _ in range(rounds):
                for name in names:
                    field[name].take_turn()
    return field


def report(field: dict[str, Contender], plan: dict) -> None:
    ours, config = field[OURS], plan["config"]
    tokens = config["train.global_batch_size"] * config["data.seq_len"]
    peak = peak_flops_per_rank(plan["layout"]["chip"], 1)
    print(f"{'':<24}{'tokens/s':>10}{'our speed':>11}{'peak GB':>9}{'our memory':>12}{'MFU' * bool(peak):>7}")
    for name, other in field.items():
        rate = tokens / statistics.median(other.seconds)
        speed = statistics.median(theirs / own for theirs, own in zip(other.seconds, ours.seconds, strict=True))
        memory = "" if name == LIMIT else f"{other.peak_bytes / 1e9:>9.2f}{ours.peak_bytes / other.peak_bytes:>11.2f}x"
        mfu = f"{rate * plan['flops_per_token'] / peak:>7.1%}" if peak else ""
        print(f"{name:<24}{rate:>10,.0f}{speed:>10.2f}x{memory:<21}{mfu}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--peer", action="append", choices=PEERS, help="default: all")
    parser.add_argument("settings", nargs="*", metavar="key=value")
    options = parser.parse_intermixed_args()
    settings = [*SHAPES[options.shape], "data.path=tokens", "train.max_steps=500", *options.settings]
    loop = [sys.executable, str(Path(__file__).with_name("peer_loop.py").resolve())]

    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        planned = subprocess.run([*TRAINER, "plan", "--json", *settings, "data.path="], stdout=subprocess.PIPE)
        planned.check_returncode()
        Path("plan.json").write_bytes(planned.stdout)
        plan = json.loads(planned.stdout)
        write_tokens(plan["model"]["vocab_size"])
        on_gpu = plan["layout"]["device"] != "cpu"
        commands = {OURS: ([*TRAINER, "train", *settings, "run.dir=run"], {})}
        commands |= {name: ([*loop, *name.split()], KEEP_MEMORY) for name in [*(options.peer or PEERS), LIMIT]}
        report(race(commands, options.rounds, on_gpu), plan)


if __name__ == "__main__":
    main()
