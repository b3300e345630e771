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
_TRACED_CODE = ("loop/step.py", "model/*.py", "optim/*.py", "backends/**/*.py")  # Graphs are traced from these files.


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


def job_settings(job: Job) -> dict[str, Any]:
    """Returns what shapes the graphs on any stack. The optimizer's settings, the run's length and the data do not."""
    layout = job.layout
    unused = ("max_position_embeddings", "initializer_range", "rope_theta", "rope_scaling")
    model = {name: value for name, value in asdict(job.shape).items() if name not in unused and "token" not in name}
    resolved = {  # These keys may be auto or null in the config.
        "train.precision": layout.precision,
        "parallel.device": f"{layout.device} {layout.chip}".strip(),
        **({"parallel.replicas": layout.replicas} if layout.replicas > 1 else {}),
        "parallel.nodes": layout.nodes,
        "parallel.procs_per_node": layout.procs_per_node,
    }
    return (
        {f"model {name}": value for name, value in model.items()}
        | job.config.graph_shapes()
        | resolved
        | _shapes_of_later_stages(job)
        | {"the trainer's code": _code_digest()}
        | {f"{package} version": version for package in _PACKAGES if (version := package_version(package))}
    )


def _shapes_of_later_stages(job: Job) -> dict[str, Any]:
    first, *later = (stage.config.graph_shapes() for stage in phases_of(job.config))
    changed = {" ".join(f"{key}={value}" for key, value in each.items() if first[key] != value) for each in later}
    return {"what later stages set": sorted(changed - {""})} if any(changed) else {}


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
    receipts, folder = [], cache / "receipts"
    for name in folder.files():
        with contextlib.suppress(ValueError, TypeError):  # A receipt only informs, so a broken one stops nothing.
            receipts.append(Receipt(**json.loads(folder.read(name) or b"")))
    return receipts
