"""What a platform tells the entrypoint, and helpers for reading it from variables."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from trainer.config.sources import Setting
from trainer.config.values import read_value

DEFAULT_PORT = 29500


@dataclass(frozen=True)
class Platform:
    name: str
    nodes: int | None = None
    node_rank: int | None = None
    master_addr: str | None = None
    master_port: int = DEFAULT_PORT  # torchrun's. The entrypoints meet on the next, and Neuron takes the one after.
    procs_per_node: int | None = None
    local_rank: int | None = None  # Set where this process is itself a rank.
    grace_s: float | None = None
    runs_dir: str = "runs"
    config: str | None = None
    defaults: list[Setting] = field(default_factory=list)  # The config file wins over these,
    settings: list[Setting] = field(default_factory=list)  # and these win over the file.
    variables: dict[str, str] = field(default_factory=dict)  # For the ranks.
    model_dir: Path | None = None  # Where the platform expects the trained model.
    kept_dirs: tuple[str, ...] = ()  # Folders that it preserves, mounted or not.


def number(environment: Mapping[str, str], name: str) -> int | None:
    return read_value(name, environment.get(name), int | None, {"at_least": 0})


def in_container(environment: Mapping[str, str]) -> bool:
    marks = Path("/.dockerenv"), Path("/run/.containerenv")
    return "KUBERNETES_SERVICE_HOST" in environment or any(mark.exists() for mark in marks)


def usual_grace_s(environment: Mapping[str, str]) -> float | None:
    """Returns the default grace period of Kubernetes or Docker. A process cannot see the real one."""
    return 30 if "KUBERNETES_SERVICE_HOST" in environment else 10 if in_container(environment) else None
