"""Times the host's tracing of one micro-batch of the 8B recipe for trn1, in CPU seconds. Nothing is compiled or run.

python scripts/bench/tracing.py [OTHER_CHECKOUT ...] [key=value ...]

This checkout and the others, such as a `git worktree` of an earlier commit, take turns with a step each. Run it with
the Python of `scripts/setup --neuron-like`, with neuronx-distributed importable. Each checkout needs 6 GB.
"""

import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
ROUNDS, MICRO_BATCHES = 9, 2


def contend(settings: list[str]) -> None:
    """Traces a step for each line on stdin, and prints the seconds of one of its micro-batches."""
    from tests.neuron import trace
    from trainer.backends.runner import StepWork
    from trainer.batches import Batch
    from trainer.util.stopwatch import Stopwatch

    sys.argv[1:] = ["configs/llama3.1-8b-trn1.yaml", "run.dir=/nowhere", *settings]
    job = trace.begin()
    backend = trace.NeuronGroups(job).build_backend(job.workload_at(1), Stopwatch())

    def mark_step(*_: object, **__: object) -> None:  # As the real one, it walks the graph to find it in the cache.
        trace.XLA._get_graph_hash(backend.gradient_sums)
        trace.XLA._clear_pending_irs(str(backend.device))

    trace.XLA._xla_step_marker = mark_step
    batch = Batch.of_zeros(MICRO_BATCHES, job.config.train.micro_batch_size, job.config.data.seq_len, masked=False)
    for _ in sys.stdin:
        began = time.process_time()
        backend.runner.train(StepWork(batch, 0.5, lambda _: True, lambda: None))
        print(f"seconds {(time.process_time() - began) / MICRO_BATCHES}", flush=True)
    os._exit(0)


def race(checkouts: list[Path], settings: list[str]) -> None:
    sys.path.insert(0, str(ROOT))
    from tests.neuron.simulation import STANDINS, simulated
    from tests.support.offline import SWITCHES

    seconds: list[list[float]] = [[] for _ in checkouts]
    with contextlib.ExitStack() as stack:
        contenders = []
        for checkout in checkouts:
            place = {"RANK": "5", "WORLD_SIZE": "32", "PYTHONPATH": f"{checkout}{os.pathsep}{STANDINS}"}
            variables = os.environ | SWITCHES | simulated(TEST_TRACE_ONLY="1", **place)
            variables["TMPDIR"] = stack.enter_context(tempfile.TemporaryDirectory())
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            command = [sys.executable, __file__, "--contend", *settings]
            contenders.append(stack.enter_context(subprocess.Popen(command, cwd=checkout, env=variables, **pipes)))
        for _ in range(ROUNDS + 1):
            for contender, times in zip(contenders, seconds, strict=True):
                print(file=contender.stdin, flush=True)
                times.append(float(next(line for line in contender.stdout if line.startswith("seconds")).split()[1]))
    for checkout, times in zip(checkouts, seconds, strict=True):
        ratio = statistics.median(ours / theirs for ours, theirs in zip(seconds[0][1:], times[1:], strict=True))
        print(f"{checkout}: {statistics.median(times[1:]):.3f} s. This checkout takes {ratio:.2f}x that.")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--contend"]:
        contend(sys.argv[2:])
    others = [Path(word).resolve() for word in sys.argv[1:] if "=" not in word]
    race([ROOT, *others], [word for word in sys.argv[1:] if "=" in word])
