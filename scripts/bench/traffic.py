"""What one rank's step does on Trainium, counted from the HLO that the real training loop traces. Nothing is run.

python scripts/bench/traffic.py [key=value ...]

Run it with the Python of `scripts/setup --neuron-like`, with neuronx-distributed importable. It needs 16 GB.
"""

import contextlib
import os
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))
from entrypoint.host.devices import Devices
from tests.neuron.simulation import trace
from tests.support.in_process import job_for
from tests.support.offline import SWITCHES

RECIPE, NODES = "llama3.1-8b-trn1", 4
KINDS = ("all-gather", "reduce-scatter", "all-reduce")


def row(settings: list[str]) -> list[str]:
    job = job_for(RECIPE, *settings, f"parallel.nodes={NODES}", devices=Devices("neuron", 32, "trn1"))
    layout, seq_len = job.layout, job.config.data.seq_len
    shorter = ["train.max_steps=1", f"train.global_batch_size={layout.dp}", "data.val_path="]
    found = trace(5, layout.world_size, RECIPE, *settings, *shorter)
    graphs = {phase: found["graphs"][name] for phase, name in found["order"]}
    micro_batch, update = graphs["micro-batch"], graphs["update"]

    def per_token(key: str) -> float:
        """Sums a count over all ranks and divides it by the tokens, at the recipe's own batch size."""
        total = layout.accumulation * micro_batch.get(key, 0) + update.get(key, 0)
        return total * layout.world_size / (job.config.train.global_batch_size * seq_len)

    return [
        str(layout.tp),
        job.config.train.recompute,
        f"{per_token('flops') / job.shape.flops_per_token(seq_len):.3f}",
        *(" / ".join(str(graph.get(kind, 0)) for kind in KINDS) for graph in (micro_batch, update)),
        *(f"{per_token(f'{reach} bytes') / 1e6:.2f}" for reach in ("tp", "dp")),
        str(micro_batch.get("fp32 logits", 0)),
        f"{layout.accumulation} + 1",
    ]


if __name__ == "__main__":
    os.environ.update(SWITCHES)
    print(f"{RECIPE} on {NODES} nodes. Collectives are {' / '.join(KINDS)}.")
    print("tp | recompute | FLOPs / model's | micro-batch | update | tp MB/token | dp MB/token | fp32 logits | graphs")
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        for tp in (32, 8):
            for recompute in ("none", "selective", "full"):
                print(" | ".join(row([f"parallel.tp={tp}", f"train.recompute={recompute}", *sys.argv[1:]])), flush=True)
