"""How the tests reach the neuron backend with no Trainium."""

import importlib.util
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from tests.neuron.kernels import locations
from tests.support.command import BIN, ROOT, with_hooks
from tests.support.small import learnable_tokens, write_tokens

STANDINS = Path(__file__).parent / "standins"
NEURON = ["parallel.device=neuron", "train.precision=fp32"]
# A simulated rank compiles hundreds of small graphs and runs each a few times, so compiling is what takes its time.
QUICK_CODEGEN = "--xla_cpu_use_fusion_emitters=false --xla_cpu_parallel_codegen_split_count=1"
_UNOPTIMISED = "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true"


def _skipped_unless(is_present, reason):
    return [pytest.mark.neuron, pytest.mark.skipif(not is_present, reason=reason)]


def _needs(package):
    return _skipped_unless(importlib.util.find_spec(package) is not None, f"{package} is not importable")


needs_xla = _needs("torch_xla")
needs_nxd = _needs("neuronx_distributed")
needs_flash_source = _skipped_unless(locations.has_flash_kernels(), "AWS's flash kernels are not importable")
needs_bounds_source = _skipped_unless(locations.has_bounds_kernels(), "AWS's nkilib 2.29 is not importable")


def _python_path(*folders):
    """Puts the folders before the caller's PYTHONPATH, which may name the checkout that is under test."""
    entries = [str(folder) for folder in folders]
    if os.environ.get("PYTHONPATH"):
        entries.append(os.environ["PYTHONPATH"])
    return os.pathsep.join(entries)


def simulated(chip="trn1", **more):
    return {
        "PJRT_DEVICE": "CPU",
        "PYTHONPATH": _python_path(STANDINS),
        # The stand-in needs this Python. A version manager's shim would add variables of its own.
        "PATH": os.pathsep.join([str(STANDINS / "bin"), str(BIN), os.environ["PATH"]]),
        "TEST_CHIP": chip,
        "TRAINER_PARALLEL__INSTANCE_TYPE": {"trn1": "trn1.32xlarge", "trn2": "trn2.48xlarge"}[chip],
        "XLA_FLAGS": f"{QUICK_CODEGEN} {_UNOPTIMISED}",
        **more,
    }


def trace(rank, world, recipe, *settings, chip="trn1", weights=False, module="trace", **variables):
    """What tests.neuron.trace, or another module there, finds for one rank. It writes into the working directory."""
    data = write_tokens("tokens", learnable_tokens(2 * 8192 + 1, 0))
    held_out = write_tokens("held-out-tokens", learnable_tokens(2 * 8192 + 1, 1))
    command = [sys.executable, "-m", f"tests.neuron.{module}", recipe, f"data.path={data}", f"data.val_path={held_out}"]
    place = {"RANK": str(rank), "WORLD_SIZE": str(world), "PYTHONPATH": _python_path(STANDINS, ROOT)}
    environment = os.environ | simulated(chip, TEST_TRACE_ONLY="1", TEST_SKIP_WEIGHTS="" if weights else "1", **place)
    environment = with_hooks(environment | variables)
    result = subprocess.run(
        [*command, f"run.dir={tempfile.mkdtemp(dir='.')}", *settings], env=environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr[-5000:]
    return json.loads(result.stdout.splitlines()[-1])
