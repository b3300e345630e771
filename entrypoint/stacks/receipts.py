"""Receipts: the notes in a compile cache that say which settings were precompiled into it."""

import contextlib
import hashlib
import importlib.metadata
import importlib.resources
import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from trainer.config.phases import phases_of
from trainer.job import Job
from trainer.storage.folder import Folder

_PACKAGES = ("torch", "torch-xla", "torch-neuronx", "neuronx-cc", "neuronx-distributed")
# Graphs are traced from these files.
_TRACED_CODE = ("loop/train_step.py", "job/muon_work.py", "model/*.py", "optim/*.py", "backends/**/*.py")


@dataclass(frozen=True)
class Receipt:
    """The settings that were precompiled, and the names of their graphs if the stack names them."""

    settings: dict[str, Any]
    graphs: list[str]

    def differences(self, settings: dict[str, Any]) -> list[str]:
        return [
            f"{key} was {self.settings.get(key)}, is {settings.get(key)}"
            for key in settings | self.settings
            if self.settings.get(key) != settings.get(key)
        ]


def job_settings(job: Job) -> dict[str, Any]:
    """Returns what shapes the graphs on any stack. The learning rate, the run's length and the data do not."""
    layout = job.layout
    unused = ("max_position_embeddings", "initializer_range", "rope_theta", "rope_scaling")
    settings = {}
    for name, value in job.shape.settings().items():
        if name not in unused and "token" not in name:
            settings[f"model {name}"] = value
    settings |= job.config.graph_shapes()

    # These keys may be auto or null in the config.
    settings["train.precision"] = layout.precision
    settings["parallel.device"] = f"{layout.device} {layout.chip}".strip()
    if layout.replicas > 1:
        settings["parallel.replicas"] = layout.replicas
    settings["parallel.nodes"] = layout.nodes
    settings["parallel.procs_per_node"] = layout.procs_per_node

    later_shapes = _shapes_of_later_phases(job)
    if later_shapes:
        settings["what later stages set"] = later_shapes
    settings["the trainer's code"] = _code_digest()
    for package in _PACKAGES:
        version = package_version(package)
        if version:
            settings[f"{package} version"] = version
    return json.loads(json.dumps(settings))  # As a stored receipt gives them back, with lists for tuples.


def _shapes_of_later_phases(job: Job) -> list[str]:
    """Describes each way in which a later phase's graphs differ from the first phase's."""
    first, *later = (phase.config.graph_shapes() for phase in phases_of(job.config))
    descriptions = set()
    for shapes in later:
        changes = [f"{key}={value}" for key, value in shapes.items() if value != first[key]]
        if changes:
            descriptions.add(" ".join(changes))
    return sorted(descriptions)


def package_version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def _code_digest() -> str:
    package = Path(str(importlib.resources.files("trainer")))
    files = [file for pattern in _TRACED_CODE for file in sorted(package.glob(pattern))]
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()[:8]


def write_receipt(cache: Folder, receipt: Receipt, node_rank: int) -> None:
    """Writes this node's receipt. Ranks have graphs of their own, and nodes need not share the cache."""
    digest = hashlib.sha256(json.dumps(receipt.settings, sort_keys=True).encode()).hexdigest()[:16]
    (cache / "receipts").write(f"{digest}-node{node_rank}.json", json.dumps(asdict(receipt), indent=1).encode())


def read_receipts(cache: Folder) -> list[Receipt]:
    folder = cache / "receipts"
    receipts = []
    for name in folder.files():
        with contextlib.suppress(ValueError, TypeError):  # A receipt only informs, so a broken one stops nothing.
            receipts.append(Receipt(**json.loads(folder.read(name) or b"")))
    return receipts
