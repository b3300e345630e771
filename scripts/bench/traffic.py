"""What one rank's step does on Trainium, counted from the HLO that the real training loop traces. Nothing is run.

python scripts/bench/traffic.py [key=value ...]
python scripts/bench/traffic.py pipeline RECIPE [key=value ...]
python scripts/bench/traffic.py muon RECIPE [key=value ...]

Run it with the Python of `scripts/setup --neuron-like`, with neuronx-distributed importable. It needs 16 GB.
"""

import collections
import contextlib
import os
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))
from entrypoint.host.devices import Devices
from entrypoint.planning.graph_size import FLOPS_PER_INSTRUCTION
from tests.neuron.simulation import trace
from tests.support.in_process import job_for
from tests.support.offline import SWITCHES

RECIPE, NODES = "llama3.1-8b-trn1", 4
CHANGES = [
    "",
    "parallel.tp_sums=bf16",
    "train.recompute=selective parallel.keep_gathered=false",
    "parallel.tp=8 train.recompute=selective parallel.keep_gathered=false",
]
PHASES = ("micro-batch", "update", "evaluation")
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
        f"{per_token('flops') / job.shape.flops_per_token(seq_len):.3f}",
        *(" / ".join(str(graph.get(kind, 0)) for kind in KINDS) for graph in (micro_batch, update)),
        *(f"{per_token(f'{reach} bytes') / 1e6:.2f}" for reach in ("tp", "dp")),
        str(micro_batch.get("fp32 logits", 0)),
        f"{layout.accumulation} + 1",
    ]


def print_pipeline(recipe: str, *settings: str) -> None:
    """Traces one rank of each stage."""
    job = job_for(recipe, *settings, devices=Devices("neuron", 32, "trn1"))
    layout, seq_len, sums = job.layout, job.config.data.seq_len, collections.Counter[str]()
    shorter = ["train.max_steps=1", f"train.global_batch_size={layout.dp * layout.pp}"]
    print(f"{recipe}: {layout.describe_axes()}.")
    print("pp rank | graphs: micro-batch / update / evaluation | state GiB | kept by a forward pass, GiB | planned")
    for pp_rank in range(layout.pp):
        rank = pp_rank * layout.world_size // layout.pp + 5
        found = trace(rank, layout.world_size, recipe, *settings, *shorter, TEST_COUNT_KEPT="1")
        runs = {phase: [name for at, name in found["order"] if at == phase] for phase in PHASES}
        for phase, times in (("micro-batch", layout.accumulation / layout.pp), ("update", 1)):
            for name in runs[phase]:
                sums.update({key: times * count for key, count in found["graphs"][name].items()})
        sizes = found["device_bytes"], found["kept_bytes"], found["planned_activations"] / (layout.pp - pp_rank)
        graphs = " / ".join(str(len(set(names))) for names in runs.values())
        print(" | ".join([str(pp_rank), graphs, *(f"{size / 2**30:.2f}" for size in sizes)]), flush=True)
    share = layout.world_size / layout.pp / (job.config.train.global_batch_size * seq_len)
    print(f"FLOPs over the model's: {sums['flops'] * share / job.shape.flops_per_token(seq_len):.3f}")
    print("MB a token:", *(f"{axis} {sums[f'{axis} bytes'] * share / 1e6:.2f}" for axis in ("tp", "pp", "dp")))


def print_muon(recipe: str, *settings: str) -> None:
    """Compares one rank's whole step under the two optimizers. The recipe must have no pipeline."""
    job = job_for(recipe, *settings, devices=Devices("neuron", 32, "trn1"))
    layout = job.layout
    shorter = ["train.max_steps=2", f"train.global_batch_size={layout.dp}"]
    print(f"{recipe}: {layout.describe_axes()}. Collectives are {' / '.join(KINDS)}.")
    print("optimizer | TFLOPs | GB sent | the update's collectives | graphs | the update's matrix instructions")
    for name in ("adamw", "muon"):
        found = trace(5, layout.world_size, recipe, *settings, *shorter, f"optim.name={name}")
        graphs = {phase: found["graphs"][graph] for phase, graph in found["order"]}
        update = graphs["update"]
        step = collections.Counter({key: layout.accumulation * count for key, count in graphs["micro-batch"].items()})
        step.update(update)
        cells = [
            name,
            f"{step['flops'] / 1e12:.1f}",
            f"{(step['tp bytes'] + step['dp bytes']) / 1e9:.1f}",
            " / ".join(str(update.get(kind, 0)) for kind in KINDS),
            str(len(found["graphs"])),
            f"{update.get('flops', 0) // FLOPS_PER_INSTRUCTION:,}",
        ]
        print(" | ".join(cells), flush=True)


def print_table(*settings: str) -> None:
    print(f"{RECIPE} on {NODES} nodes. Collectives are {' / '.join(KINDS)}.")
    print("changes | FLOPs / model's | micro-batch | update | tp MB/token | dp MB/token | fp32 logits | graphs")
    for changes in CHANGES:
        print(" | ".join([changes or "none", *row([*changes.split(), *settings])]), flush=True)


if __name__ == "__main__":
    os.environ.update(SWITCHES)
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        if sys.argv[1:2] == ["pipeline"]:
            print_pipeline(*sys.argv[2:])
        elif sys.argv[1:2] == ["muon"]:
            print_muon(*sys.argv[2:])
        else:
            print_table(*sys.argv[1:])
