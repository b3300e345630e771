"""Finds how many tokens Muon needs to reach AdamW's best held-out loss, with `trainer sweep`, at two sizes of model.

    python scripts/bench/muon.py TEXT_FILE DIR [--tokens 1000000]

Every run has a finished schedule, with a linear decay to zero. A grid of learning rates is widened until its best lies
inside. The text should have a tenth more bytes than `--tokens`, so that no run reads a sample twice. The same command
continues after a stop.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path
from typing import Any

SIZES = {
    "small": "{}",
    "large": "{hidden_size: 192, intermediate_size: 576, num_hidden_layers: 4, num_attention_heads: 6}",
}
FIRST_RATES = {"adamw": [1e-3, 2e-3, 4e-3], "muon": [2e-3, 4e-3, 8e-3, 1.6e-2]}
TARGET_SHARE = 0.7  # Of AdamW's tokens. Muon's learning rate is tuned at this length.
SHORTER_SHARES = [0.4, 0.5]
SETTINGS = [
    "--config=tiny",
    "data.val_fraction=0.05",
    "train.micro_batch_size=16",
    "optim.schedule=linear",
    "optim.min_lr=0",
    "optim.warmup_steps=auto",
    "eval.every_steps=0",
    "checkpoint.every_steps=0",
    "log.tensorboard_dir=null",
]

Run = dict[str, Any]  # One of the `runs` in a sweep's JSON.


def trainer(*arguments: str) -> None:
    subprocess.run([sys.executable, "-m", "entrypoint", *arguments], check=True, stdout=sys.stderr)


def sweep(folder: Path, settings: list[str], key: str, values: list[float]) -> list[Run]:
    """Returns the runs that have finished, the best first. It adds values for as long as the best is at an edge."""
    while True:
        trainer("sweep", *settings, f"run.dir={folder}", f"--vary={key}={','.join(map(str, values))}")
        result = json.loads((folder / "sweep.json").read_text())
        if not result["edges"]:
            return sorted((run for run in result["runs"] if run["rank"]), key=lambda run: run["rank"])
        values = [*values, result["edges"][0]["next_value"]]


def compare(folder: Path, settings: list[str], tokens: int) -> None:
    adamw_settings = [*settings, f"train.max_tokens={tokens}"]
    adamw = sweep(folder / "adamw", adamw_settings, "optim.lr", FIRST_RATES["adamw"])
    muon_settings = [*settings, "optim.name=muon", f"train.max_tokens={round(TARGET_SHARE * tokens)}"]
    muon = sweep(folder / "muon", muon_settings, "optim.lr", FIRST_RATES["muon"])

    best_rate = muon[0]["values"]["optim.lr"]
    shorter_settings = [*settings, "optim.name=muon", f"optim.lr={best_rate}"]
    lengths: list[float] = [round(share * tokens) for share in SHORTER_SHARES]
    shorter = sweep(folder / "muon-shorter", shorter_settings, "train.max_tokens", lengths)

    best = adamw[0]
    print(f"{folder.name}: optimizer | learning rate | held-out loss | tokens and seconds, over those of AdamW's best")
    for name, runs in (("adamw", adamw), ("muon", muon + shorter)):
        for run in runs:
            rate = run["values"].get("optim.lr", best_rate)
            tokens_ratio = run["tokens"] / best["tokens"]
            seconds = run["training_seconds"]
            time = f"{seconds / best['training_seconds']:.2f}x ({seconds:.0f} s)"
            print(f"{name} | {rate:g} | {run['val_loss']:.4f} | {tokens_ratio:.2f}x | {time}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", type=Path)
    parser.add_argument("dir", type=Path)
    parser.add_argument("--tokens", type=int, default=1_000_000, help="the length of AdamW's runs")
    options = parser.parse_args()

    data = options.dir / "tokens"
    trainer("prepare", str(options.text), "--tokenizer=bytes", f"--out={data}")
    for size, overrides in SIZES.items():
        compare(options.dir / size, [*SETTINGS, f"data.path={data}", f"model.overrides={overrides}"], options.tokens)


if __name__ == "__main__":
    main()
