"""What a compile cache holds: Neuron's graphs, and the receipts that say which settings were precompiled."""

import contextlib
import hashlib
import importlib.metadata
import json
import os
import re
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import trainer
from entrypoint.launch.environment import INDUCTOR_FOLDER, compiler_flags, inductor_cache
from trainer.job import Job
from trainer.storage import Folder

GRAPH_NAME = re.compile(r"MODULE_\w+\+[0-9a-f]+")
_GRAPH_VARIABLES = ("XLA_DISABLE_FUNCTIONALIZATION", "NEURON_FUSE_SOFTMAX", "ALL_GATHER_REDUCE_SCATTER_BUCKET_CAP_MB")
_PACKAGES = ("torch", "torch-xla", "torch-neuronx", "neuronx-cc", "neuronx-distributed")


@dataclass
class Graphs:
    """Each maps a graph's name to its folder."""

    done: dict[str, str] = field(default_factory=dict)
    failed: dict[str, str] = field(default_factory=dict)
    locked: dict[str, str] = field(default_factory=dict)
    waiting: dict[str, str] = field(default_factory=dict)

    @property
    def names(self) -> set[str]:
        return {*self.done, *self.failed, *self.locked, *self.waiting}


@dataclass(frozen=True)
class Receipt:
    settings: dict[str, Any]
    graphs: list[str]

    def differences(self, settings: dict[str, Any]) -> list[str]:
        return [
            f"{key} was {self.settings.get(key)}, is {settings.get(key)}"
            for key in settings | self.settings
            if self.settings.get(key) != settings.get(key)
        ]


def scan(cache: Folder) -> Graphs:
    files: dict[tuple[str, str], set[str]] = {}
    compilers = sorted(name for name in cache.folders() if name.startswith("neuronxcc-"))
    installed = f"neuronxcc-{_version('neuronx-cc')}"  # It ignores the graphs and locks of other versions.
    for compiler in [installed] if installed in compilers else compilers:
        for path in (cache / compiler).files(recursive=True):
            name, _, file = path.partition("/")
            files.setdefault((name, f"{cache}/{compiler}/{name}"), set()).add(file)
    graphs = Graphs()
    states = {
        "model.done": graphs.done,
        "model.hlo_module.pb.lock": graphs.locked,
        "model.log": graphs.failed,
        "model.hlo_module.pb": graphs.waiting,
    }
    for (name, folder), found in files.items():
        if mark := next((mark for mark in states if mark in found), None):
            states[mark][name] = folder
    return graphs


def graph_settings(job: Job) -> dict[str, Any]:
    """All that shapes a graph. The optimizer's settings, the run's length and the data do not."""
    config, layout = job.config, job.layout
    unused = ("max_position_embeddings", "initializer_range", "rope_theta", "rope_scaling")
    model = {name: value for name, value in asdict(job.shape).items() if name not in unused and "token" not in name}
    settings = {f"model {name}": value for name, value in model.items()} | {
        "data.seq_len": config.data.seq_len,
        "train.micro_batch_size": config.train.micro_batch_size,
        "train.precision": layout.precision,
        "train.recompute": config.train.recompute,
        "parallel.device": f"{layout.device} {layout.chip}".strip(),
        "parallel.nodes": layout.nodes,
        "parallel.procs_per_node": layout.procs_per_node,
        "parallel.tp": layout.tp,
    }
    if layout.device == "neuron":
        settings["NEURON_CC_FLAGS"] = compiler_flags(layout, os.environ).replace(" --retry_failed_compilation", "")
        settings |= {name: os.environ[name] for name in _GRAPH_VARIABLES if name in os.environ}
    elif (folder := inductor_cache(job, os.environ)) != f"{config.precompile.cache}/{INDUCTOR_FOLDER}":
        settings["TORCHINDUCTOR_CACHE_DIR"] = folder
    settings["the trainer's code"] = _code_digest()
    return settings | {f"{package} version": version for package in _PACKAGES if (version := _version(package))}


def _version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def _code_digest() -> str:
    """Of the files that graphs are traced from."""
    root = Path(trainer.__file__).parent
    files = [root / "module.py", *sorted(root.glob("model/*.py")), *sorted(root.glob("backends/**/*.py"))]
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()[:8]


def write_receipt(cache: Folder, receipt: Receipt, node_rank: int) -> None:
    """One for each node, since ranks have graphs of their own and nodes need not share the cache."""
    digest = hashlib.sha256(json.dumps(receipt.settings, sort_keys=True).encode()).hexdigest()[:16]
    (cache / "receipts").write(f"{digest}-node{node_rank}.json", json.dumps(asdict(receipt), indent=1).encode())


def read_receipts(cache: Folder) -> list[Receipt]:
    receipts, folder = [], cache / "receipts"
    for name in folder.files():
        with contextlib.suppress(ValueError, TypeError):  # A receipt only informs, so a broken one stops nothing.
            receipts.append(Receipt(**json.loads(folder.read(name) or b"")))
    return receipts
