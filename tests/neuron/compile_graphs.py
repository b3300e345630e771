"""Gives the graphs of the Trainium recipes to Neuron's compiler, which needs no device, and prints a Markdown table.

    python -m tests.neuron.compile_graphs --out DIR [--recipe NAME ...] [--variant NAME ...] [key=value ...]

Run it in the image. It traces one rank with the image's own torch-neuronx, so the graphs call the real flash
kernel. Where that cannot be traced without a device, the tests' stand-in takes its place, and the table says so.
It exits 1 if a graph does not compile, or was traced with that stand-in, unless its recipe is marked as experimental.
"""

import argparse
import contextlib
import importlib.util
import itertools
import os
import shlex
import subprocess
import sys
import time
from pathlib import Path

from entrypoint.host import devices
from entrypoint.platforms.base import Platform
from entrypoint.resolve import make_job, resolve_config
from entrypoint.stacks.neuron.variables import compiler_flags
from tests.neuron.simulation import trace
from tests.support.command import ROOT
from tests.support.offline import SWITCHES
from trainer.config.sources import is_experimental
from trainer.model.hf_config import resolve_shape

RECIPES = ["llama3.1-8b-trn1", "llama3.1-8b-trn2", "llama3.1-8b-tp8-trn1"]
# Each recipe is compiled in these forms, by the name of their folder.
VARIANTS = {
    "as-it-is": [],
    "masked": ["data.document_mask=true"],
    "no-subgraphs": ["train.subgraphs=false"],
    "muon": ["optim.name=muon"],
}


def trace_recipe(recipe, settings, layout, folder):
    """Returns what the tracer found, and which flash kernel the graphs hold."""

    def traced(**variables):
        place = min(5, layout.world_size - 1), layout.world_size
        variables["TEST_HLO_DIR"] = str(folder)
        return trace(*place, recipe, *settings, "mode=precompile", chip=layout.chip, **variables)

    if importlib.util.find_spec("torch_neuronx"):
        try:
            return traced(PYTHONPATH=str(ROOT), NEURON_PLATFORM_TARGET_OVERRIDE=layout.chip), "real"
        except AssertionError as error:
            (folder / "real-kernel.log").write_text(str(error))
    return traced(), "stand-in"


def compile_graph(graph, layout):
    """Returns the compiler's exit status. Its output is kept beside the graph."""
    command = ["neuronx-cc", "compile", graph, "--framework=XLA", f"--target={layout.chip}"]
    command += [*shlex.split(compiler_flags(layout, os.environ)), f"--output={graph.with_suffix('.neff')}"]
    with graph.with_suffix(".log").open("w") as log:
        return subprocess.run(command, stdout=log, stderr=subprocess.STDOUT).returncode


def compile_recipe(recipe, variant, settings, folder):
    """Prints a row for each graph. Returns whether all of them compiled, with the real kernel."""
    settings = [*settings, *variant]
    config = resolve_config(recipe, settings, platform := Platform("the compiler"))
    job = make_job(config, resolve_shape(config.model), platform, devices.assume(config.parallel, {}))
    layout = job.layout
    label = ", ".join([recipe, *variant, f"{job.shape.num_hidden_layers} layers"])
    try:
        found, kernel = trace_recipe(recipe, settings, layout, folder)
    except AssertionError as error:
        (folder / "trace.log").write_text(str(error))
        print(f"| {label} | {layout.chip} | | | FAILED to trace; see trace.log | |", flush=True)
        return False
    statuses = []
    for name, phase in {name: phase for phase, name in found["order"]}.items():
        started = time.monotonic()
        statuses.append(status := compile_graph(folder / f"{name}.pb", layout))
        result = f"FAILED with status {status}; see {name}.log" if status else "compiled"
        cells = [label, layout.chip, phase, kernel, result, f"{time.monotonic() - started:.0f}"]
        print(f"| {' | '.join(cells)} |", flush=True)
    return kernel == "real" and not any(statuses)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, required=True, help="for the graphs and the compiler's logs")
    parser.add_argument("--recipe", action="append", help=f"default: {', '.join(RECIPES)}")
    parser.add_argument("--variant", action="append", choices=VARIANTS, help="default: all")
    parser.add_argument("settings", nargs="*", metavar="key=value")
    options = parser.parse_intermixed_args()
    os.environ.update(SWITCHES)
    print("| Recipe | Target | Graph | Flash kernel | Result | Seconds |\n|---|---|---|---|---|---|", flush=True)
    failed = False
    for recipe, variant in itertools.product(options.recipe or RECIPES, options.variant or VARIANTS):
        folder = options.out.resolve() / f"{recipe}-{variant}"
        folder.mkdir(parents=True, exist_ok=True)
        with contextlib.chdir(folder):
            compiled = compile_recipe(recipe, VARIANTS[variant], options.settings, folder)
        if not compiled and not is_experimental(recipe):
            failed = True
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
